"""How types, constants, functions, indices and names are written in C++."""

import math
import re
import struct
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from stitch_compiler.ir.expr import Number
from stitch_compiler.ir.index import Atom, Binary, Index, Monomial, Size

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "float8_e4m3fn",
    torch.float8_e5m2: "float8_e5m2",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "bool",
    torch.complex64: "complex64",
    torch.complex128: "complex128",
}

# Precedence: higher binds tighter.
CHOICE, OR, AND, BITS, COMPARE, SUM, PRODUCT, UNARY, ATOM = range(9)


class Code(NamedTuple):
    text: str
    precedence: int = ATOM
    operator: str = ""
    """The outermost, if that is a bitwise one."""

    def at(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


FUNCTIONS: dict[str, tuple[str, int]] = {
    "add": ("{} + {}", SUM),
    "sub": ("{} - {}", SUM),
    "mul": ("{} * {}", PRODUCT),
    "div": ("{} / {}", PRODUCT),
    "neg": ("-{}", UNARY),
    "eq": ("{} == {}", COMPARE),
    "ne": ("{} != {}", COMPARE),
    "lt": ("{} < {}", COMPARE),
    "le": ("{} <= {}", COMPARE),
    "gt": ("{} > {}", COMPARE),
    "ge": ("{} >= {}", COMPARE),
    "logical_and": ("{} && {}", AND),
    "logical_or": ("{} || {}", OR),
    "logical_xor": ("{} != {}", COMPARE),
    "logical_not": ("!{}", UNARY),
    "bitwise_and": ("{} & {}", BITS),
    "bitwise_or": ("{} | {}", BITS),
    "bitwise_xor": ("{} ^ {}", BITS),
    "bitwise_not": ("~{}", UNARY),
    "where": ("{} ? {} : {}", CHOICE),
    "as_float16": ("round_to<float16>({})", ATOM),
    "as_bfloat16": ("round_to<bfloat16>({})", ATOM),
    "as_float8_e4m3fn": ("round_to<float8_e4m3fn>({})", ATOM),
    "as_float8_e5m2": ("round_to<float8_e5m2>({})", ATOM),
}
"""Any other function is called by its own name."""


def function(name: str, args: list[Code]) -> Code:
    if name not in FUNCTIONS:
        return Code(f"{name}({', '.join(arg.text for arg in args)})")
    form, precedence = FUNCTIONS[name]
    if precedence == ATOM:
        return Code(form.format(*(arg.text for arg in args)))
    if precedence == BITS:  # few readers know how these bind, so only a chain goes unbracketed
        first = args[0].text if args[0].operator == name else args[0].at(UNARY)
        return Code(form.format(first, args[1].at(UNARY)), precedence, name)
    # Only sums and products chain from the left without brackets, and no order is changed.
    first = args[0].at(precedence + (precedence not in (SUM, PRODUCT)))
    return Code(form.format(first, *(arg.at(precedence + 1) for arg in args[1:])), precedence)


def _shortest_float32(value: float) -> str:
    packed = struct.pack("f", value)
    texts = (f"{value:.{digits}g}" for digits in range(1, 10))
    return repr(float(next((t for t in texts if struct.pack("f", float(t)) == packed), value)))


def literal(value: Number, dtype: torch.dtype) -> Code:
    if dtype == torch.bool:
        return Code("true" if value else "false")
    if not dtype.is_floating_point:
        if value == -(2**63):
            return Code("INT64_MIN")
        text = str(value) if dtype == torch.int32 else f"{C_TYPES[dtype]}({value})"
        return Code(text, UNARY if text[0] == "-" else ATOM)
    value = torch.tensor(value, dtype=torch.float64).to(dtype).item()
    if not math.isfinite(value):
        text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        text = text if dtype == torch.float32 else f"double({text})"
    elif dtype == torch.float32:
        text = f"{value!r}f" if abs(value) > 1e38 else f"{_shortest_float32(value)}f"
    else:
        text = repr(value)
    return Code(text, UNARY if text[0] == "-" else ATOM)


def signed_sum(terms: Sequence[tuple[Code, int]]) -> Code:
    """Each term is added, or subtracted if the number beside it is negative."""
    if not terms:
        return Code("0")
    (first, sign), *rest = terms
    if sign > 0 and not rest:
        return first
    tail = "".join(f" {'+' if sign > 0 else '-'} {term.at(PRODUCT)}" for term, sign in rest)
    return Code((first.at(SUM) if sign > 0 else f"-{first.at(UNARY)}") + tail, SUM)


@lru_cache(1 << 12)
def fits_int(index: Index) -> bool:
    """Whether every partial sum of `index` is proven to fit 32 bits."""
    bounds = [Index({atoms: abs(factor)}).range for atoms, factor in index.terms.items()]
    ends = [end.constant if pair else None for pair in bounds for end in pair or (index,)]
    return None not in ends and sum(abs(end or 0) for end in ends) < 2**31


class Indices:
    """Writes integer expressions: in `int` where that is proven enough, and else in 64 bits."""

    def __init__(self, names: Mapping[Any, str]) -> None:
        """`names` has each `Var` and `Size` that occurs."""
        self._names = names

    @staticmethod
    def is_wide(atom: Atom) -> bool:
        if isinstance(atom, Binary):
            return not (fits_int(atom.left) and fits_int(atom.right))
        return isinstance(atom, Size) or not fits_int(Index.of(atom))

    def _atom(self, atom: Atom) -> Code:
        if not isinstance(atom, Binary):
            return Code(self._names[atom])
        left, right = self.code(atom.left), self.code(atom.right)
        if atom.op in ("min", "max"):
            return function(f"{atom.op}imum", [left, right])
        if not atom.left.is_nonnegative:
            return function(f"floor_{atom.op}", [left, right])
        sign = "/" if atom.op == "div" else "%"
        return Code(f"{left.at(PRODUCT)} {sign} {right.at(UNARY)}", PRODUCT)

    def _factors(self, atoms: Sequence[Atom], factor: int) -> tuple[list[Code], list[Code]]:
        """What a term multiplies: its variables, and its constants."""
        return [*map(self._atom, atoms)], [Code(str(factor))] * (factor != 1)

    def _term(self, atoms: Monomial, factor: int, *, widen: bool) -> Code:
        ordered = sorted(atoms, key=lambda atom: not self.is_wide(atom))
        parts, factors = self._factors(ordered, factor)
        if widen and not (ordered and self.is_wide(ordered[0])):
            parts[:1] = [Code(f"int64_t({parts[0].text})")] if parts else []
        parts = [*parts, *factors] or [Code("1")]
        text = " * ".join([parts[0].at(PRODUCT), *(part.at(UNARY) for part in parts[1:])])
        return parts[0] if len(parts) == 1 else Code(text, PRODUCT)

    def split(self, index: Index) -> tuple[Index, Index]:
        """The terms that need 64 bits, and the rest, which together do not."""
        narrow = Index({a: f for a, f in index.terms.items() if not any(map(self.is_wide, a))})
        return (index - narrow, narrow) if fits_int(narrow) else (index, Index({}))

    def terms(self, index: Index, *, widen: bool = False) -> list[tuple[Code, int]]:
        """For `signed_sum`, slowest first."""

        def slowness(term: tuple[Monomial, int]) -> tuple[bool, bool, int]:
            atoms, factor = term
            sizes = math.prod(atom.example for atom in atoms if isinstance(atom, Size))
            return bool(atoms), factor > 0, abs(factor) * sizes

        ordered = sorted(index.sorted_terms, key=slowness, reverse=True)
        return [(self._term(atoms, abs(factor), widen=widen), factor) for atoms, factor in ordered]

    def code(self, index: Index) -> Code:
        wide, narrow = self.split(index)
        return signed_sum([*self.terms(wide, widen=True), *self.terms(narrow)])

    def test(self, index: Index) -> str:
        """`index >= 0`, with the constant on the right."""
        constant = index.terms.get((), 0)
        rest = index - constant
        if all(factor < 0 for factor in rest.terms.values()):
            return f"{self.code(-rest).text} < {constant + 1}"
        return f"{self.code(rest).text} >= {-constant}"


_KEYWORDS = """
alignas alignof and and_eq asm assert at auto bitand bitor block_size blocks_for bool break case
catch channels_last char class compl concept const const_cast consteval constexpr constinit continue
decltype default delete do double dynamic_cast else enum errno explicit export extern false float
floor_div floor_mod for friend goto if inline int linux long maximum minimum mutable namespace new
noexcept not not_eq nullptr operator or or_eq p private protected public register requires return
short signed size_t sizeof static static_assert static_cast std stderr stdin stdout stitch struct
switch template this thread_local throw true try typedef typeid typename typeof union unix unsigned
using virtual void volatile while xor xor_eq
"""
_RESERVED = {*_KEYWORDS.split(), *C_TYPES.values()}


class Names:
    """Hands out identifiers, each once, as close to what is asked for as C++ allows."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*_RESERVED, *reserved}

    def inner(self) -> "Names":
        """For a scope of its own, which hides none of these."""
        return Names(self._taken)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The names that are handed out meanwhile are free again afterwards."""
        outside = set(self._taken)
        yield
        self._taken = outside

    def new(self, wanted: str) -> str:
        plain = unicodedata.normalize("NFKD", wanted).encode("ascii", "ignore").decode()
        base = "_".join(re.findall("[a-z0-9]+", plain.lower())) or "t"
        name = base = f"t{base}" if base[0].isdigit() else base
        count = 1
        while name in self._taken:
            count += 1
            name = f"{base}_{count}"
        self._taken.add(name)
        return name


def string(text: str) -> str:
    """A string literal that holds `text` as UTF-8, whatever is in it."""
    data = text.encode(errors="replace")
    safe = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in data)
    return f'"{"".join(safe)}"'


