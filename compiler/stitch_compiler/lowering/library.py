"""Matmuls and convolutions, which stay whole for the libraries or the tensor cores."""

from collections.abc import Sequence

import torch

from stitch_compiler.errors import require
from stitch_compiler.ir.builders import fold, matmul_as_reduction
from stitch_compiler.ir.expr import Expr
from stitch_compiler.ir.graph import Conv, Matmul, Value, loop
from stitch_compiler.ir.index import ONE, Index
from stitch_compiler.lowering.rules import Operand, Site, lowers, per_axis, read
from stitch_compiler.lowering.views import reshaped

Ints = Sequence[int]
_LIBRARY_TYPES = {torch.float32, torch.float16, torch.bfloat16}


def _check(*operands: Value) -> None:
    types = {operand.dtype for operand in operands}
    require(len(types) == 1, "its operands' types differ")
    require(types <= _LIBRARY_TYPES, f"it is on {operands[0].dtype}")
    require(all(operand.numel != 0 for operand in operands), "an operand is empty")


def matmul_of(
    site: Site,
    a: Value,
    b: Value,
    *,
    transposed: bool = False,
    keeps_precision: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    """`b` is one matrix, or has the leading dimensions of `a`."""
    out = site.value((*a.shape[:-1], b.shape[-1 - transposed]), dtype or a.dtype, "matmul")
    call = Matmul(a=a, b=b, out=out, origins=(site.origin,), transposed=transposed)
    call.keeps_precision = keeps_precision
    if a.dtype not in _LIBRARY_TYPES or a.shape[-1] == 1:
        site.nodes.append(matmul_as_reduction(call))
        return out
    _check(a, b)
    site.nodes.append(call)
    return out


@lowers("aten.linear")
def linear(site: Site, a: Value, weight: Value, bias: Value | None) -> Value:
    require(weight.rank == 2, "its weight is not a matrix")
    out = matmul_of(site, a, weight, transposed=True)
    return site.compute(lambda at: out[at] + bias.broadcast(at)) if bias else out


@lowers("aten.bilinear")
def bilinear(site: Site, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    results, first, second = weight.shape
    rows = reshaped(site, weight, (results * first, second))
    halves = matmul_of(site, b, rows, transposed=True)

    def element(at: Sequence[Index]) -> Expr:
        k = loop("k", first)
        value = fold("sum", [k], a[[*at[:-1], k]] * halves[[*at[:-1], at[-1] * first + k]])
        return value + bias[at[-1:]] if bias else value

    return site.compute(element)


@lowers("aten.matmul", "aten.mm.default", "aten.bmm.default")
def matmul(site: Site, a: Value, b: Value) -> Value:
    require(a.rank > 1 and b.rank > 1, "an operand is a vector")
    if b.rank > 2:
        a, b = (stacked(site, operand, site.shape[:-2]) for operand in (a, b))
    return matmul_of(site, a, b)


def stacked(site: Site, matrices: Value, leading: Sequence[Index]) -> Value:
    shape = (*leading, *matrices.shape[-2:])
    if matrices.shape == shape:
        return matrices
    return site.compute(matrices.broadcast, shape, matrices.dtype)


@lowers("aten.addmm.default", "aten.baddbmm.default")
def addmm(site: Site, addend: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    def scaled(value: Value, factor: Operand) -> Value:
        if factor == 1:
            return value
        return site.compute(lambda at: value[at] * read(factor, (), site.dtype), value.shape)

    out, rest = scaled(matmul(site, a, b), alpha), scaled(addend, beta)
    return out if beta == 0 else site.compute(lambda at: out[at] + rest.broadcast(at))


@lowers("aten.conv1d.default", "aten.conv2d.default", "aten.conv3d.default")
def conv(
    site: Site,
    a: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    _: int,
) -> Value:
    axes = weight.rank - 2
    geometry = [per_axis(values, axes) for values in (stride, padding, dilation)]
    out = convolve(site, batched(site, a, weight), weight, site.shape[-axes:], *geometry)
    return biased(site, out, bias)


def batched(site: Site, image: Value, weight: Value) -> Value:
    return image if image.rank == weight.rank else reshaped(site, image, (ONE, *image.shape))


def biased(site: Site, out: Value, bias: Value | None) -> Value:
    """The result of a convolution, which has no batch axis if its input had none."""
    result = site.compute(lambda at: out[at] + bias[at[1:2]], out.shape) if bias else out
    return result if result.rank == len(site.shape) else reshaped(site, result, site.shape)


def convolve(
    site: Site,
    a: Value,
    weight: Value,
    sizes: Sequence[Index],
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
) -> Value:
    _check(a, weight)
    require(all(size.constant for size in weight.shape), "its filter's size varies")
    out = site.value((a.shape[0], weight.shape[0], *sizes), hint="conv")
    site.nodes.append(
        Conv(
            a=a,
            b=weight,
            out=out,
            origins=(site.origin,),
            stride=stride,
            padding=padding,
            dilation=dilation,
        )
    )
    return out
