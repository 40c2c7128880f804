"""Writes a scheduled kernel's offsets and bounds in terms of its named sizes."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction

from stitch_compiler.emit.axes import Amount, Axes
from stitch_compiler.emit.cpp import PRODUCT, UNARY, Code, Indices, fits_int, signed_sum
from stitch_compiler.ir.graph import Value
from stitch_compiler.ir.index import Atom, Binary, Index, Size, Var
from stitch_compiler.scheduling.nest import BLOCK, Schedule


def _scaled(terms: list[tuple[Code, int]], by: Amount) -> list[tuple[Code, int]]:
    if not terms or by.value == 1:
        return terms
    term, sign = terms[0] if len(terms) == 1 else (signed_sum(terms), 1)
    text = by.code.text if term.text == "1" else f"{term.at(PRODUCT)} * {by.code.text}"
    return [(Code(text, PRODUCT), sign)]


def _unfolded(index: Index) -> Index:
    """With `x * 9 - x // 16 * 143` as what it means: `x % 16 * 9 + x // 16`."""
    for atoms, _ in index.sorted_terms:
        match atoms:
            case [Binary("div", x, size)] if x.variables and size.constant:
                monomial, factor = x.sorted_terms[0]
                times = index.terms.get(monomial, 0) // factor
                if times and all(index.terms.get(m) == f * times for m, f in x.terms.items() if m):
                    index += (x // size * size + x % size - x) * times
    return index


class Addresses(Indices):
    """Knows each loop that scheduling made by the kernel's own loops that it came from."""

    def __init__(self, plan: Schedule, axes: Axes) -> None:
        self.variables: ChainMap[Var | Size, str] = ChainMap(dict(axes.sizes.items()))
        super().__init__(self.variables)
        self._plan, self._axes = plan, axes
        self.widths: dict[Var, Amount] = {}
        """Of the lanes that have a named one."""
        self.units: dict[Var, Amount] = {}
        """What one iteration stands for, where the schedule does not say."""
        self.in_elements = False
        """Whether a loop over vectors holds its first element's index, and not the vector's."""

    def name(self, loop: Var) -> str:
        if loop in self._plan.merges:
            names = [*map(self.name, self._plan.merges[loop])]
            axes = list(dict.fromkeys(name.partition("_")[0] for name in names))
            return "".join(axes) if len("".join(axes)) <= 4 else "_".join(axes)
        if loop not in self._plan.splits:
            return self._axes.loops.get(loop, loop.name)
        whole, inner = self._plan.splits[loop]
        if inner in self._plan.lanes:
            return self.name(whole)
        return f"{self.name(whole)}_{'inner' if loop is inner else 'outer'}"

    def length(self, loop: Var) -> Amount:
        if loop in self.widths:
            return self.widths[loop]
        if loop in self._plan.merges:
            return self.count(self._plan.merges[loop])
        whole, inner = self._plan.splits.get(loop, (None, loop))
        if whole and loop is not inner:
            return self.length(whole) / self.length(inner)
        return self._axes.length(loop)

    def count(self, loops: Sequence[Var]) -> Amount:
        return Amount.product(map(self.length, loops))

    def _unit(self, loop: Atom) -> Amount:
        """How many iterations of the kernel's own loop one of these is."""
        if not isinstance(loop, Var):
            return Amount()
        if loop in self._plan.merges:
            return self._unit(self._plan.merges[loop][1])
        if loop not in self._plan.splits:
            return self.units.get(loop, Amount())
        whole, inner = self._plan.splits[loop]
        return self._unit(whole) if loop is inner else self.length(inner) * self._unit(whole)

    def scale(self, loop: Atom) -> Amount:
        """The variable in the code is this many times the loop's."""
        if not (self.in_elements and isinstance(loop, Var) and loop in self._plan.splits):
            return Amount()
        inner = self._plan.splits[loop][1]
        fits = self.is_wide(loop) or fits_int((loop.extent + BLOCK) * inner.extent)
        is_scaled = loop is not inner and inner in self._plan.lanes and fits
        return self.length(inner) if is_scaled else Amount()

    def _factors(self, atoms: Sequence[Atom], factor: int) -> tuple[list[Code], list[Code]]:
        parts, units = [], Amount()
        for atom in atoms:
            part, scale, unit = self._atom(atom), self.scale(atom), self._unit(atom)
            if factor % unit.value.example == 0:
                factor, units = factor // unit.value.example, units * unit / scale
            elif scale.times:
                part = Code(f"{part.text} / {scale.code.at(UNARY)}", PRODUCT)
            parts.append(part)
        return parts, [Code(str(factor))] * (factor != 1) + [Code(text) for text, _ in units.times]

    def offset(self, value: Value, index: Index) -> Code:
        """As a sum over the tensor's axes: `(b * T + t) * C + c`."""
        wide, narrow = self.split(_unfolded(index))
        if not fits_int(narrow * 4) or () in wide.terms:  # which leaves room to regroup the terms
            return self.code(index)
        strides = self._axes.strides(value)
        terms: list[tuple[Code, int]] = []
        outer = Amount()
        for stride, along in sorted(self._by_stride(wide, strides).items(), reverse=True):
            terms = _scaled(terms, outer / strides[stride]) + self.terms(along, widen=True)
            outer = strides[stride]
        terms = _scaled(terms, outer)
        # Each 32-bit axis is a term of its own, and so is a lane: nvcc folds `dw * C` into an
        # instruction's offset, but spends registers on `(w + dw) * C`.
        lanes = {(lane,) for lane in self._plan.lanes}
        for stride, along in sorted(self._by_stride(narrow, strides).items(), reverse=True):
            unrolled = Index({atoms: n for atoms, n in along.terms.items() if atoms in lanes})
            for part in (along - unrolled, unrolled):
                terms += _scaled(self.terms(part), strides[stride])
        return signed_sum(terms)

    def _by_stride(self, index: Index, strides: dict[int, Amount]) -> dict[int, Index]:
        """`index` as a position along each stride."""
        along: dict[int, Index] = defaultdict(lambda: Index({}))
        rest = index.terms.get((), 0)
        for atoms, factor in (index - rest).terms.items():
            unit = Amount.product(map(self._unit, atoms)).value.example
            stride = max((n for n in strides if factor % (n * unit) == 0), default=1)
            along[stride] += Index({atoms: factor // stride})
        for stride in sorted(strides, reverse=True):
            count = rest // stride if rest > 0 else round(Fraction(rest, stride))
            if count and (stride in along or stride == 1):
                along[stride] += count
                rest -= count * stride
        return along

    def _sources(self, loop: Var) -> list[Var]:
        parents = self._plan.merges.get(loop) or self._plan.splits.get(loop, ())[:1]
        return [source for parent in parents for source in self._sources(parent)] or [loop]

    def span(self, loops: Iterable[Var], length: int) -> str:
        """As the size of an axis that one of the loops runs along, or half, if it is either."""
        for loop in (source for var in loops for source in self._sources(var)):
            for parts, suffix in ((1, ""), (2, " / 2")):
                sizes = self._axes.indexed_by(loop)
                names = {size.code.text for size in sizes if size.value == length * parts}
                if len(names) == 1 and length > 1:
                    return names.pop() + suffix
        return str(length)

    def _limit(self, position: Index, limit: int) -> str:
        loops = sorted(position.variables, key=lambda var: (var in self._plan.splits, var.serial))
        return self.span(loops, limit)

    def tests(self, tests: Sequence[Index]) -> list[str]:
        """That each is not negative, less those that another implies."""
        lows, highs = dict[Index, int](), dict[Index, int]()
        texts = []
        for test in tests:
            limit = Index({a: n for a, n in test.terms.items() if not Index({a: n}).variables})
            if limit.constant is None and all(n < 0 for n in (test - limit).terms.values()):
                texts.append(f"{self.code(limit - test).text} < {self.code(limit + 1).text}")
                continue
            # Scheduling has made a test of elements one of whole vectors, if it could.
            constant = test.terms.get((), 0)
            loop = (test - constant).atom or (constant - test).atom
            scale = self._unit(loop).value.example if loop else 1
            scale = scale if fits_int(test * scale * 2) else 1
            position, constant = (test - constant) * scale, constant * scale
            if all(factor < 0 for factor in position.terms.values()):
                highs[-position] = min(constant + scale, highs.get(-position, constant + scale))
            else:
                lows[position] = max(-constant, lows.get(position, -constant))
        for position, low in lows.items():
            if (
                position in highs
                and fits_int(position * 2)
                and fits_int(Index.of(highs[position] * 2))
            ):
                size = self._limit(position, highs.pop(position) - low)
                texts.append(f"in_range({self.code(position - low).text}, {size})")
            else:
                texts.append(f"{self.code(position).text} >= {self._limit(position, low)}")
        return texts + [f"{self.code(p).text} < {self._limit(p, n)}" for p, n in highs.items()]
