"""Writes the kernels of decoding: GEMV, and attention for a few queries."""

from collections.abc import Sequence

from stitch_compiler.emit.axes import Axes
from stitch_compiler.emit.cpp import C_TYPES, Names
from stitch_compiler.emit.kernel import plus
from stitch_compiler.emit.loops import MAX_HELD
from stitch_compiler.emit.tiled import TILES, Counters, Kernel, LambdaWriter, TiledWriter, loops_of
from stitch_compiler.ir import expr
from stitch_compiler.ir.decode_attention import DecodeAttention
from stitch_compiler.ir.expr import Load
from stitch_compiler.ir.gemv import Gemv, Matrix, gemvs
from stitch_compiler.ir.graph import Compute, Value
from stitch_compiler.ir.index import ZERO, Index, Var, flatten, product
from stitch_compiler.ir.rows import row_stride
from stitch_compiler.passes.simplify import left_to_store
from stitch_compiler.scheduling.accesses import with_offsets
from stitch_compiler.scheduling.nest import BLOCK, Schedule
from stitch_compiler.scheduling.thread_groups import schedule_row
from stitch_compiler.tuning.gemm_tiles import Tiles
from stitch_compiler.tuning.gemv_tiles import HEAD_THREADS, block_m

MAX_PREFETCHED = 1 << 15


