"""Running sums, products and extremes along one dimension."""

from typing import Any

import torch

from stitch_compiler.ir.builders import Element
from stitch_compiler.ir.expr import Reducer, constant
from stitch_compiler.ir.graph import Value
from stitch_compiler.lowering.reductions import LAST, position_of, ranked
from stitch_compiler.lowering.rules import Site, lowers


def _register_scan(name: str, op: Reducer) -> None:
    @lowers(f"aten.{name}")
    def rule(site: Site, a: Value, dim: int, **_: Any) -> Value:
        return _scan(site, op, a.__getitem__, dim, site.dtype)


def _scan(site: Site, op: Reducer, element: Element, dim: int, dtype: torch.dtype) -> Value:
    out = site.compute(element, dtype=dtype)
    if out.rank and out.shape[dim] != 1:
        site.last.scan, site.last.whole, site.last.lead = (op, dim % out.rank), True, site.origin
    return out


_register_scan("cumsum", "sum")
_register_scan("cumprod", "prod")
_register_scan("logcumsumexp", "logsumexp")


def _register_running(op: Reducer) -> None:
    @lowers(f"aten.cum{op}")
    def rule(site: Site, a: Value, dim: int) -> list[Value | None]:
        values = _scan(site, op, a.__getitem__, dim, site.dtype)
        if not a.rank:
            return [values, site.compute(lambda _: constant(0, torch.int64), dtype=torch.int64)]
        if a.dtype.itemsize > 4:
            return [values, None]
        # Of equal elements the last wins.
        best = _scan(site, "max", lambda at: ranked(op, a[at], LAST - at[dim]), dim, torch.int64)
        return [
            values,
            site.compute(lambda at: position_of(best[at]) * -1 + LAST, dtype=torch.int64),
        ]


_register_running("max")
_register_running("min")
