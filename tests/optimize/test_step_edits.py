"""Edits that merge, delete and alias steps, and how far they reach."""

import pytest
import torch

from helpers import Function, assert_matches, stitch
from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.edits.stitched import Stitched
from stitch_runtime.source.steps import outline

LAUNCHERS = """
void launch_scale(const Launch& at, In<float> x, In<float> w, Out<float> out) { k<<<1, 1>>>(); }
void launch_bend(const Launch& at, In<float> x, Out<float> out) { k<<<1, 1>>>(); }
"""
FUSED = "void launch_both(const Launch& at, In<float> x, In<float> w, Out<float> out) {}\n"


def define(*statements):
    return "void stitch::define(Program& p) {\n  " + "\n  ".join(statements) + "\n}\n"


def block(n, size=4, role="temp"):
    return (
        f'auto w{n} = p.weight<float>("w{n}", {{{size}}});',
        f'auto a{n} = p.temp<float>("a{n}", {{{size}}});',
        f'p.step("a{n}", "m.py:{n}", launch_scale, x{n}, w{n}, a{n});',
        f'auto x{n + 1} = p.{role}<float>("b{n}", {{{size}}});',
        f'p.step("b{n}", "m.py:{n}", launch_bend, a{n}, x{n + 1});',
    )


def rewrite(ids, *statements, body=None, spreads=True):
    body = body or (*block(0), *block(1), *block(2, role="output"))
    text = LAUNCHERS + define('auto x0 = p.input<float>("x", {4});', *body)
    program = Stitched({"m.cu": text, "m.py": "RECORD = {}"}, "m.py", "m.cu", spreads)
    new, steps = program.rewritten(ids, FUSED + define(*statements))
    return new.files["m.cu"], steps, new.steps_unlike(program)


def ids_in(text):
    return [step.id for step in outline(text).steps]


MERGE = 'p.step("a1", "m.py:1", launch_both, x1, w1, x2);'


def test_a_merge_reaches_every_like_sequence():
    text, steps, changed = rewrite(["a1", "b1"], MERGE)
    assert steps == ("a1",) and ids_in(text) == [*changed] == ["a0", "a1", "a2"]
    assert 'p.step("a2", "m.py:2", launch_both, x2, w2, x3);' in text and "auto a" not in text
    text, _, changed = rewrite(["a1", "b1"], MERGE, spreads=False)
    assert ids_in(text) == ["a0", "b0", "a1", "a2", "b2"] and changed == ("a1",)


def test_what_the_edit_adds_gets_a_name_of_its_own_in_each():
    text, steps, _ = rewrite(
        ["a1", "b1"],
        'auto half = p.prepared<float>("w:half", {4});',
        'p.prepare("w:half", "m.py:1", launch_bend, w1, half);',
        'p.step("both", "m.py:1", launch_both, x1, half, x2);',
    )
    assert steps == ("both",) and len(set(ids_in(text))) == 6
    assert 'p.prepare("w:half:3", "m.py:2", launch_bend, w2, half_3);' in text


@pytest.mark.parametrize(
    "last",
    [
        block(2, size=8, role="output"),
        [line.replace("launch_bend, a2", "launch_bend, x2") for line in block(2, role="output")],
        [*block(2), 'p.step("late", "m.py:9", launch_bend, a2, x3);'],
    ],
    ids=["other sizes", "other wiring", "a later reader"],
)
def test_an_unlike_sequence_stays(last):
    text, *_ = rewrite(["a1", "b1"], MERGE, body=(*block(0), *block(1), *last))
    assert ids_in(text)[:4] == ["a0", "a1", "a2", "b2"]


def test_an_edit_that_reaches_for_another_tensor_stays_where_it_is():
    text, *_ = rewrite(["a1", "b1"], MERGE.replace("w1", "w0"))
    assert text.count("launch_both, ") == 1


def test_a_merged_step_runs_before_its_reader_though_a_later_target_is_deleted():
    statements = ('p.step("b0", "", launch_both, x0, w0, x1);', "auto x2 = a1;")
    text, *_ = rewrite(["a0", "b0", "b1"], *statements, spreads=False)
    assert ids_in(text) == ["b0", "a1", "a2", "b2"]


def test_two_merges_each_wait_for_what_they_read():
    merges = [f'p.step("b{n}", "", launch_both, x{n}, w{n}, x{n + 1});' for n in (0, 2)]
    text, *_ = rewrite(["a0", "b0", "a2", "b2"], *merges, spreads=False)
    assert ids_in(text) == ["b0", "a1", "b1", "b2"]


