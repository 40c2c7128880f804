"""Writes a kernel's lines, scopes and loops."""

from collections import ChainMap
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from stitch_compiler.emit.addresses import Addresses
from stitch_compiler.emit.axes import Amount, Axes
from stitch_compiler.emit.cpp import UNARY, Indices, Names, fits_int, wrap
from stitch_compiler.ir import expr
from stitch_compiler.ir.index import Atom, Index, Var, product
from stitch_compiler.scheduling.nest import LONG_LOOP, Schedule

MAX_HELD = 64
"""Elements of a row that one thread keeps in registers."""


class LoopWriter:
    def __init__(self, plan: Schedule, axes: Axes, names: Names) -> None:
        self._plan, self._axes, self._names, self._parameters = plan, axes, names, axes.tensors
        self._indices = Addresses(plan, axes)
        self._variables = self._indices.variables
        self._known: ChainMap[object, str] = ChainMap()
        self._all_lanes = list(plan.lanes)
        self._int64: set[Atom] = {*axes.sizes}
        """What the code declares with 64 bits."""
        self._lines: list[str] = []
        self._depth = 1

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def _wrapped(self) -> list[str]:
        indented = (line.partition(line.lstrip())[:2] for line in self._lines)
        return [part for indent, text in indented for part in wrap(text, indent)]

    def _name(self, var: Var, wanted: str = "") -> str:
        if var not in self._variables:
            self._variables[var] = self._names.new(wanted or self._indices.name(var))
        return self._variables[var]

    def _name_lanes(self, *, as_constants: bool) -> None:
        """Lanes whose loops never nest are all `i`, and `VEC` wide. Others are a register tile."""
        plan = self._plan
        nests = [plan.target.variables, *(part.variables for part in expr.nodes(plan.body))]
        nests += (part.variables | {*part.over} for part in expr.reductions(plan.body))
        is_flat = all(len(nest.intersection(plan.lanes)) < 2 for nest in nests)
        shared = self._names.new("i") if is_flat and plan.lanes else ""
        for lane in plan.lanes:
            axis = self._indices.name(lane)
            self._variables[lane] = shared or self._names.new(f"d{axis}")
            if as_constants and lane in plan.splits:
                wanted = ["vec"] * is_flat + [f"tile_{axis}"]
                self._indices.widths[lane] = self._axes.constant(lane.extent, *wanted)

    def _length(self, loop: Var) -> str:
        return self._indices.length(loop).code.text

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """What is named meanwhile is forgotten afterwards."""
        for known in (self._known, self._variables):
            known.maps.insert(0, {})
        with self._names.scope():
            yield
        for known in (self._known, self._variables):
            del known.maps[0]

    @contextmanager
    def _block(self, head: str, *, joins: bool = True) -> Iterator[None]:
        """Inside a `_scope`. A loop with a single short statement goes on one line."""
        self._line(head + " {")
        start = len(self._lines) - 1
        self._depth += 1
        yield
        self._depth -= 1
        joined = f"{self._lines[start][:-1]}{self._lines[-1].strip()}"
        if joins and len(self._lines) == start + 2 and len(joined) <= 100:
            self._lines[start:] = [joined]
        else:
            self._line("}")

    @contextmanager
    def _loop(self, var: Var, pragma: str = "unroll") -> Iterator[None]:
        with self._scope():
            name, kind = self._name(var), "int" if fits_int(var.extent) else "int64_t"
            scale = self._indices.scale(var)
            end = (self._indices.length(var) * scale).code.text
            step = f"{name} += {scale.code.text}" if scale.times else f"++{name}"
            self._line(f"#pragma {pragma}")
            with self._block(f"for ({kind} {name} = 0; {name} < {end}; {step})"):
                yield

    @contextmanager
    def _lane_loops(self, lanes: Sequence[Var]) -> Iterator[None]:
        with ExitStack() as stack:
            for lane in lanes:
                stack.enter_context(self._loop(lane))
            yield

    @contextmanager
    def _shared_loop(self, loops: Sequence[Var]) -> Iterator[None]:
        """The loops as one, with their iterations dealt out among the thread group.

        Without vectors, it takes more iterations at a time to keep as many bytes in flight.
        """
        if not loops:
            yield
            return
        size, count = self._plan.group_size, product(var.extent for var in loops)
        has_groups = self._plan.has_groups
        scale = self._indices.scale(loops[0]) if len(loops) == 1 else Amount()
        end, held = self._indices.count(loops), self._is_held(count)
        with self._scope():
            name = self._name(loops[0]) if len(loops) == 1 else self._names.new("item")
            if held:
                step = self._names.new("step")
                head = f"int {step} = 0; {step} < {end.code.text} / threads::size; ++{step}"
            else:
                kind = "int" if fits_int(count + size) else "int64_t"
                start = times("threads::rank()", scale) if has_groups else "0"
                stride = times("threads::size", scale) if has_groups else scale.code.text
                advance = f"++{name}" if stride == "1" else f"{name} += {stride}"
                head = f"{kind} {name} = {start}; {name} < {(end * scale).code.text}; {advance}"
            is_long = not self._plan.lanes and count.example >= LONG_LOOP * size
            self._line("#pragma unroll" if held else f"#pragma unroll {16 if is_long else 4}")
            with self._block(f"for ({head})"):
                if held:
                    place = f"{step} * threads::size + threads::rank()"
                    place = times(f"({place})", scale) if scale.times else place
                    self._line(f"const int {name} = {place};")
                if len(loops) > 1:
                    self._unpack(name, loops)
                yield

    def _is_held(self, count: Index, most: int = MAX_HELD) -> bool:
        """A short row that is gone through again is unrolled whole, so that nvcc loads it once."""
        plan, size = self._plan, self._plan.group_size
        passes = sum(not r.window for r in expr.reductions(plan.body)) + bool(plan.columns)
        if plan.scan or passes < 2 or size == 1 or not count.constant or count.constant % size:
            return False
        width = max((lane.extent.example for lane in plan.lanes), default=1)
        return count.constant // size * width <= most

    def _unpack(
        self, counter: str, loops: Sequence[Var], used: Container[Var] | None = None
    ) -> None:
        """Declare the loop variables that iteration `counter` stands for, or those `used`."""
        is_narrowed = False
        for position, var in enumerate(loops):
            if used is not None and var not in used:
                continue
            count = self._indices.count(loops[position:])
            is_outermost = position == 0
            if 0 < position < len(loops) - 1 and fits_int(count.value) and not is_narrowed:
                rest = self._names.new("rest")  # divides in 32 bits from here on
                self._line(f"const int {rest} = {counter} % {count.code.at(UNARY)};")
                counter, is_narrowed, is_outermost = rest, True, True
            inside = self._indices.count(loops[position + 1 :])
            text = counter if inside.value == 1 else f"{counter} / {inside.code.at(UNARY)}"
            if not is_outermost:
                text += f" % {self._indices.length(var).code.at(UNARY)}"
            self._declare(var, text)

    def _declare(self, var: Var, iteration: str, wanted: str = "") -> None:
        kind = "int64_t" if Indices.is_wide(var) else "int"
        self._int64.update([var] * Indices.is_wide(var))
        value = times(iteration, self._indices.scale(var))
        self._line(f"const {kind} {self._name(var, wanted)} = {value};")


def times(text: str, scale: Amount) -> str:
    return f"{text} * {scale.code.text}" if scale.times else text
