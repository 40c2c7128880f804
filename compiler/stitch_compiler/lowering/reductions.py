"""Reductions over whole dimensions, BatchNorm and GroupNorm. Softmax and other norms decompose."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Reduce, Reducer, apply, constant, guard
from stitch_compiler.ir.graph import Shape, Value, loop, variables
from stitch_compiler.ir.index import ONE, Index, larger, product
from stitch_compiler.lowering.rules import Element, Site, lowers, read, require
from stitch_compiler.lowering.views import reshaped, unflatten

Dims = Sequence[int] | int | None

FEW_ROWS = 256
CHUNK = 8192
"""With fewer rows than blocks that fill a card, each long row is first reduced in chunks."""


def neutral(op: Reducer, dtype: torch.dtype) -> Expr:
    if op in ("sum", "prod"):
        return constant(op == "prod", dtype)
    if dtype.is_floating_point:
        return constant(-math.inf if op == "max" else math.inf, dtype)
    if dtype == torch.bool:
        return constant(op == "min", dtype)
    return constant(torch.iinfo(dtype).min if op == "max" else torch.iinfo(dtype).max, dtype)


def fold(op: Reducer, over: Sequence[Index], body: Expr, *, window: bool = False) -> Expr:
    """`body` combined over the loops that `over` holds."""
    loops = variables(over)
    return Reduce(op, loops, body, window, body.dtype) if loops else body


def _normal(dims: Dims, rank: int) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({dim % rank for dim in listed}) if rank else []


def reduce(
    site: Site,
    op: Reducer,
    element: Element,
    shape: Shape,
    dims: Sequence[int],
    dtype: torch.dtype,
    finish: Callable[[Expr], Expr] = lambda total: total,
) -> Value:
    """`finish` of the elements of `shape` combined over `dims`, which are kept with size 1."""
    kept = tuple(ONE if d in dims else size for d, size in enumerate(shape))
    lengths = tuple(shape[d] for d in dims)
    length = product(lengths)

    def term(at: Sequence[Index], inner: Sequence[Index]) -> Expr:
        chosen = dict(zip(dims, inner, strict=True))
        return element([chosen.get(d, i) for d, i in enumerate(at)]).to(dtype)

    def whole(at: Sequence[Index]) -> Expr:
        inner = [loop("r", size) for size in lengths]
        return finish(fold(op, inner, term(at, inner)))

    if product(kept).example >= FEW_ROWS or length.example < 4 * CHUNK:
        return site.compute(whole, kept, dtype, op)

    def chunk(at: Sequence[Index]) -> Expr:
        inner = loop("r", CHUNK)
        flat = at[-1] * CHUNK + inner
        value = term(at[:-1], unflatten(flat, lengths))
        return fold(op, [inner], guard([length - 1 - flat], value, neutral(op, dtype)))

    chunks = (length + CHUNK - 1) // CHUNK
    partial = site.compute(chunk, (*kept, chunks), expr.wide(dtype), "partial")
    site.last.whole = True

    def rest(at: Sequence[Index]) -> Expr:
        inner = loop("r", chunks)
        return finish(fold(op, [inner], partial[[*at, inner]]))

    return site.compute(rest, kept, dtype, op)


def mean_of(site: Site, a: Value, dims: Sequence[int], dtype: torch.dtype) -> Value:
    count = read(product(a.shape[d] for d in dims), (), dtype)
    return reduce(site, "sum", a.__getitem__, a.shape, dims, dtype, lambda total: total / count)


def _register(op: Reducer, *names: str) -> None:
    @lowers(*names)
    def rule(site: Site, a: Value, dims: Dims = None, *_: Any, **__: Any) -> Value:
        kept = reduce(site, op, a.__getitem__, a.shape, _normal(dims, a.rank), site.dtype)
        return reshaped(site, kept, site.shape)


_register("sum", "aten.sum", "prims.sum")
_register("prod", "aten.prod", "prims.prod")
_register("max", "aten.amax", "prims.amax", "aten.max.default")
_register("min", "aten.amin", "prims.amin", "aten.min.default")


def _register_with_positions(op: Reducer) -> None:
    @lowers(f"aten.{op}.dim")
    def rule(site: Site, a: Value, dim: int, _: bool) -> list[Value | None]:
        kept = reduce(site, op, a.__getitem__, a.shape, _normal(dim, a.rank), site.dtype)
        return [reshaped(site, kept, site.shape), None]


_register_with_positions("max")
_register_with_positions("min")


@lowers("aten.mean")
def mean(site: Site, a: Value, dims: Dims = None, *_: Any, **__: Any) -> Value:
    return reshaped(site, mean_of(site, a, _normal(dims, a.rank), site.dtype), site.shape)


def _moments(site: Site, a: Value, dims: Sequence[int], correction: int) -> tuple[Value, Value]:
    """The variance and the mean, in two passes, so that a large offset does not cancel."""
    dtype = expr.wide(site.dtype)
    centre = mean_of(site, a, dims, dtype)
    freedom = read(larger(product(a.shape[d] for d in dims) - correction, 0), (), dtype)

    def square(at: Sequence[Index]) -> Expr:
        distance = a[at] - centre[at]
        return distance * distance

    return reduce(site, "sum", square, a.shape, dims, dtype, lambda total: total / freedom), centre


@lowers("aten.var_mean.correction")
def var_mean(site: Site, a: Value, dims: Dims, correction: float | None, **_: Any) -> list[Value]:
    correction = 1 if correction is None else correction
    require(correction == int(correction), "its correction is a fraction")
    moments = _moments(site, a, _normal(dims, a.rank), int(correction))
    return [site.compute(reshaped(site, value, site.shape).__getitem__) for value in moments]


@lowers("aten.var.correction", "prims.var")
def var(site: Site, a: Value, dims: Dims, correction: float | None, **_: Any) -> Value:
    return var_mean(site, a, dims, correction)[0]


@lowers("aten.group_norm")
def group_norm(
    site: Site, a: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, _: bool
) -> Value:
    """PyTorch's own decomposition of this one depends on the device and on strides."""
    width = a.shape[1] // groups
    grouped = reshaped(site, a, (a.shape[0], Index.of(groups), width, *a.shape[2:]))
    variance, centre = _moments(site, grouped, range(2, grouped.rank), 0)

    def element(at: Sequence[Index]) -> Expr:
        group = [at[0], at[1] // width, *at[1:]]
        value = (a[at] - centre[group]) * apply("rsqrt", variance[group] + eps)
        value = value * weight[at[1:2]].to(value.dtype) if weight else value
        return value + bias[at[1:2]].to(value.dtype) if bias else value

    return site.compute(element)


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
    """As a scale and a shift per channel, which a convolution or product before it can absorb."""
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
