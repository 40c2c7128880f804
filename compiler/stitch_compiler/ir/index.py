"""Integer expressions for sizes and positions: polynomials in loop variables and run-time sizes.

They stay in a normal form, so equal expressions compare equal, and they know their own range, which
is what lets a reshape's divisions and remainders cancel.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

_serials = itertools.count()


@dataclass(frozen=True)
class Size:
    """Known at run time, and at least 1. `example` only guides choices that affect speed."""

    name: str
    example: int

    @property
    def is_batch(self) -> bool:
        """Inputs that never meet have one each: `batch`, `batch_2` and so on."""
        return self.name.partition("_")[0] == "batch"


@dataclass(frozen=True, eq=False)
class Var:
    """A loop variable in [0, extent). Two variables are never equal, whatever their names."""

    name: str
    extent: Index
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass(frozen=True)
class Binary:
    """What a polynomial cannot say. Division rounds down, and its divisor is positive."""

    op: Literal["div", "mod", "min", "max"]
    left: Index
    right: Index


Atom = Size | Var | Binary
Monomial = tuple[Atom, ...]


def _order(atom: Atom) -> tuple[object, ...]:
    if isinstance(atom, Var):
        return (0, atom.serial)
    if isinstance(atom, Size):
        return (2, atom.name)
    return (1, atom.op, atom.left.sort_key, atom.right.sort_key)


class Index:
    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {monomial: factor for monomial, factor in terms.items() if factor}
        self.constant = self.terms.get((), 0) if len(self.terms) == (() in self.terms) else None

    @staticmethod
    def of(value: IndexLike | Atom) -> Index:
        if isinstance(value, Index):
            return value
        return _of_number(value) if isinstance(value, int) else Index({(value,): 1})

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.constant == other
        return isinstance(other, Index) and self.terms == other.terms

    def __repr__(self) -> str:
        def show(atom: Atom) -> str:
            return f"{atom.op}{atom.left, atom.right}" if isinstance(atom, Binary) else atom.name

        terms = (
            "*".join([*map(show, atoms), *([str(factor)] * (factor != 1 or not atoms))])
            for atoms, factor in self.sorted_terms
        )
        return " + ".join(terms) or "0"

    @cached_property
    def sorted_terms(self) -> list[tuple[Monomial, int]]:
        return sorted(self.terms.items(), key=lambda term: [*map(_order, term[0]), (3,)])

    @cached_property
    def sort_key(self) -> tuple[object, ...]:
        return tuple((tuple(map(_order, atoms)), factor) for atoms, factor in self.sorted_terms)

    @property
    def atom(self) -> Atom | None:
        """The one atom that this is, if it is nothing more."""
        match list(self.terms.items()):
            case [((atom,), 1)]:
                return atom
        return None

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones too."""
        for monomial, _ in self.sorted_terms:
            for atom in monomial:
                yield atom
                if isinstance(atom, Binary):
                    yield from atom.left.atoms()
                    yield from atom.right.atoms()

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset(atom for atom in self.atoms() if isinstance(atom, Var))

    @cached_property
    def example(self) -> int:
        """The value at the example's sizes, with every loop variable at 0."""
        return sum(n * math.prod(map(_atom_example, atoms)) for atoms, n in self.terms.items())

    def __add__(self, other: IndexLike) -> Index:
        terms = dict(self.terms)
        for monomial, factor in Index.of(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Index(terms)

    def __mul__(self, other: IndexLike) -> Index:
        if (count := other if isinstance(other, int) else other.constant) is not None:
            return Index({monomial: factor * count for monomial, factor in self.terms.items()})
        assert isinstance(other, Index)
        terms: dict[Monomial, int] = {}
        for (a, p), (b, q) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(a + b, key=_order)) if a and b else a + b
            terms[monomial] = terms.get(monomial, 0) + p * q
        return Index(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + -Index.of(other)

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, other: IndexLike) -> Index:
        return _divmod(self, Index.of(other))[0]

    def __mod__(self, other: IndexLike) -> Index:
        return _divmod(self, Index.of(other))[1]

    def replace(self, leaf: Callable[[Var | Size], Index | None]) -> Index:
        """With each variable and size swapped for what `leaf` gives, if anything; simplified."""

        def swap(atom: Atom) -> Index:
            if isinstance(atom, Binary):
                return _OPERATORS[atom.op](atom.left.replace(leaf), atom.right.replace(leaf))
            new = leaf(atom)
            return Index.of(atom) if new is None else new

        terms: dict[Monomial, int] = {}
        for atoms, factor in self.terms.items():
            is_kept = not any(isinstance(a, Binary) or leaf(a) is not None for a in atoms)
            new = {atoms: 1} if is_kept else product(map(swap, atoms)).terms
            for monomial, count in new.items():
                terms[monomial] = terms.get(monomial, 0) + count * factor
        return Index(terms)

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        if self.variables.isdisjoint(values):
            return self
        return self.replace(lambda atom: values.get(atom) if isinstance(atom, Var) else None)

    def step(self, var: Var) -> Index | None:
        """How much this grows when `var` grows by 1, if that is the same everywhere."""
        if var not in self.variables:
            return ZERO
        if var not in self._steps:
            start = self.substitute({var: ZERO})
            rate = self.substitute({var: ONE}) - start
            is_linear = not rate.variables and self == start + rate * Index.of(var)
            self._steps[var] = rate if is_linear else None
        return self._steps[var]

    @cached_property
    def _steps(self) -> dict[Var, Index | None]:
        return {}

    def is_multiple_of(self, count: int) -> bool:
        return all(factor % count == 0 for factor in self.terms.values())

    @cached_property
    def range(self) -> tuple[Index, Index] | None:
        """Bounds, both included, in terms of sizes alone."""
        low = high = ZERO
        for monomial, factor in self.terms.items():
            ranges = [bounds for atom in monomial if (bounds := _atom_range(atom))]
            if len(ranges) < len(monomial):
                return None
            if len(ranges) > 1 and not all(least.is_nonnegative for least, _ in ranges):
                return None
            ends = [product(bounds[end] for bounds in ranges) * factor for end in (0, 1)]
            low, high = low + ends[factor < 0], high + ends[factor > 0]
        return low, high

    @cached_property
    def is_nonnegative(self) -> bool:
        """True only if that is proven."""
        if self.variables:
            return self.range is not None and self.range[0].is_nonnegative
        # Write each size as 1 + something nonnegative. Then no factor may be negative.
        shifted = total(
            product(Index.of(atom) + int(isinstance(atom, Size)) for atom in atoms) * factor
            for atoms, factor in self.terms.items()
        )
        return all(
            factor > 0 and all(_atom_is_nonnegative(atom) for atom in atoms)
            for atoms, factor in shifted.terms.items()
        )

    def is_below(self, limit: IndexLike) -> bool:
        """Whether 0 <= self < limit is proven."""
        return self.is_nonnegative and (Index.of(limit) - 1 - self).is_nonnegative


