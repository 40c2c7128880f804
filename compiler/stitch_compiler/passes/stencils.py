"""Builds the tensor-core convolutions that read each pixel once for all taps: see `stencil.cuh`.

Those have a stride of 1. With a longer one, the pixels within a stride count as more channels.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from stitch_compiler.ir.expr import Expr, Load, Reduce, Stencil, Terms, constant, guard
from stitch_compiler.ir.graph import Compute, Conv, Node, loop, variables
from stitch_compiler.ir.index import Index, Var, product, unflatten
from stitch_compiler.passes.direct_conv import finished
from stitch_compiler.passes.packing import Packed, Position

MAX_TAPS = 49
MAX_LINE = 7
MAX_WASTE = 2.5


def _taps(call: Conv) -> tuple[int, ...]:
    axes = zip(call.b.shape[2:], call.stride, strict=True)
    return tuple(-(-size.example // step) for size, step in axes)


def _channels(call: Conv) -> Index:
    return (call.b.shape[1] * math.prod(call.stride) + 15) // 16 * 16


def waste(call: Conv) -> float:
    """Its multiplications, with those by the zeros that pad its filters, over the needed ones."""
    return _channels(call).example * math.prod(_taps(call)) / product(call.b.shape[1:]).example


def can_slide(call: Conv, terms: Terms) -> bool:
    taps = _taps(call)
    fits = 1 < math.prod(taps) <= MAX_TAPS and max(taps) <= MAX_LINE
    return terms != "split" and set(call.dilation) == {1} and fits and waste(call) <= MAX_WASTE


def pooling_of(call: Conv, users: Sequence[Node]) -> tuple[Compute, tuple[int, ...]] | None:
    """Its one user and that one's window, if it takes the maximum of pairs along some axes.

    A bias and a clamp keep the order of values, so they can as well come after that.
    """
    match users:
        case [Compute(body=Reduce("max", over, Load(value, at, picks=()), True)) as pool] if (
            value is call.out and not call.residual and at[:2] == pool.at[:2]
        ):
            pairs = list(zip(at[2:], pool.at[2:], strict=False))
            taps = [(read - place * 2).atom for read, place in pairs if read != place]
            is_pairs = all(isinstance(tap, Var) and tap.extent == 2 for tap in taps)
            is_alike = pool.out.shape[:2] == value.shape[:2] and pool.out.rank == value.rank
            if is_pairs and is_alike and taps == list(over) and pool.out.dtype == value.dtype:
                return pool, tuple(1 if read == place else 2 for read, place in pairs)
    return None


def stencil(
    call: Conv, terms: Terms, pooling: tuple[Compute, tuple[int, ...]] | None
) -> list[Node]:
    taps, channels, columns = _taps(call), _channels(call), call.b.shape[0] // call.groups
    out, pool = (pooling[0].out, pooling[1]) if pooling else (call.out, (1,) * len(taps))
    depth = 32 if channels.is_multiple_of(32) and math.prod(taps) <= 9 else 16
    digits = [channels, *map(Index.of, call.stride)]

    def weight(group: Position, n: Index, term: Position) -> Expr:
        source, *phases = unflatten(term[0] * depth + term[-1], digits)
        axes = zip(term[1:-1], call.stride, phases, strict=True)
        at = [group[0] * columns + n, source, *(tap * step + phase for tap, step, phase in axes)]
        tests = [size - 1 - i for i, size in zip(at[1:], call.b.shape[1:], strict=True)]
        return guard(tests, call.b[at], constant(0, call.b.dtype))

    right = Packed.of(
        call.origins[0],
        "packed",
        terms,
        [call.groups],
        columns,
        [
            ("k", channels // depth),
            *zip("trs"[-len(taps) :], map(Index.of, taps), strict=True),
            ("k", Index.of(depth)),
        ],
        weight,
    )

    def element(at: Position) -> Expr:
        axes = zip("dhw"[-len(taps) :], out.shape[2:], pool, taps, strict=True)
        pixel = [loop(name, size * step + count - 1) for name, size, step, count in axes]
        source, *phases = unflatten(channel := loop("k", channels), digits)
        body = call.sample([*at[:2], *pixel], source, phases)
        body = guard([call.b.shape[1] - 1 - source], body, constant(0, body.dtype))
        rows = [out.shape[0], *out.shape[2:]]
        dot = right.dot([at[1] // columns], [at[0], *at[2:]], rows, at[1] % columns, lambda _: body)
        shape = Stencil(out.shape[2:], taps, pool, depth)
        return finished(call, replace(dot, over=variables([*pixel, channel]), stencil=shape), at)

    origins = (*call.origins, *(pooling[0].origins if pooling else ()))
    return [right.node, Compute.define(out, element, origins)]
