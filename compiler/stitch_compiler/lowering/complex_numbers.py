"""Single-precision complex numbers, as far as rotary embeddings and spectra need them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stitch_compiler.ir.expr import Expr, Op, apply, guard
from stitch_compiler.ir.graph import Value
from stitch_compiler.ir.index import Index
from stitch_compiler.lowering.rules import Operand, Site, lowers, read

_MIXED = {"view_as_complex", "view_as_real", "complex", "polar", "mul", "abs", "real", "imag"}
_MOVES = {
    *("alias", "clone", "contiguous", "detach", "expand", "flatten", "index", "index_select"),
    *("permute", "reshape", "select", "slice", "split", "split_with_sizes", "squeeze", "t"),
    *("transpose", "unflatten", "unsqueeze", "view", "_unsafe_view"),
}
_CASTS = {"to", "_to_copy"}
"""Only between complex tensors."""


def can_lower(name: str, values: Any) -> bool:
    """`values` holds an operator's arguments and results."""
    leaves = pytree.tree_leaves(values)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    kinds = {tensor.dtype for tensor in tensors if tensor.is_complex()}
    if not kinds:
        return True
    if kinds != {torch.complex64} or any(tensor.is_conj() for tensor in tensors):
        return False
    is_alike = all(tensor.is_complex() for tensor in tensors)
    return name in _MIXED or name in _MOVES or (name in _CASTS and is_alike)


def _joined(real: Expr, imaginary: Expr) -> Expr:
    return Op("complex64", (real, imaginary), torch.complex64)


def parts(number: Expr) -> tuple[Expr, Expr]:
    return Op("real_part", (number,), torch.float32), Op("imag_part", (number,), torch.float32)


def multiply(site: Site, *factors: Operand | complex) -> Value:
    """A real factor gets an imaginary part of 0, as in PyTorch."""

    def factor(given: Operand | complex, at: Sequence[Index]) -> Expr:
        if isinstance(given, Value) and given.dtype.is_complex:
            return given.broadcast(at)
        both = (given.real, given.imag) if isinstance(given, complex) else (given, 0)
        return _joined(*(read(part, at, torch.float32) for part in both))

    return site.compute(lambda at: Op("mul", tuple(factor(f, at) for f in factors), site.dtype))


@lowers("aten.view_as_complex")
def view_as_complex(site: Site, a: Value) -> Value:
    return site.compute(lambda at: _joined(a[[*at, 0]], a[[*at, 1]]))


@lowers("aten.view_as_real")
def view_as_real(site: Site, a: Value) -> Value:
    return site.compute(lambda at: guard([-at[-1]], *parts(a[at[:-1]])))


@lowers("aten.complex")
def from_parts(site: Site, real: Value, imaginary: Value) -> Value:
    return site.compute(lambda at: _joined(real.broadcast(at), imaginary.broadcast(at)))


@lowers("aten.polar")
def polar(site: Site, size: Value, angle: Value) -> Value:
    def element(at: Sequence[Index]) -> Expr:
        r, theta = size.broadcast(at), angle.broadcast(at)
        return _joined(r * apply("cos", theta), r * apply("sin", theta))

    return site.compute(element)
