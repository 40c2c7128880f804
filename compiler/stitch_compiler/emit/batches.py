"""Writes the long loops over rows that are not aligned for vectors.

Unrolling alone leaves one load in flight wherever the body branches, as a division does, and in the
iterations that are left over. So a thread loads a batch of elements before it uses any.

Neighbouring warps also share the sectors at their ends. If they drift apart, those leave L2 between
the two accesses, and move to or from DRAM twice. So a reduction has a barrier for each batch, and
stores along a row are dealt out from a sector's start. Reductions are not dealt out so, since equal
rows would then be summed in different orders.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from stitch_compiler.emit.arithmetic import ArithmeticWriter
from stitch_compiler.emit.cpp import C_TYPES, fits_int
from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Load, Reduce
from stitch_compiler.ir.index import ZERO, Index, Var, product
from stitch_compiler.scheduling.nest import BLOCK, WARP, power_of_two

IN_FLIGHT = 16
"""Registers that each thread loads in a batch."""


class BatchWriter(ArithmeticWriter):
    def _row_loop(self, loops: Sequence[Var], root: Expr) -> AbstractContextManager[None]:
        """The group's loop for `root`, which is a reduction or what is stored."""
        plan, count = self._plan, product(var.extent for var in loops)
        if plan.is_batched and plan.is_long(loops) and not self._is_held(count):
            loads = [
                node
                for node in expr.nodes(root, lambda node: node not in self._known)
                if isinstance(node, Load) and not node.picks and node.variables & {*loops}
            ]
            if loads:
                return self._batches(loops, loads, reduces=isinstance(root, Reduce))
        return self._shared_loop(loops)

    @contextmanager
    def _batches(self, loops: Sequence[Var], loads: list[Load], *, reduces: bool) -> Iterator[None]:
        plan, count = self._plan, self._indices.count(loops)
        kind = "int" if fits_int(count.value + IN_FLIGHT * BLOCK) else "int64_t"
        registers = sum(max(load.dtype.itemsize // 4, 1) for load in loads)
        depth = Index.of(power_of_two(max(IN_FLIGHT // registers, 2)))
        end, steps = count.code.text, self._axes.constant(depth, "unroll").code.text

        @contextmanager
        def each_step() -> Iterator[None]:
            self._line("#pragma unroll")
            with self._scope(), self._block(f"for (int {step} = 0; {step} < {steps}; ++{step})"):
                name = self._name(loops[0]) if len(loops) == 1 else self._names.new("item")
                self._line(f"const {kind} {name} = first + {step} * threads::size + {rank};")
                self._line(f"if ({name} >= {end}) continue;")
                if len(loops) > 1:
                    self._unpack(name, loops)
                yield

        rank = "threads::rank()" if reduces else self._storing_rank(loops)
        head = f"for ({kind} first = 0; first < {end}; first += {steps} * threads::size)"
        self._line("#pragma unroll 1")
        with self._scope(), self._block(head):
            if reduces and (plan.group_stride == 1 or plan.group_stride > WARP):
                self._line("__syncthreads();  // In step, warps fetch the sectors they share once.")
            step = self._names.new("step")
            names = {load: self._names.new(self._hint(load)) for load in loads}
            for load, name in names.items():
                self._line(f"{C_TYPES[load.dtype]} {name}[{steps}] = {{}};")
            with each_step():
                for load, name in names.items():
                    self._line(f"{name}[{step}] = {self._scalar(load).text};")
            self._known.update({load: f"{name}[{step}]" for load, name in names.items()})
            with each_step():
                yield

    def _storing_rank(self, loops: Sequence[Var]) -> str:
        plan = self._plan
        start = plan.offset.substitute(dict.fromkeys(loops, ZERO))
        is_along = plan.group_size == BLOCK and plan.offset - start == Index.of(loops[-1])
        if not is_along or start == 0:
            return "threads::rank()"
        name, offset = self._names.new("rank"), self._indices.offset(plan.out, start)
        self._line(f"const int {name} = threads::aligned_rank({offset.text});")
        return name
