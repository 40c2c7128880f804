"""Folds nearest-neighbour upsampling into the convolution after it.

Taps that fall on copies of one pixel are one tap, with the sum of their weights. Each place within
an enlarged pixel (a phase) has its own sums, so the phases become channels of a convolution of the
small image, and index arithmetic deals those out. With doubling and 3x3 filters, 4/9 of the work
remains.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stitch_compiler.ir.builders import MAX_THIN, fold
from stitch_compiler.ir.expr import Expr, Load, constant, guard, within
from stitch_compiler.ir.graph import Compute, Conv, Graph, Node, Value, loop
from stitch_compiler.ir.index import Index, flatten, product, unflatten

MAX_WORK = 0.75
"""The share of the multiplications that may remain, for the fold to repay its larger weights."""


@dataclass(frozen=True)
class _Axis:
    factor: int
    taps: int
    padding: int

    @property
    def lead(self) -> int:
        """Results that are made before the first real one, so that phases share their pixels."""
        return -self.padding % self.factor

    @property
    def folded_taps(self) -> int:
        return (self.factor + self.taps - 2) // self.factor + 1


def _enlarged(node: Node | None) -> tuple[Value, list[int]] | None:
    """The image whose pixels this node repeats, and how many times along each axis."""
    if not (isinstance(node, Compute) and node.is_view and isinstance(node.body, Load)):
        return None
    small, out = node.body.value, node.out
    if small.rank != out.rank or small.shape[:2] != out.shape[:2]:
        return None
    sizes = [*zip(small.shape[2:], out.shape[2:], strict=True)]
    factors = [max(after.example // before.example, 1) for before, after in sizes]
    is_whole = all(after == before * n for (before, after), n in zip(sizes, factors, strict=True))
    source = [*node.at[:2], *(i // n for i, n in zip(node.at[2:], factors, strict=True))]
    return (small, factors) if is_whole and node.body is small[source] else None


def _folded(conv: Conv, small: Value, axes: Sequence[_Axis]) -> list[Node] | None:
    name, filters = conv.origins[0].name, conv.b.shape[0]
    digits = [*(Index.of(axis.factor) for axis in axes), filters]
    pairs = zip(axes, conv.out.shape[2:], strict=True)
    sizes = [(size + axis.lead + axis.factor - 1) // axis.factor for axis, size in pairs]
    window = [Index.of(axis.folded_taps) for axis in axes]
    weights = Value(f"{name}:phases", (product(digits), small.shape[1], *window), conv.b.dtype)
    weights.role = "prepared"
    phased = Value(f"{name}:phased", (small.shape[0], product(digits), *sizes), conv.out.dtype)
    work = (phased.numel * product(window)).example
    if work > MAX_WORK * conv.out.numel.example * math.prod(axis.taps for axis in axes):
        return None

    def weight(at: Sequence[Index]) -> Expr:
        *phases, own = unflatten(at[0], digits)
        copies = [loop("r", axis.factor) for axis in axes]
        parts = zip(axes, at[2:], copies, phases, strict=True)
        taps = [pixel * axis.factor + copy - phase for axis, pixel, copy, phase in parts]
        tests = [t for tap, n in zip(taps, conv.b.shape[2:], strict=True) for t in within(tap, n)]
        term = guard(tests, conv.b[[own, at[1], *taps]], constant(0, conv.b.dtype))
        return fold("sum", copies, term, window=True)

    def result(at: Sequence[Index]) -> Expr:
        placed = [(i + axis.lead, axis.factor) for i, axis in zip(at[2:], axes, strict=True)]
        channel = flatten([*(i % n for i, n in placed), at[1]], digits)
        return phased[[at[0], channel, *(i // n for i, n in placed)]]

    padding = tuple((axis.padding + axis.lead) // axis.factor for axis in axes)
    return [
        Compute.define(weights, weight, conv.origins),
        replace(conv, a=small, b=weights, out=phased, padding=padding),
        Compute.define(conv.out, result, conv.origins),
    ]


def fold_upsampling(graph: Graph) -> None:
    """Before epilogues are absorbed."""
    producers = graph.producers()
    new: dict[Node, list[Node]] = {}
    for conv in graph.nodes:
        if not (isinstance(conv, Conv) and (found := _enlarged(producers.get(conv.a)))):
            continue
        is_plain = conv.groups == 1 and {*conv.stride, *conv.dilation} == {1}
        if is_plain and conv.b.is_constant and conv.b.shape[1].example > MAX_THIN:
            taps = (size.example for size in conv.b.shape[2:])
            axes = [_Axis(*each) for each in zip(found[1], taps, conv.padding, strict=True)]
            new[conv] = _folded(conv, found[0], axes) or [conv]
    graph.replace(new)
