"""Finds the repeated layers of a forward pass, each run of which becomes one function and a loop.

Nothing here knows a model. Layers are stretches of statements that differ only in the numbers in
their names, and in which tensors they are handed. A loop is made only if it states the very steps
and tensors that it replaces, so stages of different widths get a loop each.

Where fusion has changed the end of the last layer, the function returns early for that one. Where
it has changed the start of the first, the function begins after those steps and ends with the next
layer's. Either way only the steps that differ stay outside the loop.
"""

import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, product, zip_longest

from stitch_compiler.emit.statements import Block, Statement, heading, method_of
from stitch_compiler.ir.graph import Value
from stitch_runtime.source.layers import Layer

MIN_SAVED = 8
"""Statements. Below this, the function and the loop take more lines than they save."""
MAX_CYCLE = 8
"""Layers in one iteration, where kinds alternate. It keeps the search of an unrolled RNN short."""


@dataclass(frozen=True)
class Shared:
    """A tensor from before the loop that every layer uses, such as a mask."""

    value: Value


@dataclass(frozen=True)
class Carried:
    """A tensor that each layer hands to the next."""

    initial: Value
    result: Value
    """As the first layer declares it."""
    final: Value
    """Of the last layer that runs to its end."""


@dataclass(frozen=True)
class Found:
    """A tensor that each layer looks up by name, such as its own KV cache among the inputs."""

    first: Value
    name: str


Operand = Value | Shared | Carried | Found
"""A plain value is one that the layer declares itself."""


@dataclass(frozen=True)
class LayerStatement:
    first: Statement
    name: str
    """As the layer's function writes it."""
    operands: tuple[Operand, ...]
    ids: tuple[str, ...]
    """Its name in each layer."""
    pattern: str
    """For all of those, such as "layers.{i}.mlp"."""


@dataclass(frozen=True)
class Loop:
    blocks: range
    """Those that it replaces."""
    period: int
    """Blocks in each layer. The last may have fewer."""
    path: str | None
    """Of the `nn.ModuleList` or the like that holds the layers, if one does."""
    indices: range
    hoisted: list[Statement]
    """What the first layer declared or prepared for all of them."""
    body: list[LayerStatement]
    outputs: list[Value]
    """Tensors of the last layer that are outputs, where the other layers' are temporaries."""

    @property
    def first_path(self) -> str | None:
        """Of its first layer."""
        return None if self.path is None else Layer().inner(self.path, self.indices[0]).path

    @property
    def saved(self) -> int:
        return sum(len(statement.ids) - 1 for statement in self.body)


def _field(first: int, second: int, index: int) -> str:
    """The expression in `i` that gives `first` at `index`, and `second` at the next."""
    slope = second - first
    offset, term = first - slope * index, "i" if abs(slope) == 1 else f"{abs(slope)}*i"
    return f"{offset}-{term}" if slope < 0 else f"{term}{offset:+}" if offset else term


def _pattern(first: str, second: str, index: int) -> str:
    """The first name, with a field for each number that differs in the second. It is a guess."""

    def word(a: str, b: str) -> str:
        if count := re.fullmatch(rf"{re.escape(a)}_(\d+)", b):  # as "add" is followed by "add_3"
            return f"{a}{{_{_field(1, int(count[1]), index)}}}"
        pairs = zip(re.split(r"(\d+)", a), re.split(r"(\d+)", b), strict=False)
        return "".join(
            f"{{{_field(int(x), int(y), index)}}}" if x != y and (x + y).isdecimal() else x
            for x, y in pairs
        )

    return "".join(map(word, re.split("([.:@])", first), re.split("([.:@])", second)))


def _is_inside(name: str, path: str, index: int) -> bool:
    return f"{name}.".replace(":", ".").startswith(f"{Layer().inner(path, index).path}.")


def _container(first: str, second: str) -> tuple[str, int] | None:
    """("layers", 3) for "layers.3.mlp" and "layers.4.mlp". The root's own path is empty."""
    for found in re.finditer(r"(?:^|\.)([0-9]+)(?=[.:]|$)", first):
        path, index = first[: found.start()], int(found[1])
        if _is_inside(second, path, index + 1):
            return path, index
    return None


