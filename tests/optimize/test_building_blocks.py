"""The worked examples in the Coder's notes are replies that build, and compute what they say."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import Function, assert_matches, stitch
from stitch_agents.coder.edits import screen
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.language_model import coder_prompt, read_code
from stitch_agents.coder.tasks import Candidate, Lead
from stitch_agents.jobs import Result, Status
from stitch_agents.jobs.graph import Graph
from stitch_agents.llm.prompts import Problem
from stitch_agents.llm.records import Task
from stitch_agents.llm.retrieval.library import Library
from stitch_agents.verifier.symbols import _symbols
from stitch_agents.worker.describing import graph_of
from stitch_runtime import build
from stitch_runtime.build.toolchain import DEFAULT_ARCH


def linear(dtype):
    return nn.Linear(128, 96, bias=False, dtype=dtype)


KINDS = ("undefined", "defined")
CASES = {
    "TmaGemm": lambda: (
        Function(
            lambda m, x: F.silu(m.gate(x)) * m.up(x),
            gate=linear(torch.bfloat16),
            up=linear(torch.bfloat16),
        ),
        {"x": torch.randn(70, 128).bfloat16()},
    ),
    "Gemm": lambda: (
        Function(lambda m, x: m.fc(x).relu(), fc=linear(torch.float32)),
        {"x": torch.randn(70, 128)},
    ),
    "TmaAttention": lambda: (
        Function(lambda m, *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)),
        {name: torch.randn(2, 1, 200, 64).bfloat16() for name in "qkv"},
    ),
    "Gemv": lambda: (
        Function(
            lambda m, x: F.silu(m.gate(h := F.rms_norm(x, [128], eps=1e-5))) * m.up(h),
            gate=linear(torch.bfloat16),
            up=linear(torch.bfloat16),
        ),
        {"x": torch.randn(3, 1, 128).bfloat16()},
    ),
    "DecodeAttention": lambda: (
        Function(lambda m, *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True)),
        {"q": torch.randn(3, 8, 1, 64).bfloat16()}
        | {name: torch.randn(3, 2, 150, 64).bfloat16() for name in "kv"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_example_on_offer_replaces_the_compilers_steps(name, tmp_path, device, strict):
    module, inputs = CASES[name]()
    is_decoding = name in ("Gemv", "DecodeAttention")  # which the compiler would use by itself
    options = {"tensor_cores": "never"} if is_decoding else {}
    made = stitch(tmp_path, module, *inputs.values(), options=options)
    text = made.cuda.read_text()
    given = re.findall(r"auto (\w+) = p\.(?:input|output)<", text)
    for old, new in zip(given, [*inputs, "out"], strict=True):
        head, define, body = text.partition("void stitch::define")
        text = head + define + re.sub(rf'(?<![".\w]){old}\b', new, body)
    files = {made.cuda.name: text, made.wrapper.name: made.wrapper.read_text()}
    program = Stitched(files, made.wrapper.name, made.cuda.name)
    graph, support = graph_of(made.plan.captured, Graph()), tmp_path / program.support
    steps = tuple(unit.id for unit in program.units(graph))

    headers = {str(path.relative_to(support)): "" for path in support.rglob("*.cuh")}
    lead = Lead(Candidate("start", program, Result(Status.CORRECT), frozenset(steps)), steps)
    prompt = coder_prompt(Problem("", graph, headers=headers), Task("Write it", steps), lead).user
    *general, offered = re.findall(
        r"(?s)# A building block that you may use\. (.*?\n```\n)", prompt
    )
    assert offered.startswith(f"{name}: ") and len(general) == is_decoding
    assert any(offered.partition("\n")[2].strip() == p.text for p in Library().search(name)[0])

    made.cuda.write_text(
        program.rewritten(steps, read_code(offered), True)[0].files[made.cuda.name]
    )
    objects = build.compile_unit(made.cuda, DEFAULT_ARCH)
    needed, own = (_symbols(objects, f"--{kind}-only") for kind in KINDS)
    assert needed and not screen.foreign_symbols(needed - own, False)
    original, drop_in = made.instances(device)
    tensors = [tensor.to(device) for tensor in inputs.values()]
    assert_matches(drop_in(*tensors), original(*tensors), 1e-4)
