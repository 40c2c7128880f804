"""A reply that rewrites a step of a layer's function rewrites it in every layer."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from helpers import Function, assert_matches, stitch
from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.language_model import read_code
from stitch_agents.jobs.graph import Graph
from stitch_agents.training.data.built_in import own_code
from stitch_agents.worker.describing import graph_of
from stitch_runtime.source.steps import outline

X = torch.randn(2, 8)
SORT = """
__global__ void sort_rows(const float* x, float* out, int64_t count) {
  const int64_t at = thread_index(), row = at / 8 * 8;
  if (at >= count) return;
  int rank = 0;
  for (int64_t other = row; other < row + 8; ++other)
    rank += x[other] < x[at] || (x[other] == x[at] && other < at);
  out[row + rank] = x[at];
}

void launch_sort(const Launch& at, In<float> x, Out<float> out) {
  sort_rows<<<blocks_for(x.numel()), block_size, 0, at.stream>>>(x.data, out.data, x.numel());
}
"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x, table):
        return self.norm(self.fc(x) * table).sort(-1).values


def stack(m, x):
    table = m.angles.cos().softmax(0)
    x = (x * table).softmax(-1)
    for layer in m.layers:
        x = layer(x, table)
    return x.cumsum(1)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    layers = nn.ModuleList(Block() for _ in range(4))
    module = Function(stack, layers=layers, angles=torch.randn(8))
    return stitch(tmp_path_factory.mktemp("layers"), module, X)


@pytest.fixture(scope="module")
def graph(made):
    return graph_of(made.plan.captured, Graph())


@pytest.fixture(scope="module")
def program(made):
    files = {path.name: path.read_text() for path in (made.cuda, made.wrapper)}
    return Stitched(files, made.wrapper.name, made.cuda.name)


def define(statement):
    return f"void stitch::define(Program& p) {{\n  {statement}\n}}"


def test_a_statement_is_one_unit_for_all_layers(program, graph):
    (norm,) = (unit for unit in program.units(graph) if "norm" in unit.id)
    assert (norm.id, norm.repeats[-1]) == ("layers.0.norm", "layers.3.norm")
    assert program.resolve("layers.2.norm") == program.resolve("norm") == [norm.id]
    assert [line.partition(":")[0] for line in norm.operators] == [norm.id]
    excerpt = program.excerpt([norm.id], graph)
    assert excerpt.layers == 4 and "Tensor<float> table)" in excerpt.code


def test_every_step_can_be_put_back_and_written_from_nothing(program, graph):
    units = program.units(graph)
    for ids in [*([unit.id] for unit in units), [unit.id for unit in units]]:
        again, steps = program.rewritten(ids, program.excerpt(ids, graph).code)
        assert steps == tuple(ids) and again.is_like(program)
    assert all(own_code(program, (unit.id,)) for unit in units if not unit.in_pytorch)


@pytest.mark.parametrize("step", ["sort", "layers.0.sort"])
def test_an_operator_leaves_pytorch_in_every_layer(made, program, step, device, strict):
    code = SORT + define(f'p.step("{step}", "m.py:1", launch_sort, norm, sort);')
    new, steps = program.rewritten(["layers.0.sort"], code)
    assert steps == ("layers.0.sort",) and len(program.in_pytorch) == 4 and not new.in_pytorch
    assert "sort" not in new.files[new.wrapper]
    for path in (made.cuda, made.wrapper):
        path.write_text(new.files[path.name])
    original, drop_in = made.instances(device)
    assert_matches(drop_in(X.to(device)), original(X.to(device)), 1e-4)


def test_what_only_the_loop_still_uses_stays_prepared(program, graph):
    first = program.units(graph)[0].id
    code = SORT + define(f'p.step("{first}", "m.py:1", launch_sort, inputs_0, x);')
    before, after = (
        outline(p.files[p.cuda]) for p in (program, program.rewritten([first], code)[0])
    )
    assert [step.id for step in after.steps] == [step.id for step in before.steps]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (define('p.step("/sort", "m.py:1", launch_sort, norm, sort);'), "an id of its own"),
        (define('p.step("fc", "m.py:1", launch_sort, norm, sort);'), "fc is outside this task"),
    ],
)
def test_a_reply_that_would_break_the_layers_is_refused(program, code, words):
    with pytest.raises(RefusedError, match=words):
        program.rewritten(["layers.0.sort"], SORT + code)


def test_a_step_that_one_layer_does_otherwise_is_shown_with_its_condition(program, graph):
    special = 'if (p.index() == 2) p.step("own", "m.py:1", launch_own);\n  else p.step("norm"'
    text = program.files[program.cuda].replace('p.step("norm"', special)
    edited = replace(program, files={**program.files, program.cuda: text})
    assert edited.resolve("layers.2.norm") == [] and edited.resolve("own") == ["layers.2.own"]
    assert special in edited.excerpt(["layers.0.norm"], graph).code


def test_the_return_is_shown_with_the_step_whose_result_it_hands_on(program, graph):
    shown = {u.id: program.excerpt([u.id], graph).code for u in program.units(graph)}
    returning = [step for step, code in shown.items() if "return " in code.rpartition("{\n")[2]]
    assert returning == ["layers.0.sort"]


def test_a_reply_may_give_the_layers_function_alone(program, graph):
    code = program.excerpt(["layers.0.sort"], graph).code
    assert "stitch::define" not in code and read_code(f"```cuda\n{code}\n```").strip() == code