def _root(value: Value) -> Value:
    return _root(value.alias.base) if value.alias else value


def _hoisted(layers: Sequence[list[Statement]]) -> list[Statement]:
    if len(layers[0]) == len(layers[-1]):  # a weight that the next layer uses too is then carried
        return []
    written = {
        _root(value)
        for s in layers[0]
        if s.step and s.method != "prepare"
        for value in s.step.node.writes
    }
    used = [{value for s in layer for value in s.operands} for layer in layers[1:]]
    needed = {value for value in set.intersection(*used) if _root(value) not in written}
    hoisted = []
    for s in reversed(layers[0]):
        made = s.step.node.writes[0] if s.step and s.method == "prepare" else s.declares
        if made in needed:
            hoisted.append(s)
            needed.update(s.operands)
    return hoisted[::-1]


class _MismatchError(Exception):
    """The layers cannot be stated by one function."""


class _Run:
    """Some consecutive layers, compared statement by statement."""

    def __init__(self, layers: list[list[Statement]], whole: int) -> None:
        """The first `whole` of them run to their end."""
        self.hoisted, self._whole = _hoisted(layers[:whole]), whole
        moved = {*map(id, self.hoisted)}
        layers = [[s for s in layer if id(s) not in moved] for layer in layers]
        lengths = [len(layer) for layer in layers]
        if set(lengths[:whole]) != {max(lengths)}:
            raise _MismatchError
        self._layers = layers
        self._places = {
            s.declares: (number, position)
            for number, layer in enumerate(layers)
            for position, s in enumerate(layer)
            if s.declares
        }
        found = (_container(a.name, b.name) for a, b in zip(*layers[:2], strict=True))
        commonest = Counter(each for each in found if each).most_common(1)
        self.path = commonest[0][0][0] if commonest else None
        first = commonest[0][0][1] if commonest else 0
        self.indices = range(first, first + len(layers))
        self.outputs: list[Value] = []
        columns = ([*filter(None, column)] for column in zip_longest(*layers))
        self.body = [self._statement(column) for column in columns]

    def _name(self, names: Sequence[str]) -> str:
        pattern = _pattern(names[0], names[1], self.indices[0])
        if self.path is not None:
            inside = f"{Layer().inner(self.path, None).path}."
            pattern = pattern.removeprefix(inside) if pattern.startswith(inside) else f"/{pattern}"
        layers = (Layer().inner(self.path, index) for index in self.indices[: len(names)])
        if "{" in names[0] or [layer.name(pattern) for layer in layers] != list(names):
            raise _MismatchError
        return pattern

    def _operand(self, values: Sequence[Value]) -> Operand:
        first, places = values[0], [self._places.get(value) for value in values]
        if any(value.dtype != first.dtype for value in values):
            raise _MismatchError
        if all(value is first for value in values) and places[0] is None:
            return Shared(first)
        position = places[-1][1] if places[-1] else 0
        own = [(number, position) for number in range(len(values))]
        if places == own:
            return first
        if places == [None, *own[:-1]]:
            result, final = (self._layers[n][position].declares for n in (0, self._whole - 1))
            assert result and final
            return Carried(first, result, final)
        return Found(first, self._name([value.name for value in values]))

    def _statement(self, column: Sequence[Statement]) -> LayerStatement:
        first, last = column[0], column[-1]
        forms = [(method_of(s), s.arguments, s.step and heading(s.step)) for s in column]
        if last.declares and (first.method, last.method) == ("temp", "output"):
            self.outputs.append(last.declares)
            forms[-1] = (forms[-1][0].replace("output", "temp"), *forms[-1][1:])
        if any(form != forms[0] for form in forms):
            raise _MismatchError
        operands = map(self._operand, zip(*(s.operands for s in column), strict=True))
        ids = tuple(s.name for s in column)
        pattern = _pattern(ids[0], ids[1], self.indices[0])
        return LayerStatement(first, self._name(ids), tuple(operands), ids, pattern)