@lru_cache(1 << 12, typed=True)
def _of_number(value: int) -> Index:
    return Index({(): value})


IndexLike = Index | int
ZERO, ONE = Index.of(0), Index.of(1)


def total(parts: Iterable[IndexLike]) -> Index:
    return sum(map(Index.of, parts), ZERO)


def product(parts: Iterable[IndexLike]) -> Index:
    result = ONE
    for part in parts:
        result = Index.of(part) if result is ONE else result * part
    return result


def smaller(a: IndexLike, b: IndexLike) -> Index:
    a, b = Index.of(a), Index.of(b)
    if (b - a).is_nonnegative:
        return a
    return b if (a - b).is_nonnegative else Index.of(Binary("min", a, b))


def larger(a: IndexLike, b: IndexLike) -> Index:
    a, b = Index.of(a), Index.of(b)
    if (a - b).is_nonnegative:
        return a
    return b if (b - a).is_nonnegative else Index.of(Binary("max", a, b))


_OPERATORS: dict[str, Callable[[Index, Index], Index]] = {
    "div": Index.__floordiv__,
    "mod": Index.__mod__,
    "min": smaller,
    "max": larger,
}


def _atom_example(atom: Atom) -> int:
    if isinstance(atom, Binary):
        sides = Index.of(atom.left.example), Index.of(atom.right.example)
        return _OPERATORS[atom.op](*sides).terms.get((), 0)
    return atom.example if isinstance(atom, Size) else 0


def _atom_is_nonnegative(atom: Atom) -> bool:
    if not isinstance(atom, Binary) or atom.op == "mod":
        return True
    signs = (atom.left.is_nonnegative, atom.right.is_nonnegative)
    return signs[0] if atom.op == "div" else all(signs) if atom.op == "min" else any(signs)


