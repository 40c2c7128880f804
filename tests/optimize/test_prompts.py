"""What a prompt must say, for a model that sees nothing else to plan well."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from helpers import Function, module_source, stitch, write
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.jobs import Describe, Job, Target
from stitch_agents.jobs.graph import Graph, Operator
from stitch_agents.llm.lookup import Lookup
from stitch_agents.llm.prompts import Problem
from stitch_agents.planner.task_list import planner_prompt, read_plan
from stitch_agents.worker.describing import graph_of


def planning(folder, dtype):
    attention = nn.MultiheadAttention(128, 2, batch_first=True)
    module = Function(lambda m, x: m.heads(x, x, x, need_weights=False)[0], heads=attention)
    made = stitch(folder, module.to(dtype), torch.randn(1, 256, 128, dtype=dtype))
    files = {path.name: path.read_text() for path in (made.cuda, made.wrapper)}
    program = Stitched(files, made.wrapper.name, made.cuda.name)
    graph, support = graph_of(made.plan.captured, Graph()), folder / program.support
    headers = {str(path.relative_to(support)): path.read_text() for path in support.glob("gemm/*")}
    return Problem("", graph, headers=headers), program.units(graph)


@pytest.fixture(scope="module")
def in_float32(tmp_path_factory):
    return planning(tmp_path_factory.mktemp("prompts"), torch.float32)


def test_the_planner_sees_an_attention_behind_its_views_and_what_runs_the_linears(in_float32):
    prompt = planner_prompt(*in_float32, costs={}).user
    assert "= scaled_dot_product_attention(" in prompt
    assert "= Gemm<MmaPrecision::split" in prompt and "- Gemm: GEMMs and" in prompt
    assert "float32[1, 2, 256, 64] = scaled" in prompt  # the example's batch
    assert "Gemm<" not in planner_prompt(*in_float32, costs={}, from_scratch=True).user


def test_the_precision_is_that_of_the_models_types_and_flags(in_float32, tmp_path):
    def precision(problem, units):
        return planner_prompt(problem, units, costs={}).user.partition("\n\n")[0]

    problem, units = in_float32
    assert "1e-4" in precision(problem, units) and "may too" not in precision(problem, units)
    allowed = replace(problem, graph=replace(problem.graph, tf32=["matmuls"]))
    assert "runs matmuls in TF32" in precision(allowed, units)
    narrow = precision(*planning(tmp_path, torch.bfloat16))
    assert "sum in float32" in narrow and "1e-4" not in narrow


def test_a_mask_and_an_epilogue_are_cut_before_the_matmul():
    operators = {f"m{n}": Operator("cumsum(x)", "int64[4]", [], "") for n in range(9)}
    operators |= {"fc": Operator("linear(x, w)", "float32[4]", [*operators], "")}
    operators |= {f"e{n}": Operator("neg(fc)", "float32[4]", ["fc"], "", True) for n in range(9)}
    graph = Graph(operators=operators)
    kept = graph.shortened(graph.behind(operators, ()), 3)
    assert [line.partition(":")[0] for line in kept] == ["fc", "e7", "e8"]


def test_the_flags_are_read_from_the_users_module(pool, tmp_path):
    flag = "torch.backends.cuda.matmul.allow_tf32 = True"
    source = write(tmp_path / "model.py", module_source("return self.fc(x)") + flag)
    result = pool.start(Job(Describe(), Target(str(source)), str(tmp_path))).wait()
    assert result.graph.tf32 == ["matmuls", "convolutions"]


@pytest.mark.parametrize(("dtype", "block"), [("float32", "Gemm"), ("bfloat16", "TmaGemm")])
def test_only_a_building_block_that_can_compute_the_steps_is_quoted(dtype, block):
    session = SimpleNamespace(options=SimpleNamespace(memory=False), note=lambda *_: None)
    lookup = Lookup(session, SimpleNamespace(client=SimpleNamespace(embed=None)), "")
    found = lookup.passages([f"fc: {dtype}[512, 64] = linear(x, w)"], "linear epilogue")
    quoted = [p.source.split(": ")[1] for p in found if "building_blocks" in p.source]
    assert quoted == [block] and len(found) >= 3


def test_a_long_technique_reaches_the_coder_whole():
    technique = "Stage both tokens in shared memory. " * 40 + "Then add the heads."
    answer = json.dumps({"tasks": [{"steps": ["a"], "technique": technique}]})
    assert read_plan(answer, lambda name: [name])[0].technique == technique