class _RowLambda(LambdaWriter):
    """A thread group computes a row, and stores it."""

    def __init__(self, plan: Schedule, axes: Axes, names: Names) -> None:
        super().__init__(plan, axes, names)
        self._parameters = {plan.out: "staged", **axes.tensors}
        self._indices.in_elements = True
        self._passes = 0

    def _is_held(self, count: Index, most: int = MAX_HELD) -> bool:
        """The main loop's operands fill half the registers, so later passes read more from L1."""
        self._passes += 1
        return super()._is_held(count, most if self._passes == 1 else most // 2)

    def _finish(self, name: str) -> None:
        self._line(f"using threads = {TILES}::RowThreads;")
        self._hold_invariants()
        self._hold_row_values(self._plan.body)
        with self._shared_loop(self._plan.columns):
            self._store()


class _AddressLambda(LambdaWriter):
    def _finish(self, name: str) -> None:
        load = self._plan.body
        assert isinstance(load, Load)
        offset = self._offset(load, load.at[0], [*map(self._scalar, load.picks)])
        self._line(f"return {plus(self._parameters[load.value], offset)};")


def _braces(items: Sequence[str]) -> str:
    return f"{{{', '.join(items)}}}"


def _parameters(counters: Counters) -> str:
    return ", ".join(f"int64_t {name}" for name in counters)


class StreamingWriter(TiledWriter):
    def _number(self, index: Index) -> str:
        return self._axes.literal(index).code.text

    def _address(self, name: str, load: Load, counters: Counters) -> None:
        """A lambda for where the element lies when all other loops are 0."""
        others = load.variables.difference(*counters.values())
        body = with_offsets(expr.substitute(load, dict.fromkeys(others, ZERO)))
        writer = _AddressLambda(
            Schedule(load.value, ZERO, body, []), self._axes, self._names.inner()
        )
        self._lines += writer.write_lambda(name, _parameters(counters), counters, {}, {})

    def _row(self, name: str, parameters: str, plan: Schedule, counters: Counters) -> None:
        plan.body = with_offsets(left_to_store(plan.body, plan.out.dtype))
        plan.rows = [var for loops in counters.values() for var in loops]
        schedule_row(plan)
        writer = _RowLambda(plan, self._axes, self._names.inner())
        self._lines += writer.write_lambda(name, parameters, counters, {}, {})

    def _stage(
        self, of: expr.Reduce, like: Value, parameters: str, counters: Counters, threads: int
    ) -> None:
        """The prologue, which stores a row of the left operand to shared memory."""
        sizes = [var.extent for var in of.over]
        staged = Value("staged", (product(sizes),), like.dtype, order=(0,))
        plan = Schedule(staged, flatten([*map(Index.of, of.over)], sizes), of.body, [], [*of.over])
        plan.group_size = threads
        self._row("prologue", f"{parameters}, {C_TYPES[like.dtype]}* staged", plan, counters)

    def _prefetch(self, skipped: Sequence[Load]) -> None:
        """Small weights, such as a norm's, which would else be fetched only after the wait."""
        loads = [load for load in expr.loads(self._node.body) if load.value.is_constant]
        unread = {load.value for load in loads if load.picks or load in skipped}
        for value in dict.fromkeys(load.value for load in loads if load.value not in unread):
            if not value.alias and value.numel.example <= MAX_PREFETCHED:
                count = self._axes.literal(value.numel).code.text
                self._lines.append(f"  prefetch({self._tensors[value]}, {count});")


class GemvWriter(StreamingWriter):
    def _pointer(self, first: Load, groups: Counters) -> str:
        tensor = self._tensors[first.value]
        if not (first.variables or first.picks):
            offset = first.value.offset(first.at)
            return tensor if offset == 0 else f"{tensor} + {self._number(offset)}"
        self._address(name := self._names.new(f"{tensor}_of"), first, groups)
        return f"{name}(group)"

    def _matrix(self, matrix: Matrix, groups: Counters, k: str, count: Index) -> str:
        pointers = [self._pointer(tensor, groups) for tensor in matrix.tensors]
        numbers = [k if n == count else self._number(n) for n in matrix.arguments]
        columns = [matrix.columns, *[matrix.first] * (matrix.first != 0)]
        return _braces([_braces([*pointers, *numbers]), *map(self._number, columns)])

    def _results(self, found: Sequence[Gemv], counters: Counters) -> None:
        body, names = self._node.body, ("gate", "up") if len(found) == 2 else ("acc",)
        for name, gemv in zip(names, found, strict=True):
            body = self._handed(body, gemv, name)
        columns = loops_of(found[0].column, found[0].extent[2])
        parameters = ["int64_t row", "int col", *(f"Vec<float, 1> {name}" for name in names)]
        self._lambda("epilogue", ", ".join(parameters), body, {**counters, "col": columns})

    def write(self) -> Kernel:
        found = gemvs(self._node.body)
        gemv, matrices = found[0], [matrix for each in found for matrix in each.matrices]
        groups, rows, _ = map(loops_of, gemv.position, gemv.extent)
        by_group, counters = {"group": groups}, {"group": groups, "row": rows}
        weights = [tensor for matrix in matrices for tensor in matrix.tensors]
        is_picked = any(tensor.picks for tensor in weights)
        self._prefetch(weights)
        if groups or is_picked:
            self._lines.append(f"  const int64_t group = {TILES}::group({self._count(rows)});")

        like, k = Value("x", (), matrices[0].dtype), self._count(gemv.over)
        if (stride := gemv.x_stride) is None:
            self._stage(gemv, like, "int64_t row", counters, BLOCK // block_m(gemv))
            x, source = "prologue", "staged"
        else:
            first = expr.substitute(gemv.body, dict.fromkeys([*rows, *gemv.over], ZERO))
            assert isinstance(first, Load)
            step = k if stride == gemv.k or not rows else self._number(stride)
            pointer = self._pointer(first, by_group)
            x, source = f"Rows<{C_TYPES[like.dtype]}>{{{pointer}, {step}}}", "in_place"
        self._results(found, counters)
        listed = _braces([self._matrix(matrix, by_group, k, gemv.k) for matrix in matrices])
        if is_picked:
            self._lines.append("  wait_for_inputs();  // for the index of the weights")

        kind = [matrices[0].format, "BLOCK_M", "K", f"Left::{source}"]
        kind += ["Matrices::gated"] * (len(found) == 2)
        names = dict.fromkeys(self._tensors[tensor.value] for tensor in weights)
        settled = "true" if is_picked else " && ".join(f"{name}.settled" for name in names)
        columns = _braces([self._number(matrix.columns) for matrix in gemv.matrices])
        config = ["at.stream", self._count(groups), self._count(rows), columns, settled]
        return Kernel(
            self._run(f"{TILES}::run", [self._count(rows), x, listed, "epilogue"]),
            f"{TILES}::config({', '.join(config)})",
            Tiles(f"Gemv<{', '.join(kind)}>", {"BLOCK_M": block_m(gemv), "K": gemv.k.example}),
            is_configured=True,
        )


class DecodeAttentionWriter(StreamingWriter):
    def _rows(self, name: str, load: Load, of: DecodeAttention, columns: Sequence[Var]) -> str:
        """K or V, as the argument of the main loop."""
        self._address(name, load, {"group": loops_of(of.group, of.extent[0])})
        stride = row_stride(load, of.over, columns)
        assert stride is not None
        is_dense = stride == product(var.extent for var in columns)
        return _braces(
            [f"{name}(group)", self._count(columns) if is_dense else self._number(stride)]
        )

    def _appends(self, attention: DecodeAttention, groups: Sequence[Var]) -> list[str]:
        names = []
        for append in attention.appends:
            cache, counters = append.target.value, {"group": groups, "row": append.rows}
            plan = Schedule(cache, cache.offset(append.target.at), append.body, [], append.columns)
            plan.group_size = HEAD_THREADS
            names.append(
                self._names.new(
                    f"append_{'key' if cache is attention.logits.right.value else 'value'}"
                )
            )
            self._row(names[-1], _parameters(counters), plan, counters)
        return names

    def write(self) -> Kernel:
        attention = self._node.body
        assert isinstance(attention, DecodeAttention)
        logits, live = attention.logits, attention.visible_keys
        groups, rows, columns = map(loops_of, attention.position, attention.extent)
        counters = {"group": groups, "row": rows}
        self._prefetch([logits.right, attention.right])
        self._lines.append(f"  const int64_t group = {TILES}::group();")
        keys = self._rows("key_rows", logits.right, attention, logits.over)
        values = self._rows("value_rows", attention.right, attention, columns)
        if isinstance(live, Load):
            self._address("live_keys", live, counters)
        self._stage(logits, logits.right.value, _parameters(counters), counters, HEAD_THREADS)
        appends = self._appends(attention, groups)
        self._score(attention, counters, 1)
        self._epilogue(attention, counters)

        arguments = [self._count(attention.over), keys, values]
        arguments += ["live_keys" if isinstance(live, Load) else "AllKeys()"]
        arguments += ["prologue", "score", "epilogue", *appends]
        new_rows = "".join(f"<{self._count(append.rows)}>" for append in attention.appends[:1])
        sizes = {"QUERIES": attention.extent[1], "QK_DIM": logits.k, "V_DIM": attention.extent[2]}
        empty = "zero" if attention.weights == "safe_softmax" else "nan"
        kind = [C_TYPES[logits.right.value.dtype], *sizes, f"EmptyRows::{empty}"]
        return Kernel(
            self._run(f"{TILES}::run{new_rows}", arguments),
            f"{TILES}::config(at.stream, {self._count(groups)}, {self._count(attention.over)})",
            Tiles(f"DecodeAttention<{', '.join(kind)}>", {n: x.example for n, x in sizes.items()}),
            is_configured=True,
        )


def writer_of(node: Compute) -> type[StreamingWriter] | None:
    if isinstance(node.body, DecodeAttention):
        return DecodeAttentionWriter
    return GemvWriter if gemvs(node.body) else None
