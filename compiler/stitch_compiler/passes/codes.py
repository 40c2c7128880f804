"""Finds out which bits of a tensor an expression takes for each element of a quantised matrix.

It goes by the arithmetic, so shifts, masks, remainders and the ways to extend a sign are one case.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, IndexValue, Load, Op
from stitch_compiler.ir.graph import loop, variables
from stitch_compiler.ir.index import ZERO, Index
from stitch_compiler.ir.quantised import CHUNK_BITS, CODE_TYPES, FLOAT8, Codes, Strided, type_name

ROUNDINGS = {expr.rounding(dtype): dtype for dtype in (torch.float16, torch.bfloat16)}


@dataclass(frozen=True)
class _Field:
    """`bias` plus the integer in the bits from `start` to before `end` of an element."""

    load: Load
    start: Index
    end: Index
    is_signed: bool
    bias: int = 0

    @property
    def width(self) -> int | None:
        return (self.end - self.start).constant

    @property
    def address(self) -> Index:
        """In bits."""
        value = self.load.value
        return value.offset(self.load.at) * (8 * value.dtype.itemsize) + self.start

    @property
    def sign(self) -> str | None:
        """As `Sign` has it."""
        half = 1 << (self.width or 1) - 1
        kinds = {(False, 0): "none", (True, 0): "twos", (False, -half): "excess"}
        return kinds.get((self.is_signed, self.bias))

    def fits(self, dtype: torch.dtype) -> bool:
        """Whether the type holds each of its values."""
        span = 1 << (self.width or 8 * self.load.value.dtype.itemsize)
        low = self.bias - span // 2 * self.is_signed
        if dtype.is_floating_point or dtype == torch.bool:
            return dtype != torch.bool and span <= 256
        return torch.iinfo(dtype).min <= low and low + span - 1 <= torch.iinfo(dtype).max


def _amount(node: Expr) -> Index | None:
    """A small whole number that depends on the position alone, as a shift does."""
    match node:
        case Const(value) if float(value).is_integer():
            return Index.of(int(value))
        case IndexValue(index):
            return index
        case Op("cast", (inner,), dtype) if dtype != torch.bool:
            found = _amount(inner)
            return found if found is not None and found.is_below(128) else None
        case Op("add" | "sub" | "mul" as name, (first, second)):
            a, b = _amount(first), _amount(second)
            if a is not None and b is not None:
                return a * b if name == "mul" else a + b if name == "add" else a - b
    return None


def _combined(name: str, field: _Field, amount: Index) -> _Field | None:
    number, width = amount.constant, field.width
    if name in ("add", "sub") and number is not None:
        return replace(field, bias=field.bias + (number if name == "add" else -number))
    if field.bias:
        return None
    if name == "bitwise_right_shift" or (name, number) == ("floored_quotient", 16):
        start = field.start + (amount if name == "bitwise_right_shift" else 4)
        is_inside = amount.is_nonnegative and start.is_below(field.end)
        return replace(field, start=start) if is_inside else None
    kept = {("bitwise_and", 15): 4, ("floored_remainder", 16): 4, ("bitwise_and", 255): 8}
    if (bits := kept.get((name, number or 0))) and (field.end - field.start - bits).is_nonnegative:
        return replace(field, end=field.start + bits, is_signed=False)
    if (name, number, width, field.is_signed) == ("bitwise_xor", 8, 4, False):
        return replace(field, is_signed=True, bias=8)
    return None


def _field(node: Expr, kept_as: torch.dtype | None = None) -> _Field | None:
    """`kept_as` is a type of the same size that the result is cast to, which undoes a wrap."""
    found = None
    match node:
        case Load(value, picks=()) if value.dtype in CODE_TYPES and value.dtype not in FLOAT8:
            signed = (kept_as or value.dtype).is_signed
            return _Field(node, ZERO, Index.of(8 * value.dtype.itemsize), signed)
        case Op("cast", (inner,), dtype):
            is_alike = {dtype, inner.dtype} == {torch.int8, torch.uint8}
            is_modular = isinstance(inner, Load) or getattr(inner, "name", "") in ("add", "sub")
            found = _field(inner, dtype if is_alike and is_modular else None)
        case Op(name, (inner,)) if name in ROUNDINGS:
            found = _field(inner)
        case Op("bitwise_right_shift", (Op("bitwise_left_shift", (x, Const(4))), Const(4))):
            whole = _field(x)
            if whole and (whole.width, whole.bias, node.dtype.itemsize) == (8, 0, 1):
                found = replace(whole, end=whole.start + 4, is_signed=node.dtype.is_signed)
        case Op("where", (Op(test, (x, Const(limit))), Op("sub", (y, Const(16))), z)) if (
            x is y is z and (test, limit) in (("gt", 7), ("ge", 8))
        ):
            if (nibble := _field(x)) and (nibble.width, nibble.sign) == (4, "none"):
                found = replace(nibble, is_signed=True)
        case Op(name, (first, second)):
            if (amount := _amount(second)) is not None and (inner_field := _field(first)):
                found = _combined(name, inner_field, amount)
    return found if found and found.fits(kept_as or node.dtype) else None


def _place(load: Load, address: Index, row: Index) -> Strided | None:
    """`address` is that of a row's first code, in bits. It must be a multiple of 16 bytes."""
    steps = [address.step(var) for var in variables([row])] or [ZERO]
    start = address.substitute(dict.fromkeys(row.variables, ZERO))
    if steps[0] is None or start.constant is None or steps[0].constant is None:
        return None
    if not (start.is_multiple_of(128) and steps[0].is_multiple_of(128) and steps[0].is_nonnegative):
        return None
    first = expr.substitute(load, dict.fromkeys(load.variables, ZERO))
    assert isinstance(first, Load)
    bits = 8 * load.value.dtype.itemsize
    is_first = first.value.offset(first.at) * bits == start
    return Strided(first, (steps[0] // bits,)) if is_first else None


def _bytes(code: Expr, n: Index, k: Index) -> Codes | None:
    while isinstance(code, Op) and code.name in ROUNDINGS:
        code = code.args[0]
    if isinstance(code, Load) and code.value.dtype in FLOAT8 and not code.picks:
        load, address = code, code.value.offset(code.at) * 8
        layout = f"Float8Codes<{type_name(code.value.dtype)}>"
    elif (field := _field(code)) and field.width == 8 and field.sign:
        load, address = field.load, field.address
        layout = f"Int8Codes<{type_name(load.value.dtype)}, Sign::{field.sign}>"
    else:
        return None
    place = _place(load, address - 8 * k, n)
    return place and Codes(layout, place, 8)


def _nibbles(code: Callable[[Index, Index], Expr], rows: Index, length: Index) -> Codes | None:
    """Each of eight neighbours is looked at on its own, since a stack has a branch for each."""
    tile, j, i = loop("tile", length // 128), loop("j", 4), loop("i", 4)
    eight, n = 128 * tile + 32 * j + 8 * i, loop("n", rows)
    first = _field(code(n, eight))
    is_tiled = first and first.load.value.rank == 4 and rows.is_multiple_of(8)
    m, row = (loop("m", 8), loop("n", rows // 8)) if is_tiled else (ZERO, n)
    found = [_field(code(8 * row + m if is_tiled else n, eight + r)) for r in range(8)]
    fields = [field for field in found if field and field.width == 4 and field.sign]
    if len(fields) < 8 or len({(field.load.value, field.sign) for field in fields}) > 1:
        return None
    load, sign = fields[0].load, fields[0].sign
    kind = f"{type_name(load.value.dtype)}, Sign::{sign}"
    layouts: dict[str, Callable[[int], Index]] = {
        f"Int4Codes<{kind}, First::low>": lambda r: 4 * (eight + r),
        f"Int4Codes<{kind}, First::high>": lambda r: 4 * (eight + (r ^ 1)),
    }
    if is_tiled:
        word = 128 * tile + 16 * m + j
        layouts = {"TiledInt4Codes": lambda r: 32 * (word + r // 2 * 4) + 4 * i + r % 2 * 16}
        if (load.value.dtype, sign) != (torch.int32, "excess"):
            return None
    for layout, within_row in layouts.items():
        start, *others = {field.address - within_row(r) for r, field in enumerate(fields)}
        if not others and (place := _place(load, start, row)):
            return Codes(layout, place, 4)
    return None


def find_codes(code: Expr, n: Index, k: Index, rows: Index, length: Index) -> Codes | None:
    """`code` is that of the element at the loops `n` and `k`. None if no kernel can decode it."""

    def at(row: Index, column: Index) -> Expr:
        pairs = ((n, row), (k, column))
        return expr.substitute(code, {var: new for old, new in pairs for var in old.variables})

    is_packed = length.is_multiple_of(CHUNK_BITS // 4)
    return _bytes(code, n, k) or (_nibbles(at, rows, length) if is_packed else None)
