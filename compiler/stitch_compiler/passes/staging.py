"""What GEMV and decode attention share: finding operands in memory, and computing them on the way.

Such a kernel computes the rows of a small operand itself, into shared memory, with a thread group
for each row. So that operand may hold reductions along the row, as a norm does.
"""

from collections.abc import Mapping, Sequence

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import contractions
from stitch_compiler.ir.expr import Expr, Guard, Load
from stitch_compiler.ir.graph import Compute, Graph, Node, Value, contiguous
from stitch_compiler.ir.index import Index, Var, digits, product, unflatten
from stitch_compiler.passes.cleanup import is_own, viewed_in

MAX_NODES = 150
MAX_REDUCED = 2
"""How many times longer than the row a reduction may be."""


def element_of(node: Compute, at: Sequence[Index]) -> Expr | None:
    """As `Compute.element`, after fusion has split the loops too."""
    moved: dict[Var, Index] = {}
    for own, size, index in zip(node.at, node.out.shape, at, strict=True):
        loops = digits(own, size)
        if loops is None:
            return None
        moved |= zip(loops, unflatten(index, [var.extent for var in loops]), strict=True)
    return expr.substitute(node.body, moved)


def behind_views(load: Load, makers: Mapping[Value, Node]) -> Load:
    """The same element, of the tensor that holds it. Only before fusion."""
    while isinstance(node := makers.get(load.value), Compute) and node.is_view:
        source = node.element(load.at)
        if load.picks or node.whole or not isinstance(source, Load):
            break
        load = source
    return load


def pin(value: Value) -> None:
    """Keep it in memory, in the order that it has or else row by row."""
    value.order = contiguous(value.rank) if value.order is None else value.order


def stored_by_rows(element: Load, loops: Sequence[Var], kernel: Compute) -> Compute:
    """A copy with an axis for each of the loops that it depends on. The last is the fastest."""
    own = [var for var in loops if var in element.variables]
    shape, source = tuple(var.extent for var in own), element.value
    out = Value(f"{source.name}:rows", shape, source.dtype, order=contiguous(len(own)))
    return Compute(out, tuple(map(Index.of, own)), element, kernel.origins[:1])


class Neighbours:
    """Who makes and who reads each tensor, after layouts and while kernels are merged."""

    def __init__(self, graph: Graph) -> None:
        self.makers = graph.producers()
        self.users = {value: [*users] for value, users in graph.users().items()}
        self.viewed = viewed_in(graph)
        self.new: dict[Node, list[Node]] = {}

    def is_private(self, value: Value) -> bool:
        """Whether only generated kernels depend on how it lies in memory."""
        users = self.users.get(value, ())
        return is_own(value, self.viewed) and all(isinstance(user, Compute) for user in users)

    def only_for(self, value: Value, kernel: Compute) -> Compute | None:
        """What makes it, if nothing else needs it."""
        maker = self.makers.get(value)
        is_own = self.is_private(value) and self.users.get(value) == [kernel]
        return maker if is_own and isinstance(maker, Compute) else None

    def merge(self, kernel: Compute, parts: Sequence[Compute]) -> None:
        """`kernel` now does the work of `parts`."""
        origins = (origin for node in (*parts, kernel) for origin in node.origins)
        kernel.origins = tuple(dict.fromkeys(origins))
        for part in parts:
            self.new[part] = []
            for value in part.reads:
                others = (user for user in self.users[value] if user not in (part, kernel))
                self.users[value] = [*others, kernel]

    def staged(self, row: Expr, columns: Sequence[Var], maker: Compute) -> Expr | None:
        """`row` with what `maker` computes in place of its loads, if a thread group can do that."""
        if maker.whole or maker.scan or maker.inside or contractions(maker.body):
            return None
        by_rows = {var for reduction in expr.reductions(maker.body) for var in reduction.variables}
        for load in [load for load in expr.loads(row) if load.value is maker.out]:
            element = None if load.picks else element_of(maker, load.at)
            # A reduction runs before the row is gone through, and so outside any guard.
            axes = zip(maker.at, load.at, maker.out.shape, strict=True)
            if element is None or any(
                own.variables & by_rows and not i.is_below(n) for own, i, n in axes
            ):
                return None
            row = expr.swap(row, load, element)
        return row if is_row_wise(row, columns) else None


def is_row_wise(element: Expr, columns: Sequence[Var]) -> bool:
    """Whether a thread group can compute a row of it in about the time of reading it."""
    longest = MAX_REDUCED * product(var.extent for var in columns).example
    parts = [*expr.nodes(element)]
    if any(isinstance(part, Guard) and any(x.picks for x in expr.loads(part)) for part in parts):
        return False  # it would check a position that is not chosen
    return len(parts) <= MAX_NODES and all(
        product(var.extent for var in reduction.over).example <= longest
        and not reduction.window
        and reduction.variables.isdisjoint(columns)
        for reduction in expr.reductions(element)
    )
