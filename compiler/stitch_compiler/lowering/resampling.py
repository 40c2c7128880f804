"""Interpolation, as PyTorch's CUDA kernels do it.

Its decompositions lack their shortcuts for sizes that do not change, and so give other results.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce as combine
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from stitch_compiler.errors import require
from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold, put
from stitch_compiler.ir.expr import Expr, apply, compare, constant, guard, where, within
from stitch_compiler.ir.graph import Value, loop
from stitch_compiler.ir.index import Index, larger
from stitch_compiler.lowering.rows import reduce
from stitch_compiler.lowering.rules import Site, lowers, read

Filter = tuple[int, Callable[[Expr], Expr]]
"""How far it reaches, and its weight at a distance within that."""
Taps = list[tuple[Expr, Expr]]
"""Positions along one axis, with their weights."""

_DIFFERS = "PyTorch's CPU and CUDA kernels disagree where a scale factor barely changes a size"


@dataclass(frozen=True)
class _Axis:
    given: Index
    wanted: Index
    factor: float | None

    @property
    def is_kept(self) -> bool:
        return self.given == self.wanted

    def rounds_to(self, whole: int) -> bool:
        """Whether the size grows by this factor only because it is rounded down."""
        return self.wanted == self.given * whole and self.factor not in (None, whole)

    @property
    def may_round_to_same(self) -> bool:
        """At some run-time size."""
        return self.given.constant is None and 1 < (self.factor or 1) < 2

    def step(self, dtype: torch.dtype, *, corners: bool = False) -> Expr:
        """The distance in the input between two neighbours of the result."""
        if self.factor and not corners:
            return constant(1 / self.factor, dtype)
        given, wanted = self.given - corners, larger(self.wanted - corners, 1)
        if given.constant is None or wanted.constant is None:
            return read(given, (), dtype) / read(wanted, (), dtype)
        return constant(given.constant / wanted.constant, dtype)


def _axes(site: Site, a: Value, factors: Sequence[Any]) -> list[_Axis]:
    """`factors` are an operator's last arguments: one for each axis, or else a list or None."""
    if len(factors) == 1 and not isinstance(factors[0], int | float):
        factors = factors[0] or [None] * (a.rank - 2)
    require(not any(isinstance(f, Expr | Index) for f in factors), "its scale factor varies")
    return [_Axis(*each) for each in zip(a.shape[2:], site.shape[2:], factors, strict=True)]


def _unless_same(axes: Sequence[_Axis], step: Expr) -> Expr:
    """`step`, or 1 at the run-time sizes at which none of these axes changes."""
    if not any(axis.may_round_to_same for axis in axes):
        return step
    changes = (expr.number(axis.wanted - axis.given) for axis in axes)
    tests = (compare("eq", change, 0) for change in changes)
    return where(combine(lambda x, y: apply("logical_and", x, y), tests), 1, step)


