"""Recognises familiar arithmetic, so that the generated code can call it by its name.

Only names and comments depend on this. It never changes what a kernel computes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Contraction
from stitch_compiler.ir.expr import Expr, Guard, Load, Op, Reduce
from stitch_compiler.ir.index import ZERO

STATISTICS = ("mean", "variance", "rstd", "inv_rms", "max_val", "min_val", "sum_exp")
_ACCUMULATORS = {"sum": "sum", "prod": "product", "max": "max_val", "min": "min_val"}
_RESULTS = {
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or"), "keep"),
    **dict.fromkeys(("checked", "wrapped", "position_of"), "index"),
    **dict.fromkeys(("relu", "sigmoid", "tanh", "clamp"), "activated"),
    "add": "total",
    "sub": "delta",
    "mul": "scaled",
    "div": "ratio",
    "where": "selected",
    "cast": "value",
    "neg": "negated",
}


def unrounded(node: Expr) -> Expr:
    """Without the roundings and conversions to floating point that are around it."""
    match node:
        case Op("as_float16" | "as_bfloat16" | "cast", (inner,)) if node.dtype.is_floating_point:
            return unrounded(inner)
    return node


def _squares(total: Expr) -> Expr | None:
    """What a sum adds up the squares of."""
    if isinstance(total, Reduce) and total.op == "sum":
        for part in expr.nodes(total.body, lambda part: not isinstance(part, Reduce)):
            if isinstance(part, Op) and part.name == "mul" and part.args[0] is part.args[1]:
                return unrounded(part.args[0])
    return None


def shift_of(total: Expr) -> Expr | None:
    """The row's first element, if this sums each element's distance from that."""
    match total:
        case Reduce("sum", over, Op("sub", (element, first))):
            return first if expr.substitute(element, dict.fromkeys(over, ZERO)) is first else None
    return None


def _accumulator(node: Reduce) -> str:
    match node.op, unrounded(node.body):
        case "sum", _ if _squares(node):
            return "sum_sq"
        case "sum", Op("exp"):
            return "sum_exp"
        case "sum", Op("mul"):
            return "acc"
    return _ACCUMULATORS.get(node.op, "total")


def local_name(node: Expr) -> str:
    """What to call a variable that holds this."""
    node = unrounded(node)
    if isinstance(node, Reduce):
        return _accumulator(node)
    if not isinstance(node, Op):
        return (
            "rotated" if _is_rotation(node) else "selected" if isinstance(node, Guard) else "value"
        )
    if silu_argument(node):
        return "activated"
    if _is_rope(node):
        return "roped"
    args = [*map(unrounded, node.args)]
    match node.name, args:
        case "div", [Reduce("sum") as total, _]:
            squared = _squares(total)
            is_centered = isinstance(squared, Op) and squared.name == "sub"
            return "variance" if is_centered else "mean_sq" if squared else "mean"
        case "div", [expr.Const(1), Reduce("sum")]:
            return "inv_sum"
        case "add", [_, Op("div", (Reduce("sum"), _)) as rise] if local_name(rise) == "mean":
            return "mean"
        case "rsqrt", [Op("add", (spread, _))]:
            return "inv_rms" if local_name(spread) == "mean_sq" else "rstd"
        case "log", [Reduce("sum")]:
            return "log_sum"
        case "sub", [_, Op("add" | "div") as centre] if local_name(centre) == "mean":
            return "centered"
        case "mul", [Guard() as first, _] if _is_rotation(first):
            return "sin_term"
        case "mul", [_, Op("rsqrt")]:
            return "normalized"
        case "add", [_, Load(value)] if value.is_constant and value.rank == 1:
            return "biased"
    return _RESULTS.get(node.name, f"{node.name}_val")


def silu_argument(node: Expr) -> Expr | None:
    match unrounded(node):
        case Op("mul", (x, gate)) if (sigmoid := unrounded(gate)) and isinstance(sigmoid, Op):
            return x if sigmoid.name == "sigmoid" and sigmoid.args[0] is x else None
    return None


def _is_swiglu(node: Expr) -> bool:
    def is_activation(part: Expr) -> bool:
        is_stored = isinstance(part, Load) and not part.value.is_constant
        return (is_stored and part.variables == node.variables) or isinstance(part, Contraction)

    if not (isinstance(node, Op) and node.name == "mul"):
        return False
    return any(
        silu_argument(gate) and any(map(is_activation, expr.nodes(up)))
        for gate, up in (node.args, node.args[::-1])
    )


def _is_rotation(node: Expr) -> bool:
    """Two parts of one tensor side by side, of which one is negated."""
    if not isinstance(node, Guard) or len({load.value for load in expr.loads(node)}) != 1:
        return False
    return any(getattr(unrounded(side), "name", "") == "neg" for side in node.children)


def _is_rope(node: Expr) -> bool:
    """x * cos + rotate_half(x) * sin."""
    match node:
        case Op("add", (straight, turned)):
            match unrounded(straight), unrounded(turned):
                case Op("mul", (Load(x), _)), Op("mul", (rotated, _)) if _is_rotation(rotated):
                    return expr.loads(rotated)[0].value is x
    return False


def _is_rms_norm(node: Expr) -> bool:
    return isinstance(node, Op) and node.name == "mul" and "inv_rms" in map(local_name, node.args)


@dataclass(frozen=True)
class Idiom:
    name: str
    matches: Callable[[Expr], bool]
    operators: tuple[str, ...]
    """PyTorch's operators that its name stands for."""


_IDIOMS = (
    Idiom("rms_norm", _is_rms_norm, ("mean", "rsqrt")),
    Idiom("rope", _is_rope, ("neg", "cat")),
    Idiom("swiglu", _is_swiglu, ("silu", "sigmoid")),
)


def idioms(root: Expr) -> list[Idiom]:
    parts = list(expr.nodes(root))
    return [idiom for idiom in _IDIOMS if any(map(idiom.matches, parts))]