class _Search:
    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._ids = [block[-1].name for block in blocks]
        self._before = [0, *accumulate(map(len, blocks))]
        numbers: dict[object, int] = {}
        self._forms = [numbers.setdefault(self._form(b[-1]), len(numbers)) for b in blocks]

    @staticmethod
    def _form(statement: Statement) -> object:
        """Equal for steps that may be the same step of two layers."""
        written = statement.step.node.writes if statement.step else []
        shapes = tuple(value.shape for value in written)
        return re.sub(r"_?\d+", "", statement.name), statement.arguments, shapes

    def _periodic(self, within: range) -> Iterator[tuple[int, range, int]]:
        """Each longest stretch with a period that it repeats, after what a loop could save."""
        forms = self._forms[within.start : within.stop]
        for period in range(1, len(forms) // 2 + 1):
            start = within.start
            for is_same, group in groupby(map(operator.eq, forms, forms[period:])):
                length = len(list(group))
                if is_same and length >= period:
                    stop = start + period + length
                    yield (
                        self._before[stop] - self._before[start + period],
                        range(start, stop),
                        period,
                    )
                start += length

    def _loop(self, blocks: range, period: int) -> Loop | None:
        spans = (blocks[first : first + period] for first in range(0, len(blocks), period))
        layers = [[s for block in span for s in self._blocks[block]] for span in spans]
        try:
            run = _Run(layers, len(blocks) // period)
        except _MismatchError:
            return None
        return Loop(blocks, period, run.path, run.indices, run.hoisted, run.body, run.outputs)

    def _boundary(self, stretch: range, period: int) -> int:
        """The first step that opens a submodule. Any other cut would split the layers."""
        for step in stretch[:period]:
            layer = _container(self._ids[step], self._ids[step + period])
            before = self._ids[max(step - period, 0) : step]
            if layer and not any(_is_inside(earlier, *layer) for earlier in before):
                return step
        return stretch.start

    def _of_whole_layers(self, stretch: range, period: int) -> Loop | None:
        loops, start = [], self._boundary(stretch, period)
        while (most := (stretch.stop - start) // period) >= 2:
            best, low, high, count = None, 2, most, 2
            while low <= high:  # If two layers fit, all usually do. If not, bisect.
                if loop := self._loop(range(start, start + count * period), period):
                    best, low = loop, count + 1
                else:
                    high = count - 1
                count = high if count == 2 else (low + high) // 2
            loops += [best] if best else []
            # Any two layers' numbers fit a line, so the last of these may begin a longer run.
            start += period * (len(best.indices) - 1 if best else 1)
        return max(loops, key=lambda loop: loop.saved, default=None)

    def _extended(self, loop: Loop, stretch: range) -> Loop:
        """With the layer before it and the layer after it, if half of each or more is the same."""

        def first_fit(starts: Iterable[int], stops: Iterable[int]) -> Loop:
            tried = (self._loop(range(*ends), period) for ends in product(starts, stops))
            return next(filter(None, tried), loop)

        period, half = loop.period, (loop.period + 1) // 2
        start, stop = loop.blocks.start, loop.blocks.stop
        loop = first_fit(range(max(stretch.start, start - period + 1), start - half + 1), [stop])
        least = half if loop.blocks.start == start else 1
        stops = range(min(stretch.stop, stop + period - 1), stop + least - 1, -1)
        return first_fit([loop.blocks.start], stops)

    def loops(self, within: range) -> list[Loop]:
        """The one that saves most, and those that are left on either side of it."""
        best, saved, tried = None, MIN_SAVED - 1, Counter[range]()
        for most, stretch, period in sorted(self._periodic(within), key=lambda found: -found[0]):
            if most <= saved:
                break
            tried[stretch] += 1
            loop = self._of_whole_layers(stretch, period) if tried[stretch] <= MAX_CYCLE else None
            if loop and (loop := self._extended(loop, stretch)).saved > saved:
                best, saved = loop, loop.saved
        if best is None:
            return []
        before, after = range(within.start, best.blocks.start), range(best.blocks.stop, within.stop)
        return [*self.loops(before), best, *self.loops(after)]


def rolled(blocks: Sequence[Block]) -> list[Block | Loop]:
    """With a loop in place of each run of like layers."""
    parts: list[Block | Loop] = list(blocks)
    for loop in reversed(_Search(blocks).loops(range(len(blocks)))):
        parts[loop.blocks.start : loop.blocks.stop] = [loop]
    return parts
