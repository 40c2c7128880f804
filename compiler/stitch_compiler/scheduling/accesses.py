"""How a kernel's loads and stores move through memory."""

from collections.abc import Iterable
from dataclasses import replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, Guard, Load, Reduce
from stitch_compiler.ir.graph import Value
from stitch_compiler.ir.index import ONE, ZERO, Index, Var, product


def distance(index: Index, var: Var) -> int:
    """How far one iteration of the loop moves an offset, for ordering loops."""
    return abs(index.substitute({var: ONE}).example - index.example)


def slowest_first(loops: Iterable[Var], offset: Index) -> list[Var]:
    return sorted(loops, key=lambda var: (-(distance(offset, var) or 1 << 62), var.serial))


def with_offsets(root: Expr) -> Expr:
    """Loads by offset, each masked by the guards around it if it could leave its tensor."""
    done: dict[tuple[Expr, tuple[Index, ...]], Expr] = {}

    def visit(node: Expr, mask: tuple[Index, ...]) -> Expr:
        if isinstance(node, Reduce) and not node.window:  # a group computes it once for all uses
            mask = ()
        if (node, mask) in done:
            return done[node, mask]
        if isinstance(node, Load):
            safe = all(i.is_below(size) for i, size in zip(node.at, node.value.shape, strict=True))
            at, picks = node.value.offset(node.at), tuple(visit(p, mask) for p in node.picks)
            new: Expr = replace(node, at=(at,), mask=() if safe else mask, picks=picks)
        elif (
            isinstance(node, Guard)
            and isinstance(node.inside, Load)
            and isinstance(node.outside, Const)
        ):
            offset = node.inside.value.offset(node.inside.at)
            new = replace(
                node.inside, at=(offset,), mask=mask + node.tests, fill=node.outside.value
            )
        elif isinstance(node, Guard):
            opposite = (-1 - node.tests[0],) if len(node.tests) == 1 else ()
            inside, outside = (
                visit(node.inside, mask + node.tests),
                visit(node.outside, mask + opposite),
            )
            new = replace(node, inside=inside, outside=outside)
        else:
            new = node.rebuild([visit(child, mask) for child in node.children], lambda index: index)
        done[node, mask] = new
        return new

    return visit(root, ())


def vector_width(var: Var, value: Value, offset: Index) -> int:
    """The widest aligned access along `var`, up to 16 bytes."""
    rest = value.start + offset.substitute({var: ZERO})
    widths = (n for n in (8, 4, 2) if n * value.dtype.itemsize <= 16 and offset.step(var) == 1)
    return next((n for n in widths if var.extent.is_multiple_of(n) and rest.is_multiple_of(n)), 1)


def load_size(load: Load) -> int:
    return product(var.extent for var in load.variables).example


def largest_load(body: Expr) -> Load | None:
    return max(expr.loads(body), key=load_size, default=None)
