"""Writes the body of a reduction whose results leave through shared memory. See `transpose.cuh`."""

from stitch_compiler.emit.kernel import KernelWriter
from stitch_compiler.ir.index import Index, flatten


class TransposingWriter(KernelWriter):
    def _store_row(self) -> None:
        """Spare groups stay, for the barrier."""
        plan, tile = self._plan, self._names.new("tile")
        lanes = self._lanes(plan.offset.variables)
        loops = [*plan.columns, *lanes]
        column = flatten([*map(Index.of, loops)], [var.extent for var in loops])
        self._line(f"TransposedRows<threads, {self._indices.count(loops).code.text}> {tile};")
        with self._row_loop(plan.columns, plan.body):
            self._evaluate(
                plan.body,
                lanes,
                lambda value: f"{tile}.put({self._indices.code(column).text}, {value.text});",
            )
        pixels = self._indices.count(plan.pixels).code.text
        self._line(f"{tile}.store({self._parameters[plan.out]}, rows, {pixels});")
