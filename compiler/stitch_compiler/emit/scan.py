"""Writes the body of a kernel that stores running results."""

from stitch_compiler.emit.cpp import C_TYPES
from stitch_compiler.emit.kernel import COMBINERS, KernelWriter, plus
from stitch_compiler.ir.index import ZERO


class ScanWriter(KernelWriter):
    def _work(self) -> None:
        plan, op, is_shared = self._plan, self._plan.scan, self._plan.group_size > 1
        assert op is not None
        kind, start = C_TYPES[plan.body.dtype], self._neutral(op, plan.body.dtype)
        end = self._indices.count(plan.columns).code.text
        self._line(f"{kind} carry = {start};")
        if not is_shared:
            self._line("#pragma unroll 4")
        advance = "first += threads::size" if is_shared else "++first"
        with self._scope(), self._block(f"for (int64_t first = 0; first < {end}; {advance})"):
            own = "first + threads::rank()"
            self._unpack(f"minimum({own}, {end} - 1)" if is_shared else "first", plan.columns)
            width = self._vector(plan.body, "result")
            group = "threads" if is_shared else "ThreadGroup<1>"
            self._line(f"{group}::scan(result, carry, {COMBINERS[op]}());")
            offset = plan.offset.substitute(dict.fromkeys(plan.lanes, ZERO))
            target = plus(self._parameters[plan.out], self._indices.offset(plan.out, offset))
            store = f"store<{width}>({target}, result);"
            if is_shared:
                with self._block(f"if (threads::index() < rows && {own} < {end})"):
                    self._line(store)
            else:
                self._line(store)