def comment(text: str) -> str:
    """Text that cannot end or extend the one-line comment that it is put in."""
    return "".join(c if c.isprintable() else " " for c in text).rstrip("\\ ").replace("??/", "?? /")


def call(head: str, args: Iterable[str], tail: str, indent: str = "", width: int = 100) -> str:
    """`head(args)tail`, broken between arguments where it is too long."""
    items = list(args)
    opening = f"{indent}{head}("
    hanging = len(opening) > 45 or len(opening) + max(map(len, items), default=0) + 2 > width
    margin = f"{indent}    " if hanging else " " * len(opening)
    lines = [opening]
    for position, item in enumerate(items):
        word = item + ("," if position + 1 < len(items) else f"){tail}")
        space = "" if lines[-1] == opening else " "
        if len(lines[-1]) + len(space) + len(word) <= width:
            lines[-1] += space + word
        else:
            lines.append(margin + word)
    return "\n".join(lines) if items else f"{opening}){tail}"


def wrap(statement: str, indent: str, margin: str = "    ", width: int = 100) -> list[str]:
    """A long statement on several lines, broken where the fewest brackets are open."""
    room = width - len(indent)
    breaks = [
        (sum(map(head.count, "([{")) - sum(map(head.count, ")]}")), found.lastindex, -len(head))
        for found in re.finditer(
            r"( [?:])(?= )|( [&|]{1,2}|,)(?= )|( [-+])(?= )|( [*/=])(?= )", statement
        )
        if room // 4 < len(head := statement[: found.end()]) <= room
    ]
    if len(statement) <= room or not breaks:
        return [indent + statement]
    end, value = -min(breaks)[2], statement.find(" = ") + 2
    if statement.count(" = ") == 1 and value <= room and len(statement[value:] + margin) <= room:
        end = value
    return [indent + statement[:end], *wrap(statement[end + 1 :], indent + margin, "", width)]


def statement(head: str, arguments: Sequence[str]) -> list[str]:
    """A call in a function's body, with its arguments below it if they do not fit beside it."""
    listed = f"{', '.join(arguments)});"
    if len(whole := f"  {head}({listed}") <= 100:
        return [whole]
    return [f"  {head}(", *wrap(listed, " " * 6, "")]
