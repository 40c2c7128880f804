"""A quantised matrix, however the model spelt it. See `quantised/weights.cuh`.

    element[n, k] = (code[n, k] - zero_point[n, g]) * scale[n, g] + offset[n, g],  g = k // group

A matmul's operand stays an ordinary tensor, which a kernel decodes in each call, and has its
`encoding` besides. A kernel that can read the codes does so, and leaves that one without a user.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.index import Index

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
EIGHT_BITS = (torch.int8, torch.uint8, *FLOAT8)
CODE_TYPES = (*EIGHT_BITS, torch.int16, torch.int32)
"""The wider ones hold several codes each."""
CHUNK_BITS = 512


def type_name(dtype: torch.dtype) -> str:
    """As C++ has it."""
    name = str(dtype).removeprefix("torch.")
    wide = {"float32": "float", "float64": "double"}
    return wide.get(name, name) if dtype.is_floating_point else f"{name}_t"


class Strided(NamedTuple):
    """A tensor with an element for each row and group, or with the codes of each row."""

    first: Load
    strides: tuple[Index, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.first.value.dtype


class Codes(NamedTuple):
    layout: str
    """A type from `quantised/codes.cuh`."""
    place: Strided
    bits: int


@dataclass(frozen=True)
class Encoding:
    codes: Codes
    group: int
    terms: tuple[Strided, ...]
    """None, the scales, or those and then the zero points or offsets."""
    has_offsets: bool

    @property
    def parts(self) -> list[Strided]:
        return [self.codes.place, *self.terms]

    @property
    def chunk(self) -> int:
        """The codes of a row that a warp takes at a time."""
        return CHUNK_BITS // self.codes.bits

    def format(self, decoded: torch.dtype) -> str:
        """The C++ type, which is made from a pointer to each of `parts`, and then their strides."""
        kinds = ("Scales", "Offsets" if self.has_offsets else "ZeroPoints")
        terms = [f"{k}<{type_name(t.dtype)}>" for k, t in zip(kinds, self.terms, strict=False)]
        group = [str(self.group)] * bool(terms)
        return f"Quantised<{', '.join([type_name(decoded), self.codes.layout, *group, *terms])}>"


@dataclass(frozen=True, eq=False)
class WithScale(Expr):
    """The root of a kernel whose result is `codes`, and that stores each row's scale as well."""

    codes: Expr
    scale: Expr
    target: Load

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.codes.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.codes, self.scale, self.target)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        codes, scale, target = children
        assert isinstance(target, Load)
        return WithScale(codes, scale, target)