def _atom_range(atom: Atom) -> tuple[Index, Index] | None:
    if isinstance(atom, Var):
        return ZERO, atom.extent - 1
    if isinstance(atom, Size) or not (atom.left.variables or atom.right.variables):
        return Index.of(atom), Index.of(atom)
    if atom.right.variables and atom.op in ("div", "mod"):
        return None
    if atom.op == "mod":
        return ZERO, atom.right - 1
    left, right, combine = atom.left.range, atom.right.range, _OPERATORS[atom.op]
    return left and right and (combine(left[0], right[0]), combine(left[1], right[1]))


def _split_multiples(value: Index, divisor: Index) -> tuple[Index, Index]:
    """`value` as quotient * divisor + rest, taking only the terms that divide exactly."""
    if len(divisor.terms) != 1:
        return (ONE, ZERO) if value == divisor else (ZERO, value)
    ((atoms, unit),) = divisor.terms.items()
    quotient: dict[Monomial, int] = {}
    for monomial, factor in value.terms.items():
        if Counter(atoms) <= Counter(monomial) and (factor % unit == 0 or not monomial):
            quotient[tuple((Counter(monomial) - Counter(atoms)).elements())] = factor // unit
    return Index(quotient), value - Index(quotient) * divisor


@lru_cache(1 << 14)
def _divmod(value: Index, divisor: Index) -> tuple[Index, Index]:
    if divisor == 1:
        return value, ZERO
    if divisor == 0:  # only empty tensors ask, and no element of theirs is ever read
        return ZERO, ZERO
    quotient, rest = _split_multiples(value, divisor)
    if rest == 0 or rest.is_below(divisor):
        return quotient, rest
    if len(divisor.terms) == 1:
        # (4a + b) // 8 is a // 2, if b < 4. So is (4an + b) // 8n, if b < 4n.
        ((sizes, count),) = divisor.terms.items()
        for common in sorted({math.gcd(f, count) for f in rest.terms.values()}, reverse=True):
            unit = Index({sizes: common})
            coarse, fine = _split_multiples(rest, unit)
            if common < count and unit != 1 and fine.is_below(unit):
                whole, part = _divmod(coarse, Index.of(count // common))
                return quotient + whole, part * unit + fine
    whole, part = Index.of(Binary("div", rest, divisor)), Index.of(Binary("mod", rest, divisor))
    match rest.atom:
        case Binary("div", inner, first):
            whole = inner // (first * divisor)
        case Binary("mod", inner, first) if _split_multiples(first, divisor)[1] == 0:
            whole, part = inner // divisor % (first // divisor), inner % divisor
    return quotient + whole, part


def flatten(at: Sequence[Index], sizes: Sequence[Index]) -> Index:
    """The number of the element at this position, with the last axis fastest."""
    flat = ZERO
    for index, size in zip(at, sizes, strict=True):
        flat = flat * size + index
    return flat


def unflatten(flat: Index, sizes: Sequence[Index]) -> list[Index]:
    """The position of element number `flat`."""
    outer = [flat // product(sizes[d + 1 :]) for d in range(len(sizes))]
    return [i % size if d else i for d, (i, size) in enumerate(zip(outer, sizes, strict=True))]


def digits(index: Index, count: Index) -> list[Var] | None:
    """Loops, slowest first, that take `index` from 0 to `count - 1` in order, if any do."""
    found: list[Var] = []
    left, stride = set(index.variables), ONE
    while var := next((var for var in left if index.step(var) == stride), None):
        found.insert(0, var)
        left.remove(var)
        stride *= var.extent
    whole = flatten([*map(Index.of, found)], [var.extent for var in found])
    return found if whole == index and stride == count else None


def recombine(index: Index) -> Index:
    """Cancel what a reshape split and strides put together again: x // n * n + x % n is x."""

    def cost(candidate: Index) -> int:
        return sum(isinstance(atom, Binary) for atom in candidate.atoms())

    for monomial, factor in index.sorted_terms:
        for position, atom in enumerate(monomial):
            if isinstance(atom, Binary) and atom.op == "mod":
                others = Index({monomial[:position] + monomial[position + 1 :]: factor})
                expanded = atom.left - atom.left // atom.right * atom.right
                candidate = index + others * (expanded - Index.of(atom))
                if cost(candidate) < cost(index):
                    return recombine(candidate)
    return index