def test_a_merged_step_stays_ahead_of_an_early_return():
    body = (*block(0, role="output"), "if (p.index() == 5) return;", *block(1)[:3])
    merge = 'p.step("b0", "", launch_both, x0, w0, x1);'
    text, *_ = rewrite(["a0", "b0", "a1"], merge, body=body)
    assert text.index('p.step("b0"') < text.index("return;")


def test_steps_in_pytorch_may_be_any_operator_and_match_nothing():
    body = [
        f'auto x{n + 1} = p.temp<float>("t{n}", {{4}});'
        f'p.external("t{n}", "", {{x{n}}}, {{x{n + 1}}});'
        for n in range(2)
    ]
    text = LAUNCHERS + define('auto x0 = p.input<float>("x", {4});', *body)
    files = {"m.cu": text, "m.py": 'RECORD = {"fallbacks": {"t0": 0, "t1": 0}}'}
    code = define('p.step("t0", "", launch_bend, x0, x1);')
    assert Stitched(files, "m.py", "m.cu", True).rewritten(["t0"], code)[0].in_pytorch == {"t1"}


@pytest.mark.parametrize("alias", ["a1", 'p.view<float>("b1", a1, {4}, {1})'])
def test_a_step_can_give_way_to_an_alias(alias):
    text, steps, _ = rewrite(["b1"], f"auto x2 = {alias};")
    assert steps == () and ids_in(text) == ["a0", "a1", "a2", "b2"]  # an output cannot be one


@pytest.mark.parametrize(
    ("step", "statement", "words"),
    [
        ("b1", "", "a2 reads x2, which no earlier step writes"),
        ("b2", "", "No step writes the output x3"),
        ("b1", 'p.step("b1", "", launch_bend, x2, a1);', "b1 reads x2"),
        ("a1", 'p.step("a1", "", Linear{}, x1, w1, a0, {.residual = a1});', "a1 reads a1"),
        ("a1", 'p.step("a1", "", Lstm{2, 3}, {x1, a2}, {a1});', "a1 reads a2"),
        ("b1", 'auto x2 = p.view<float>("b1", a2, {4}, {1});', "a2 reads x2"),
    ],
)
def test_a_read_of_what_nothing_wrote_is_refused_before_a_build(step, statement, words):
    with pytest.raises(RefusedError, match=words):
        rewrite([step], statement)


@pytest.mark.parametrize(
    "call", ["Linear{}, a1, w1, x2", "launch_any<1, 2>, a1, x2", "own, x2, a1"]
)
def test_a_step_that_may_write_is_not_refused(call):
    assert call in rewrite(["b1"], f'p.step("b1", "", {call});')[0]


ROWS = """
__global__ void rows_kernel(const float* x, const float* w, float* out, int64_t rows) {
  const int64_t row = thread_index();
  if (row >= rows) return;
  float sum = 0;
  for (int c = 0; c < 8; ++c) out[row * 8 + c] = sum += expf(x[row * 8 + c] * w[c]);
  for (int c = 0; c < 8; ++c) out[row * 8 + c] /= sum;
}

void launch_rows(const Launch& at, In<float> x, In<float> w, Out<float> out) {
  const int64_t rows = x.size(0);
  rows_kernel<<<blocks_for(rows), block_size, 0, at.stream>>>(x.data, w.data, out.data, rows);
}
"""


def test_a_merge_in_one_generated_block_is_right_in_both(tmp_path, device, strict):
    def forward(m, x):
        return ((x * m.a).softmax(-1).cumsum(-1) * m.b).softmax(-1).cumsum(-1)

    x = torch.randn(3, 8)
    made = stitch(tmp_path, Function(forward, a=torch.randn(8), b=torch.randn(8)), x)
    files = {path.name: path.read_text() for path in (made.cuda, made.wrapper)}
    program, before = (
        Stitched(files, made.wrapper.name, made.cuda.name, True),
        ids_in(made.cuda.read_text()),
    )
    code = ROWS + define(f'p.step("{before[0]}", "m.py:1", launch_rows, inputs_0, a, cumsum);')
    made.cuda.write_text(program.rewritten(before[:3], code)[0].files[made.cuda.name])
    assert len(before) == 6 and ids_in(made.cuda.read_text()) == before[::3]
    original, drop_in = made.instances(device)
    assert_matches(drop_in(x.to(device)), original(x.to(device)))
