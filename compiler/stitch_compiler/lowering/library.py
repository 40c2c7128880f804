"""Matrix products and convolutions, which stay whole for cuBLASLt and cuDNN."""

from collections.abc import Sequence

import torch

from stitch_compiler.ir.graph import Conv, Matmul, Value
from stitch_compiler.ir.index import ONE, Index
from stitch_compiler.lowering.rules import Operand, Site, lowers, per_axis, read, require
from stitch_compiler.lowering.views import reshaped

Ints = Sequence[int]


def _check(*operands: Value) -> None:
    types = {operand.dtype for operand in operands}
    require(len(types) == 1, "its operands' types differ")
    require(
        types <= {torch.float32, torch.float16, torch.bfloat16}, f"it is on {operands[0].dtype}"
    )
    require(all(operand.numel != 0 for operand in operands), "an operand is empty")


def _product(site: Site, a: Value, b: Value, *, transposed: bool = False) -> Value:
    _check(a, b)
    out = site.value((*a.shape[:-1], b.shape[-1 - transposed]), hint="product")
    site.nodes.append(Matmul(a=a, b=b, out=out, origins=(site.origin,), transposed=transposed))
    return out


@lowers("aten.linear")
def linear(site: Site, a: Value, weight: Value, bias: Value | None) -> Value:
    require(weight.rank == 2, "its weight is not a matrix")
    out = _product(site, a, weight, transposed=True)
    return site.compute(lambda at: out[at] + bias.broadcast(at)) if bias else out


@lowers("aten.matmul", "aten.mm.default", "aten.bmm.default")
def matmul(site: Site, a: Value, b: Value) -> Value:
    require(a.rank > 1 and b.rank > 1, "an operand is a vector")
    if b.rank > 2:

        def stacked(operand: Value) -> Value:
            shape = (*site.shape[:-2], *operand.shape[-2:])
            return operand if operand.shape == shape else site.compute(operand.broadcast, shape)

        a, b = stacked(a), stacked(b)
    return _product(site, a, b)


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
    _check(a, weight)
    require(all(size.constant for size in weight.shape), "its filter's size varies")
    axes, batched = weight.rank - 2, a.rank == weight.rank
    lead: tuple[Index, ...] = () if batched else (ONE,)
    out = result = site.value((*lead, *site.shape), hint="conv")
    node = Conv(
        a=a if batched else reshaped(site, a, (ONE, *a.shape)),
        b=weight,
        out=out,
        origins=(site.origin,),
        stride=per_axis(stride, axes),
        padding=per_axis(padding, axes),
        dilation=per_axis(dilation, axes),
    )
    site.nodes.append(node)
    if bias:
        result = site.compute(lambda at: out[at] + bias[at[1:2]], out.shape)
    return result if batched else reshaped(site, result, site.shape)


@lowers("aten.convolution.default")
def convolution(
    site: Site,
    a: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    _: Ints,
    groups: int,
) -> Value:
    require(not transposed, "it is transposed")
    return conv(site, a, weight, bias, stride, padding, dilation, groups)
