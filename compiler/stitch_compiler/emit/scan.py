"""Writes the body of a kernel that stores running results."""

from stitch_compiler.emit.cpp import C_TYPES, Code
from stitch_compiler.emit.kernel import COMBINERS, KernelWriter, plus
from stitch_compiler.ir.builders import neutral
from stitch_compiler.ir.index import ZERO, product


class ScanWriter(KernelWriter):
    def _work(self, count: Code) -> None:
        plan, size, op, rows = self._plan, self._plan.group_size, self._plan.scan, count.text
        assert op is not None
        kind, start = C_TYPES[plan.body.dtype], self._scalar(neutral(op, plan.body.dtype)).text
        turns = self._indices.code(product(var.extent for var in plan.columns)).text
        self._line(f"{kind} so_far = {start};")
        if size == 1:
            self._line("#pragma unroll 4")
        with self._block(f"for (int64_t first = 0; first < {turns}; first += {size})"):
            turn = f"minimum(first + threads::rank(), {turns} - 1)" if size > 1 else "first"
            self._unpack(turn, plan.columns)
            width = self._vector(plan.body, "result")
            self._line(f"ThreadGroup<{size}>::scan(result, so_far, {COMBINERS[op]}());")
            offset = self._indices.code(plan.offset.substitute(dict.fromkeys(plan.lanes, ZERO)))
            is_own = f"if (threads::index() < {rows} && first + threads::rank() < {turns}) " * (
                size > 1
            )
            self._line(
                f"{is_own}store<{width}>({plus(self._parameters[plan.out], offset)}, result);"
            )