def _whole_factor(axis: _Axis, offset: float) -> int | None:
    """The factor, if integer division finds the neighbours that float32 does. For 41 it fails."""
    factor = axis.wanted.example // axis.given.example
    if axis.wanted != axis.given * factor or axis.factor not in (None, factor):
        return None
    with unset_fake_temporarily():
        places = torch.arange(axis.wanted.constant or 1 << 16, device="cpu")
        rounded = ((places.float() + offset) * (1 / factor)).long()
        return factor if torch.equal(rounded, places // factor) else None


def _register_nearest(prefix: str, offset: float) -> None:
    @lowers(*(f"aten.{prefix}{count}d" for count in (1, 2, 3)))
    def rule(site: Site, a: Value, _: object, *factors: Any) -> Value:
        axes = _axes(site, a, factors)
        # On a GPU the 2-D kernel copies an axis that keeps its size. On a CPU, the kernel for
        # small or channels-last images does so in 3-D too, and halves where the size doubles.
        copies = len(axes) == 2
        is_small = sum(axis.wanted.example for axis in axes) <= 128
        for axis in axes if len(axes) > 1 else ():
            require(not axis.rounds_to(1) or (copies and is_small and not offset), _DIFFERS)
            require(not axis.rounds_to(2) or offset, _DIFFERS)

        def source(axis: _Axis, i: Index) -> Index | Expr:
            if factor := 1 if copies and axis.is_kept else _whole_factor(axis, offset):
                return i // factor
            step, place = (
                _unless_same([axis] * copies, axis.step(torch.float32)),
                read(i, (), torch.float32),
            )
            rounded = ((place + offset if offset else place) * step).to(torch.int64)
            return apply("minimum", rounded, expr.number(axis.given - 1))

        return site.compute(lambda at: a.pick([*at[:2], *map(source, axes, at[2:])]))


_register_nearest("upsample_nearest", 0)
_register_nearest("_upsample_nearest_exact", 0.5)


def _cubic(x: Expr, slope: float) -> tuple[Expr, Expr]:
    """Keys' kernel with this slope at 1: for a distance of under 1, and for one of 1 to 2."""
    return (x * (slope + 2) - (slope + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * slope


def _linear_taps(place: Expr, last: Expr) -> Taps:
    place = apply("maximum", place, 0)
    first = apply("minimum", place.to(torch.int64), last)
    share = place - first.to(place.dtype)
    return [(first, constant(1, place.dtype) - share), (apply("minimum", first + 1, last), share)]


def _cubic_taps(place: Expr, last: Expr) -> Taps:
    before = apply("floor", place)
    near = place - before
    far = constant(1, place.dtype) - near
    distances = ((near + 1, 1), (near, 0), (far, 0), (far + 1, 1))
    return [
        (apply("clamp", before.to(torch.int64) + (n - 1), 0, last), _cubic(x, -0.75)[piece])
        for n, (x, piece) in enumerate(distances)
    ]


def _register_blend(taps_at: Callable[[Expr, Expr], Taps], *names: str) -> None:
    @lowers(*(f"aten.upsample_{name}" for name in names))
    def rule(site: Site, a: Value, _: object, corners: bool, *factors: Any) -> Value:
        require(site.dtype.is_floating_point, "it is on integers")
        axes, dtype = _axes(site, a, factors), expr.wide(site.dtype)
        is_rounded = not corners and any(axis.rounds_to(1) for axis in axes)
        # A GPU copies if no size changes. A CPU copies each axis that does not, unless cubic.
        is_copy = all(axis.is_kept for axis in axes)
        require(not is_rounded or (is_copy and taps_at is _linear_taps), _DIFFERS)
        if is_copy:
            return a

        def taps(axis: _Axis, i: Index) -> Taps:
            step, place = axis.step(dtype, corners=corners), read(i, (), dtype)
            place = place * step if corners else (place + 0.5) * _unless_same(axes, step) - 0.5
            return taps_at(place, expr.number(axis.given - 1))

        def blend(chosen: Sequence[Index | Expr], rest: Sequence[Taps]) -> Expr:
            if not rest:
                return a.pick(chosen)
            parts = (blend([*chosen, place], rest[1:]) * weight for place, weight in rest[0])
            return combine(Expr.__add__, parts)

        return site.compute(lambda at: blend(at[:2], [*map(taps, axes, at[2:])]))


_register_blend(_linear_taps, "linear1d", "bilinear2d", "trilinear3d")
_register_blend(_cubic_taps, "bicubic2d")


def _antialiased_cubic(x: Expr) -> Expr:
    return where(compare("lt", x, 1), *_cubic(x, -0.5))


def _along(site: Site, a: Value, dim: int, size: Index, scale: float, chosen: Filter) -> Value:
    (reach, weigh), width, exact = chosen, max(scale, 1), torch.float64
    ratio, margin = Fraction(scale).limit_denominator(1 << 14), math.ceil(reach * width) + 1
    shape, wide = (size, Index.of(2 * margin + 1)), expr.wide(site.dtype)

    def source(result: Index, tap: Index) -> Index:
        return (2 * result + 1) * ratio.numerator // (2 * ratio.denominator) - margin + tap

    def raw(at: Sequence[Index]) -> Expr:
        place = source(*at)
        centre = (read(at[0], (), exact) + 0.5) * scale
        distance = apply("abs", read(place, (), exact) + 0.5 - centre) / width
        weight = where(compare("lt", distance, reach), weigh(distance), 0)
        return guard(within(place, a.shape[dim]), weight, constant(0, exact))

    total = reduce(site, "sum", raw, shape, [1], exact)
    weights = site.compute(lambda at: raw(at) / total[at], shape, wide, "weights")

    def element(at: Sequence[Index]) -> Expr:
        tap = loop("s", shape[1])
        place = source(at[dim], tap)
        term = a[put(at, dim, place)] * weights[[at[dim], tap]]
        inside = guard(within(place, a.shape[dim]), term, constant(0, wide))
        return fold("sum", [tap], inside, window=True)

    return site.compute(element, put(a.shape, dim, size))


def _register_antialiased(name: str, chosen: Filter) -> None:
    @lowers(f"aten._upsample_{name}2d_aa.default")
    def rule(site: Site, a: Value, _: object, corners: bool, *factors: float | None) -> Value:
        require(site.dtype.is_floating_point, "it is on integers")
        require(corners or not any(x.rounds_to(1) for x in _axes(site, a, factors)), _DIFFERS)
        for dim, factor in ((3, factors[1]), (2, factors[0])):
            given, wanted = a.shape[dim].constant, site.shape[dim].constant
            require(given and wanted, "it resizes an axis whose size varies")
            assert given and wanted
            scale = 1 / factor if factor else given / wanted
            scale = (given - 1) / max(wanted - 1, 1) * (wanted > 1) if corners else scale
            if given != wanted:
                a = _along(site, a, dim, site.shape[dim], scale, chosen)
        return a


_register_antialiased("bilinear", (1, lambda x: apply("neg", x) + 1))
_register_antialiased("bicubic", (2, _antialiased_cubic))
