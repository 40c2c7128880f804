"""Interpolation with antialiasing, one axis at a time. The other modes decompose."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch

from stitch_compiler.errors import require
from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold, put
from stitch_compiler.ir.expr import Expr, apply, compare, constant, guard, where, within
from stitch_compiler.ir.graph import Value, loop
from stitch_compiler.ir.index import Index
from stitch_compiler.lowering.rows import reduce
from stitch_compiler.lowering.rules import Site, lowers, read

Filter = tuple[int, Callable[[Expr], Expr]]
"""How far it reaches, and its weight at a distance within that."""


def _keys(x: Expr) -> Expr:
    """The cubic with a slope of -1/2 at 1."""
    near, far = (x * 1.5 - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return where(compare("lt", x, 1), near, far)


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


def _register(name: str, chosen: Filter) -> None:
    @lowers(f"aten._upsample_{name}2d_aa.default")
    def rule(site: Site, a: Value, _: object, corners: bool, *factors: float | None) -> Value:
        require(site.dtype.is_floating_point, "it is on integers")
        for dim, factor in ((3, factors[1]), (2, factors[0])):
            given, wanted = a.shape[dim].constant, site.shape[dim].constant
            require(given and wanted, "it resizes an axis whose size varies")
            assert given and wanted
            scale = 1 / factor if factor else given / wanted
            scale = (given - 1) / max(wanted - 1, 1) * (wanted > 1) if corners else scale
            if given != wanted:
                a = _along(site, a, dim, site.shape[dim], scale, chosen)
        return a


_register("bilinear", (1, lambda x: apply("neg", x) + 1))
_register("bicubic", (2, _keys))
