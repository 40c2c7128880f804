"""Repeated layers are one function and a loop, and the program that they state is unchanged."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import Function, assert_matches, planned, stitch
from stitch_compiler.emit import layers
from stitch_compiler.emit.cuda import cuda_text
from stitch_runtime import abi, build
from stitch_runtime.source.steps import outline

X = torch.randn(2, 4, 8)


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 16), nn.Linear(16, width)

    def forward(self, x, table=0):
        return x + self.down(F.gelu(self.up(self.norm(x)) + table))


def blocks(count, kind=Block):
    return nn.ModuleList(kind() for _ in range(count))


def stack(m, x):
    for layer in m.layers:
        x = layer(x)
    return x


def shared_table(m, x):
    table = m.angles.cos().softmax(0)
    for layer in m.layers:
        x = layer(x, table)
    return x.sum(1)


def add_fused_into_the_next_norm(m, x):
    residual = x.sin()
    for layer in m.layers:
        residual = residual * x.sigmoid()
        x = layer.down(layer.up(layer.norm(residual)))
    return F.layer_norm(x + residual, (8,))


def first_layer_differs(m, x):
    for layer in m.layers:
        hidden = layer.norm(x * 2 if layer is m.layers[0] else x)
        x = layer.down(F.gelu(layer.up(hidden))).softmax(1)
    return x


def two_streams(m, x):
    y = x.cumsum(1)
    for layer in m.layers:
        x, y = layer(x) * y, (x + y).softmax(1)
    return y, x


def operators_between_layers(m, x):
    for layer in m.layers:
        x = layer(x).softmax(-1).sort(-1).values
    return x * 2


def skip_connections(m, x):
    skips = []
    for layer in m.layers:
        skips.append(x := layer(x))
    for layer in m.more:
        x = layer(x) * skips.pop()
    return x


def every_layers_result(m, x):
    return [x := layer(x) for layer in m.layers]


def shared_weights(m, x):
    for _ in m.layers:
        x = m.layers[0](x)
    return x


def caches_among_the_inputs(m, x, *caches):
    for layer, cache in zip(m.layers, caches, strict=False):
        x = layer(x, cache)
    return x


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total += x.sum((0, 1))
        return super().forward(x + self.total)


def two_widths(m, x):
    x = stack(m, x).repeat(1, 1, 2).softmax(1)
    for layer in m.wide:
        x = layer(x)
    return x


def flat(count):
    return nn.Sequential(*(m for _ in range(count) for m in (nn.Linear(8, 8), nn.LayerNorm(8))))


def case(function, count):
    kind = Stateful if function is Stateful else Block
    parts = {
        "layers": flat(count) if function is flat else blocks(count, kind),
        "more": blocks(count),
        "wide": blocks(count, lambda: Block(16)),
        "angles": torch.randn(16),
    }
    caches = [torch.randn(2, 4, 16) for _ in range(count) if function is caches_among_the_inputs]
    return Function(stack if function in (flat, Stateful) else function, **parts), X, *caches


CASES = [
    stack,
    shared_table,
    add_fused_into_the_next_norm,
    first_layer_differs,
    two_streams,
    operators_between_layers,
    skip_connections,
    every_layers_result,
    shared_weights,
    caches_among_the_inputs,
    Stateful,
    two_widths,
    flat,
]


def text_of(made):
    return cuda_text(made, "case_cuda.py", ("case.py", "Function"))


def described(cuda):
    """With tensors by name. What all layers share is declared earlier, so numbers differ."""
    program = abi.Context(build.build(cuda, build.HOST)).describe()
    names = [tensor.name for tensor in program.tensors]
    tensors = {
        t.name: t._replace(base=names[t.base], slot=t.slot * (t.role != "weight"))
        for t in program.tensors
    }

    def named(step):
        reads, writes = ([names[n] for n in side] for side in (step.reads, step.writes))
        return replace(step, reads=reads, writes=writes)

    assert len(tensors) == len(names)
    steps, preparations = ([*map(named, each)] for each in (program.steps, program.preparations))
    return replace(program, tensors=tensors, steps=steps, preparations=preparations)


@pytest.mark.parametrize("function", CASES)
def test_the_loop_states_the_same_program(function, tmp_path, monkeypatch, device, strict):
    module, *inputs = case(function, 5)
    made = stitch(tmp_path, module, *inputs)
    monkeypatch.setattr(layers, "MIN_SAVED", math.inf)
    (unrolled := tmp_path / "unrolled.cu").write_text(text_of(made.plan))
    assert "p.layer(" in made.cuda.read_text() and "p.layer(" not in unrolled.read_text()
    assert (program := described(made.cuda)) == described(unrolled)

    read = [step for step in outline(made.cuda.read_text()).steps if step.site.method != "prepare"]
    assert [step.id for step in read] == [step.id for step in program.steps]
    original, drop_in = made.instances(device)
    inputs = [x.to(device) for x in inputs]
    assert_matches(drop_in(*inputs), original(*inputs), 1e-4)


@pytest.mark.parametrize("function", CASES)
def test_the_file_does_not_grow_with_the_layers(function):
    counts = (10, 15) if function in (caches_among_the_inputs, Stateful) else (4, 9)
    short, long = (text_of(planned(*case(function, count))) for count in counts)
    assert long.count("\n") <= short.count("\n") + 2
    if function not in (flat, shared_weights):
        lines = {step.id: step.site.line for step in outline(long).steps}
        assert len({lines[f"layers.{n}.up"] for n in range(counts[1])}) == 1, "one edit serves all"
