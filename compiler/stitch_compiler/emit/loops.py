"""Writes a kernel's lines, scopes and loops."""

from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from stitch_compiler.emit.cpp import (
    UNARY,
    Indices,
    Names,
    fits_int,
)
from stitch_compiler.ir import expr
from stitch_compiler.ir.graph import Value
from stitch_compiler.ir.index import Index, Size, Var, product
from stitch_compiler.scheduling.nest import Schedule

MAX_HELD = 64
"""Elements of a row that one thread keeps in registers."""


class LoopWriter:
    def __init__(
        self, plan: Schedule, tensors: Mapping[Value, str], sizes: Mapping[Size, str], names: Names
    ) -> None:
        self._plan, self._names, self._parameters = plan, names, tensors
        self._variables: dict[Var | Size, str] = dict(sizes.items())
        self._indices = Indices(self._variables)
        self._known: ChainMap[object, str] = ChainMap()
        self._all_lanes = list(plan.lanes)
        self._lines: list[str] = []
        self._depth = 1

    def _line(self, text: str) -> None:
        self._lines.append(text if text.startswith("#") else "  " * self._depth + text)

    def _name(self, var: Var) -> str:
        if var not in self._variables:
            self._variables[var] = self._names.new(var.name)
        return self._variables[var]

    @contextmanager
    def _block(self, head: str, *, joins: bool = True) -> Iterator[None]:
        """A loop. One with a single short statement goes on one line."""
        start = len(self._lines)
        self._line(head + " {")
        self._depth, self._known = self._depth + 1, self._known.new_child()
        yield
        self._depth, self._known = self._depth - 1, self._known.parents
        joined = f"{self._lines[start][:-1]}{self._lines[-1].strip()}"
        if joins and len(self._lines) == start + 2 and len(joined) <= 100:
            self._lines[start:] = [joined]
        else:
            self._line("}")

    def _for(self, var: Var) -> str:
        name, kind = self._name(var), "int" if fits_int(var.extent) else "int64_t"
        return f"for ({kind} {name} = 0; {name} < {self._indices.code(var.extent).text}; ++{name})"

    @contextmanager
    def _lane_loops(self, lanes: Sequence[Var]) -> Iterator[None]:
        with ExitStack() as stack:
            for lane in lanes:
                self._line("#pragma unroll")
                stack.enter_context(self._block(self._for(lane)))
            yield

    @contextmanager
    def _shared_loop(self, loops: Sequence[Var]) -> Iterator[None]:
        """The loops as one, with their turns dealt out among the team."""
        if not loops:
            yield
            return
        size, count = self._plan.group_size, product(var.extent for var in loops)
        name = self._name(loops[0]) if len(loops) == 1 else self._names.new("turn")
        kind = "int" if fits_int(count + size) else "int64_t"
        start, step = ("threads::rank()", f"{name} += {size}") if size > 1 else ("0", f"++{name}")
        turns = self._held_turns(count)
        self._line("#pragma unroll" if turns else "#pragma unroll 4")
        head = f"for ({kind} {name} = {start}; {name} < {self._indices.code(count).text}; {step})"
        if turns:
            turn = self._names.new("turn")
            head = f"for (int {turn} = 0; {turn} < {turns}; ++{turn})"
        with self._block(head):
            if turns:
                self._line(f"const int {name} = threads::rank() + {turn} * {size};")
            if len(loops) > 1:
                self._unpack(name, loops)
            yield

    def _held_turns(self, count: Index) -> int | None:
        """A short row that is gone through again is unrolled whole, so that nvcc loads it once."""
        plan, size = self._plan, self._plan.group_size
        passes = sum(not r.window for r in expr.reductions(plan.body)) + bool(plan.columns)
        if plan.scan or passes < 2 or size == 1 or not count.constant or count.constant % size:
            return None
        turns = count.constant // size
        width = max((lane.extent.example for lane in plan.lanes), default=1)
        return turns if turns * width <= MAX_HELD else None

    def _unpack(
        self, counter: str, loops: Sequence[Var], used: Container[Var] | None = None
    ) -> None:
        """Declare the loop variables that turn number `counter` stands for, or those `used`."""
        for position, var in enumerate(loops):
            if used is not None and var not in used:
                continue
            turns = product(inner.extent for inner in loops[position:])
            if (
                position
                and position + 1 < len(loops)
                and fits_int(turns)
                and "within" not in counter
            ):
                within = self._names.new("within")  # divides in 32 bits from here on
                self._line(f"const int {within} = {counter} % {self._indices.code(turns).text};")
                return self._unpack(within, loops[position:], used)
            inside = product(inner.extent for inner in loops[position + 1 :])
            text = counter if inside == 1 else f"{counter} / {self._indices.code(inside).at(UNARY)}"
            if position:
                text += f" % {self._indices.code(var.extent).at(UNARY)}"
            kind = "int64_t" if Indices.is_wide(var) else "int"
            self._line(f"const {kind} {self._name(var)} = {text};")
        return None
