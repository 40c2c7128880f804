"""Pooling: a reduction over a small window that slides across the last dimensions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from stitch_compiler.errors import require
from stitch_compiler.ir.builders import fold, neutral
from stitch_compiler.ir.expr import Expr, Reducer, guard, within
from stitch_compiler.ir.graph import Value, loop
from stitch_compiler.ir.index import Index, IndexLike, flatten, larger, product, smaller
from stitch_compiler.lowering.reductions import first_extreme, mean_of, position_of, ranked
from stitch_compiler.lowering.rows import reduce
from stitch_compiler.lowering.rules import Site, lowers, per_axis, read

Ints = Sequence[int]


@dataclass(frozen=True)
class Span:
    """A window along one axis: `count` taps, `step` apart from `start`, that lie below `end`."""

    start: Index
    end: Index
    count: IndexLike
    step: int = 1


def _pool(
    a: Value, op: Reducer, at: Sequence[Index], spans: Sequence[Span], *, finds: bool = False
) -> Expr:
    """With `finds`, where the maximum is among the pooled dimensions."""
    taps = [loop(name, span.count) for name, span in zip("trs"[-len(spans) :], spans, strict=True)]
    inner = [span.start + tap * span.step for span, tap in zip(spans, taps, strict=True)]
    tests = [test for i, span in zip(inner, spans, strict=True) for test in within(i, span.end)]
    value: Expr = a[[*at[: -len(spans)], *inner]]
    if finds:
        value = ranked(op, value, flatten(inner, a.shape[-len(spans) :]))
    result = fold(op, taps, guard(tests, value, neutral(op, value.dtype)), window=True)
    return position_of(result) if finds else result


def _with_positions(
    site: Site, a: Value, spans: Callable[[Sequence[Index]], list[Span]]
) -> list[Value | None]:
    values = site.compute(lambda at: _pool(a, "max", at, spans(at)))
    if a.dtype.itemsize > 4:
        return [values, None]
    places = site.compute(lambda at: _pool(a, "max", at, spans(at), finds=True), dtype=torch.int64)
    return [values, places]


def _sliding(
    a: Value, at: Sequence[Index], axes: int, kernel: Ints, stride: Ints, padding: Ints, gaps: Ints
) -> list[Span]:
    geometry = (per_axis(values, axes) for values in (kernel, stride or kernel, padding, gaps))
    return [
        Span(i * step - pad, size, count, gap)
        for i, size, count, step, pad, gap in zip(
            at[-axes:], a.shape[-axes:], *geometry, strict=True
        )
    ]


def _adaptive(site: Site, a: Value, at: Sequence[Index], axes: int) -> list[Span]:
    spans = []
    for i, size, out in zip(at[-axes:], a.shape[-axes:], site.shape[-axes:], strict=True):
        widest: IndexLike = (size + out - 1) // out + 1
        if (n := size.constant) and (m := out.constant):
            widest = max(-(-(j + 1) * n // m) - j * n // m for j in range(m))
        elif size == out:
            widest = 1
        spans.append(Span(i * size // out, ((i + 1) * size + out - 1) // out, widest))
    return spans


def _register(axes: int) -> None:
    @lowers(f"aten.max_pool{axes}d")
    def max_pool(
        site: Site, a: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, _: bool
    ) -> Value:
        return site.compute(
            lambda at: _pool(a, "max", at, _sliding(a, at, axes, kernel, stride, padding, dilation))
        )

    @lowers(f"aten.max_pool{axes}d_with_indices")
    def max_pool_with_positions(site: Site, a: Value, *geometry: Ints) -> list[Value | None]:
        return _with_positions(site, a, lambda at: _sliding(a, at, axes, *geometry[:4]))

    @lowers(f"aten.avg_pool{axes}d")
    def avg_pool(
        site: Site,
        a: Value,
        kernel: Ints,
        stride: Ints,
        padding: Ints,
        _: bool,
        count_padding: bool,
        divisor: int | None = None,
    ) -> Value:
        require(site.dtype.is_floating_point, "it is on integers")
        margins = per_axis(padding if count_padding else 0, axes)

        def element(at: Sequence[Index]) -> Expr:
            spans = _sliding(a, at, axes, kernel, stride, padding, [1])
            counted = product(
                smaller(span.start + span.count, span.end + margin) - larger(span.start, -margin)
                for span, margin in zip(spans, margins, strict=True)
            )
            return _pool(a, "sum", at, spans) / read(divisor or counted, (), site.dtype)

        return site.compute(element)

    def is_global(site: Site) -> bool:
        return all(size == 1 for size in site.shape[-axes:])

    @lowers(f"aten.adaptive_avg_pool{axes}d", f"aten._adaptive_avg_pool{axes}d")
    def adaptive_avg_pool(site: Site, a: Value, _: Ints) -> Value:
        if is_global(site):
            return mean_of(site, a, range(a.rank - axes, a.rank), site.dtype)

        def element(at: Sequence[Index]) -> Expr:
            spans = _adaptive(site, a, at, axes)
            counted = product(span.end - span.start for span in spans)
            return _pool(a, "sum", at, spans) / read(counted, (), site.dtype)

        return site.compute(element)

    @lowers(f"aten.adaptive_max_pool{axes}d")
    def adaptive_max_pool(site: Site, a: Value, _: Ints) -> list[Value | None]:
        if not is_global(site):
            return _with_positions(site, a, lambda at: _adaptive(site, a, at, axes))
        dims = range(a.rank - axes, a.rank)
        values = reduce(site, "max", a.__getitem__, a.shape, dims, site.dtype)
        return [values, first_extreme(site, "max", a, dims)]


for _axes in (1, 2, 3):
    _register(_axes)
