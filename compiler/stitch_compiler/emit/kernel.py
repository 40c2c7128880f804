"""Writes the body of a scheduled kernel."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from stitch_compiler.emit.arithmetic import bare
from stitch_compiler.emit.axes import Amount
from stitch_compiler.emit.batches import BatchWriter
from stitch_compiler.emit.cpp import C_TYPES, PRODUCT, Code, Indices, fits_int, literal
from stitch_compiler.emit.idioms import local_name, shift_of
from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import neutral
from stitch_compiler.ir.expr import Expr, Guard, Load, Reduce, Reducer, Store
from stitch_compiler.ir.graph import Value
from stitch_compiler.ir.index import ZERO, Index, Var, product
from stitch_compiler.ir.quantised import WithScale
from stitch_compiler.scheduling.accesses import slowest_first
from stitch_compiler.scheduling.nest import BLOCK

MAX_UNROLLED = 600
"""Elements of a window, over all lanes, that are written out in full."""
_COMBINE = {"sum": "{0} += {1};", "prod": "{0} *= {1};"}
_COMBINE |= {"max": "{0} = maximum({0}, {1});", "min": "{0} = minimum({0}, {1});"}
COMBINERS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "logsumexp": "LogSumExp"}


class KernelWriter(BatchWriter):
    def write(self, *, launches_next: bool = False) -> list[str]:
        plan = self._plan
        self._indices.in_elements = True
        self._name_lanes(as_constants=True)
        self._line("wait_for_inputs();")
        if launches_next:
            self._line("launch_dependents();")
        if plan.has_groups:
            self._find_row()
        else:
            self._find_thread()
        self._work()
        return self._wrapped()

    def blocks(self) -> str:
        """The launcher's expression for the size of the grid."""
        plan, count = self._plan, self._indices.count(self._plan.rows).code.text
        if plan.group_size > 1:
            return f"blocks_for({count}, block_size / {self._row_threads})"
        each = self._indices.count(self._lanes(plan.offset.variables))
        if plan.row_count * each.value == plan.out.numel:
            numel = Amount.of(f"{self._parameters[plan.out]}.numel()", plan.out.numel)
            count = (numel / each).code.text
        return f"blocks_for({count})"

    @property
    def _row_threads(self) -> str:
        return self._axes.constant(Index.of(self._plan.group_size), "threads_per_row").code.text

    def _find_thread(self) -> None:
        rows, count = self._plan.rows, self._indices.count(self._plan.rows)
        if len(rows) == 1 and (Indices.is_wide(rows[0]) or fits_int(rows[0].extent + BLOCK)):
            is_flat = rows[0].extent * self._indices.scale(rows[0]).value == self._plan.out.numel
            self._declare(rows[0], "thread_index()", "idx" if is_flat else "")
            end = (count * self._indices.scale(rows[0])).code.text
            self._line(f"if ({self._name(rows[0])} >= {end}) return;")
        else:
            self._line("const int64_t thread = thread_index();")
            self._line(f"if (thread >= {count.code.text}) return;")
            self._unpack("thread", rows)

    def _find_row(self) -> None:
        plan = self._plan
        stride = f", block_size / {self._row_threads}" if plan.group_stride > 1 else ""
        self._line(f"using threads = ThreadGroup<{self._row_threads}{stride}>;")
        self._line(f"const int64_t rows = {self._indices.count(plan.rows).code.text};")
        if len(plan.rows) == 1 and not self._indices.scale(plan.rows[0]).times:
            self._variables[plan.rows[0]] = "row"
            self._declare(plan.rows[0], "threads::row(rows)")
        elif plan.rows:
            self._line("const int64_t row = threads::row(rows);")
            self._unpack("row", plan.rows)

    def _work(self) -> None:
        """What a thread does, once it knows its row."""
        self._hold_invariants()
        self._hold_row_values(self._plan.body)
        self._store_row()

    def _store_row(self) -> None:
        plan = self._plan
        if plan.has_groups:
            idle = "" if plan.columns else " || threads::rank() != 0"
            self._line(f"if (threads::index() >= rows{idle}) return;")
        if isinstance(plan.body, WithScale):
            self._store_scale(plan.body.scale, plan.body.target)
            plan.body = plan.body.codes
        with self._row_loop(plan.columns, plan.body):
            self._store()

    def _store_scale(self, scale: Expr, target: Load) -> None:
        test = "if (threads::rank() == 0) " * self._plan.has_groups
        name, offset = self._parameters[target.value], self._offset(target, target.at[0], [])
        lanes = self._lanes(target.variables)
        self._evaluate(scale, lanes, lambda value: f"{test}{name}[{offset.text}] = {value.text};")

    # Values that live in registers: one for each lane that they depend on.

    def _lanes(self, variables: frozenset[Var]) -> list[Var]:
        return [lane for lane in reversed(self._all_lanes) if lane in variables]

    def _subscripts(self, lanes: Sequence[Var]) -> str:
        return "".join(f"[{self._name(lane)}]" for lane in lanes)

    def _extents(self, lanes: Sequence[Var]) -> str:
        return "".join(f"[{self._length(lane)}]" for lane in lanes)

    def _hold_invariants(self) -> None:
        """What each pass over a row would load again is loaded once, before them all."""
        plan = self._plan
        parts = list(expr.nodes(plan.body))
        if any(isinstance(part, Guard) or getattr(part, "mask", ()) for part in parts):
            return

        def is_invariant(node: Expr) -> bool:
            is_loaded = bool(expr.loads(node)) and not expr.reductions(node)
            return node.variables <= {*plan.rows} and is_loaded

        for reduction in (r for r in expr.reductions(plan.body) if not r.window):
            for node in expr.nodes(reduction.body, lambda node: not is_invariant(node)):
                if node not in self._known and is_invariant(node):
                    if is_shift := shift_of(reduction) is node:
                        self._line("// Summing from here keeps the mean of a constant row exact.")
                    self._hold(node, "shift" * is_shift)

    def _hold_row_values(self, root: Expr) -> None:
        """Compute the group's reductions, and what follows from them alone, outside all loops."""
        per_row = {*self._plan.rows, *self._lanes(self._plan.offset.variables)}
        per_row &= {var for r in expr.reductions(root) if not r.window for var in r.variables}

        def is_row_value(node: Expr) -> bool:
            shared = any(not reduction.window for reduction in expr.reductions(node))
            return shared and node.variables <= per_row and not isinstance(node, Store)

        for node in expr.nodes(root, lambda node: not is_row_value(node)):
            if is_row_value(node) and node not in self._known:
                self._hold(node)

    def _hold(self, node: Expr, wanted: str = "") -> None:
        if isinstance(node, Reduce):
            return self._reduce(node)
        if isinstance(node, Load) and self._vector_lane(node):
            return self._load_vectors(node)
        lanes, kind = self._lanes(node.variables), C_TYPES[node.dtype]
        self._prepare(node, lanes)
        if lanes:
            name = self._names.new(wanted or self._hint(node))
            self._line(f"{kind} {name}{self._extents(lanes)};")
            held = name + self._subscripts(lanes)
            with self._lane_loops(lanes):
                self._line(f"{held} = {self._scalar(node).text};")
        else:
            value, held = self._scalar(node).text, self._names.new(wanted or self._hint(node))
            self._line(f"const {kind} {held} = {value};")
        self._known[node] = held
        return None

    def _prepare(self, root: Expr, lanes: Sequence[Var]) -> None:
        """Before the lane loops: reductions, vector loads, and loads that several lanes share."""

        def is_early(node: Expr) -> bool:
            if isinstance(node, Reduce) or node in self._known:
                return True
            if isinstance(node, Load) and self._vector_lane(node):
                return True
            is_shared = len(self._lanes(node.variables)) < len(lanes)
            return is_shared and isinstance(node, Load | Guard) and bool(expr.loads(node))

        for node in expr.nodes(root, lambda node: not is_early(node)):
            if is_early(node) and node not in self._known:
                self._hold(node)

    @staticmethod
    def _neutral(op: Reducer, dtype: torch.dtype) -> str:
        return bare(neutral(op, dtype).value, dtype).text

    def _reduce(self, node: Reduce) -> None:
        self._hold_row_values(node.body)
        lanes, kind = self._lanes(node.variables), C_TYPES[node.dtype]
        name = self._names.new(local_name(node))
        held, start = name + self._subscripts(lanes), self._neutral(node.op, node.dtype)
        if not lanes or node.op == "sum":
            self._line(f"{kind} {name}{self._extents(lanes)} = {'{}' if lanes else start};")
        else:
            self._line(f"{kind} {name}{self._extents(lanes)};")
            with self._lane_loops(lanes):
                self._line(f"{held} = {start};")

        inner = self._lanes(node.variables | set(node.over))
        loops = [var for var in node.over if var not in inner]
        with self._window_loops(node, loops, inner) if node.window else self._row_loop(loops, node):
            self._evaluate(node.body, inner, lambda term: _COMBINE[node.op].format(held, term.text))
        if not node.window and self._plan.has_groups:
            with self._lane_loops(lanes):
                self._line(f"{held} = threads::reduce({held}, {COMBINERS[node.op]}());")
        self._known[node] = held

    @contextmanager
    def _window_loops(self, node: Reduce, loops: list[Var], lanes: list[Var]) -> Iterator[None]:
        nested = [var for inner in expr.reductions(node.body) for var in inner.over]
        # One long loop over one load would wait for memory in every iteration.
        is_stream = len(loops) == len(expr.loads(node)) == 1 and not nested
        with ExitStack() as stack:
            for position, var in enumerate(loops):
                elements = product(v.extent for v in (*loops[position:], *nested, *lanes)).example
                if var is loops[-1] and elements <= MAX_UNROLLED:
                    self._hold_strips(node.body, var, lanes)
                rolled = f"unroll {8 if is_stream and var.extent.example >= 32 else 1}"
                pragma = "unroll" if elements <= MAX_UNROLLED else rolled
                stack.enter_context(self._loop(var, pragma))
            yield

    def _hold_strips(self, body: Expr, tap: Var, lanes: Sequence[Var]) -> None:
        """Neighbouring lanes' windows overlap, so the row that they cover is read once for all."""
        for lane, stride in itertools.product(lanes, range(1, tap.extent.example)):
            slid = Index.of(lane) * stride + Index.of(tap)

            def slides(node: Expr, lane: Var = lane, slid: Index = slid) -> bool:
                uses_both = {lane, tap} <= node.variables and not expr.reductions(node)
                return uses_both and expr.substitute(node, {lane: ZERO, tap: slid}) is node

            for node in filter(slides, expr.nodes(body, lambda node: not slides(node))):
                if node in self._known:
                    continue
                place = Var("u", (lane.extent - 1) * stride + tap.extent)
                self._all_lanes.append(place)
                self._name(place)
                strip = expr.substitute(node, {lane: ZERO, tap: Index.of(place)})
                self._hold(strip)
                for var in (lane, tap):
                    self._name(var)
                at = f"[{self._indices.code(slid).text}]"
                self._known[node] = self._known[strip].replace(self._subscripts([place]), at)

    def _evaluate(self, root: Expr, lanes: Sequence[Var], statement: Callable[[Code], str]) -> None:
        self._prepare(root, lanes)
        with self._lane_loops(lanes):
            self._line(statement(self._scalar(root)))

    def _vector(self, root: Expr, name: str) -> str:
        """Declare a `Vec` of the values along the one lane, if there is one. Returns its width."""
        lanes = self._plan.lanes
        width = self._length(lanes[0]) if lanes else "1"
        self._prepare(root, lanes)
        self._line(f"Vec<{C_TYPES[root.dtype]}, {width}> {name};")
        with self._lane_loops(lanes):
            self._line(f"{name}{self._subscripts(lanes) or '[0]'} = {self._scalar(root).text};")
        return width

    def _whole_vector(self, node: Expr) -> str | None:
        """The `Vec` that already holds just this, along the one lane."""
        name, _, rest = self._known.get(node, "").partition("[")
        is_vector = isinstance(node, Load) and self._vector_lane(node) is not None
        is_whole = len(self._plan.lanes) == 1 and f"[{rest}" == self._subscripts(self._plan.lanes)
        return name if is_vector and is_whole else None

    # Memory.

    def _vector_lane(self, access: Load) -> Var | None:
        """The lane along which this access is one aligned vector, if there is one."""
        value, offset = access.value, access.at[0]
        for lane in self._lanes(offset.variables)[::-1]:
            size = lane.extent.example * value.dtype.itemsize
            moves = [
                value.start + offset.substitute({lane: ZERO}),
                *(value.strides[d] for d in access.picked),
            ]
            if (
                offset.step(lane) == 1
                and all(lane not in test.variables for test in access.mask)
                and all(lane not in pick.variables for pick in access.picks)
                and (size % 16 == 0 or 16 % size == 0)
                and all((m * value.dtype.itemsize).is_multiple_of(min(size, 16)) for m in moves)
            ):
                return lane
        return None

    def _load_vectors(self, load: Load) -> None:
        lane = self._vector_lane(load)
        assert lane is not None
        others = [other for other in self._lanes(load.variables) if other is not lane]
        tensor, width = self._parameters[load.value], self._length(lane)
        start = load.at[0].substitute({lane: ZERO})
        anchor, distance = self._anchor(load, start) if not others else (None, 0)
        side = "ahead" if distance > 0 else "behind" if distance < 0 else "vec"
        name = self._names.new(f"{tensor}_{side}")
        for pick in load.picks:
            self._prepare(pick, others)
        if others:
            self._line(f"Vec<{C_TYPES[load.dtype]}, {width}> {name}{self._extents(others)};")
        with self._lane_loops(others):
            picks = [self._scalar(pick) for pick in load.picks]
            args = [plus(tensor, self._offset(load, start, picks))]
            if anchor:
                moved = self._indices.span(
                    slowest_first(start.variables, start)[-1:], abs(distance)
                )
                args = [f"{anchor} {'-' if distance < 0 else '+'} {moved}" if distance else anchor]
            if load.mask:
                fill = [literal(load.fill, load.dtype).text] * (str(load.fill) not in ("0", "0.0"))
                args = [self._test(load.mask).text, *args, *fill]
            target = name + self._subscripts(others) if others else f"const auto {name}"
            self._line(
                f"{target} = {'load_if' if load.mask else 'load'}<{width}>({', '.join(args)});"
            )
        self._known[load] = name + self._subscripts([*others, lane])

    def _anchor(self, load: Load, start: Index) -> tuple[str | None, int]:
        """A pointer that loads a constant distance apart share, and this one's distance from it."""
        near = {
            other: distance
            for other in expr.loads(self._plan.body)
            if other.value is load.value and not (other.picks or load.picks)
            if self._vector_lane(other)
            if (distance := (load.at[0] - other.at[0]).constant) is not None
        }
        base = next((other for other in near if not other.mask), None)
        if base is None or not any(near.values()):
            return None, 0
        key, tensor = (load.value, start - near[base]), self._parameters[load.value]
        if key not in self._known:
            self._known[key] = self._names.new(f"{tensor}_ptr")
            pointer = plus(tensor, self._indices.offset(*key))
            self._line(f"const {C_TYPES[load.value.dtype]}* {self._known[key]} = {pointer};")
        return self._known[key], near[base]

    def _store(self) -> None:
        store = self._plan.store
        self._store_to(self._plan.out, store, "result")
        if isinstance(store, expr.StoreTwice):
            self._store_to(store.copy, Store(store.value * store.scale), self._names.new("scaled"))

    def _store_to(self, tensor: Value, store: Store, result: str) -> None:
        plan, target = self._plan, self._plan.target
        out, lanes = self._parameters[tensor], self._lanes(target.variables)
        lane = self._vector_lane(target)
        lane = None if store.when and lane in store.when.variables else lane
        others = [other for other in lanes if other is not lane]

        def offset() -> Code:
            start = plan.offset.substitute({lane: ZERO}) if lane else plan.offset
            return self._offset(target, start, [*map(self._scalar, store.picks)])

        def write(statement: str) -> None:
            test = f"if ({self._scalar(store.when).text}) " if store.when else ""
            self._line(test + statement)

        self._prepare(store.value, lanes)
        for part in store.children[1:]:
            self._prepare(part, others)
        with self._lane_loops(others):
            if lane is None:
                value = self._scalar(store.value).text
                write(f"{out}[{offset().text}] = {value};")
            elif whole := self._whole_vector(store.value):
                write(f"store({plus(out, offset())}, {whole});")
            else:
                self._line(f"Vec<{C_TYPES[store.dtype]}, {self._length(lane)}> {result};")
                with self._lane_loops([lane]):
                    self._line(f"{result}[{self._name(lane)}] = {self._scalar(store.value).text};")
                write(f"store({plus(out, offset())}, {result});")


def plus(pointer: str, offset: Code) -> str:
    if offset.text == "0":
        return pointer
    # The sum may stand unbracketed only if no part of it can step outside the tensor.
    return f"{pointer} + {offset.at(PRODUCT) if '-' in offset.text else offset.text}"
