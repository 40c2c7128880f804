"""Softmax, BatchNorm, GroupNorm and InstanceNorm. The other norms decompose into reductions."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from stitch_compiler.errors import require
from stitch_compiler.ir import expr
from stitch_compiler.ir.chunks import Chunks
from stitch_compiler.ir.expr import Expr, apply, compare, where
from stitch_compiler.ir.graph import Softmax, Value
from stitch_compiler.ir.index import Index
from stitch_compiler.lowering.reductions import listed_dims
from stitch_compiler.lowering.rows import reduce
from stitch_compiler.lowering.rules import Site, lowers
from stitch_compiler.lowering.statistics import moments, peak_and_total
from stitch_compiler.lowering.views import reshaped


def softmax_of(site: Site, a: Value, dim: int, dtype: torch.dtype, *, is_safe: bool) -> Value:
    dims, wide = listed_dims(dim, a.rank), expr.wide(dtype)

    def power(at: Sequence[Index]) -> Expr:
        return apply("exp", a[at].to(wide) - peak[at])

    if chunks := Chunks.of(a.shape, dims, rereads=True):
        peak, total = peak_and_total(site, a, dims, chunks, wide)
        powers, empty = site.compute(power, a.shape, wide, "exp"), (total, 0.0)
    else:
        peak = reduce(site, "max", a.__getitem__, a.shape, dims, wide)
        powers, empty = site.compute(power, a.shape, wide, "exp"), (peak, -math.inf)
        total = reduce(site, "sum", powers.__getitem__, a.shape, dims, wide)

    def element(at: Sequence[Index]) -> Expr:
        share = powers[at] * (1 / total[at])
        return where(compare("eq", empty[0][at], empty[1]), 0, share) if is_safe else share

    out = site.compute(element, a.shape, dtype)
    site.last.softmax = Softmax(a, dims[0], is_safe) if dims else None
    return out


@lowers("aten.softmax.int", "aten._softmax")
def softmax(site: Site, a: Value, dim: int, _: Any) -> Value:
    require(a.dtype.itemsize <= site.dtype.itemsize, "it rounds its input first")
    return softmax_of(site, a, dim, site.dtype, is_safe=False)


@lowers("aten.log_softmax.int", "aten._log_softmax")
def log_softmax(site: Site, a: Value, dim: int, _: Any) -> Value:
    dims, wide = listed_dims(dim, a.rank), expr.wide(site.dtype)
    chunks = Chunks.of(a.shape, dims, rereads=True)
    require(a.dtype.itemsize <= site.dtype.itemsize, "it rounds its input first")
    require(chunks, "its decomposition does as well")
    assert chunks
    peak, total = peak_and_total(site, a, dims, chunks, wide)
    return site.compute(lambda at: a[at].to(wide) - peak[at] - apply("log", total[at]))


@lowers("aten.group_norm")
def group_norm(
    site: Site, a: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, _: bool
) -> Value:
    """PyTorch's own decomposition of this one depends on the device and on strides."""
    width = a.shape[1] // groups
    grouped = reshaped(site, a, (a.shape[0], Index.of(groups), width, *a.shape[2:]))
    variance, centre = moments(site, grouped, range(2, grouped.rank), 0, image=a)

    def element(at: Sequence[Index]) -> Expr:
        group = [at[0], at[1] // width, *at[1:]]
        value = (a[at] - centre[group]) * apply("rsqrt", variance[group] + eps)
        value = value * weight[at[1:2]].to(value.dtype) if weight else value
        return value + bias[at[1:2]].to(value.dtype) if bias else value

    return site.compute(element)


@lowers("aten.instance_norm")
def instance_norm(
    site: Site,
    a: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    uses_input: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Value:
    """Its decomposition joins the batch to the channels, which fixes their order in memory."""
    require(uses_input and not running_mean and not running_var, "it has running statistics")
    require(a.shape[1].constant, "its channels vary")
    return group_norm(site, a, a.shape[1].example, weight, bias, eps, False)


@lowers("aten._native_batch_norm_legit_no_training")
def batch_norm(
    site: Site,
    a: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_var: Value,
    _: float,
    eps: float,
) -> list[Value | None]:
    """As a scale and a shift per channel, which a convolution or matmul before it can absorb."""
    dtype = expr.wide(site.dtype)

    def scale_of(at: Sequence[Index]) -> Expr:
        deviation = apply("sqrt", running_var[at].to(dtype) + eps)
        return weight[at].to(dtype) / deviation if weight else 1 / deviation

    def shift_of(at: Sequence[Index]) -> Expr:
        moved = running_mean[at].to(dtype) * scale[at]
        return bias[at].to(dtype) - moved if bias else apply("neg", moved)

    scale = site.compute(scale_of, running_var.shape, dtype, "scale")
    shift = site.compute(shift_of, running_var.shape, dtype, "shift")
    scaled = site.compute(lambda at: a[at] * scale[at[1:2]])
    return [site.compute(lambda at: scaled[at] + shift[at[1:2]]), None, None]


@lowers("aten.batch_norm")
def batch_norm_by_mode(
    site: Site,
    a: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_var: Value,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> list[Value | None]:
    require(not training, "it uses the batch's statistics")
    return batch_norm(site, a, weight, bias, running_mean, running_var, momentum, eps)[:1]
