"""Gives an epilogue the cheap activations of `gemm/activations.cuh`.

They err by a fraction of 16-bit rounding, so they apply only to what has been rounded so.
"""

import math

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import contractions
from stitch_compiler.ir.expr import Const, Expr, Op, apply


def _is_scaled(node: Expr, operand: Expr, factor: float) -> bool:
    match node:
        case Op("mul", (found, Const(value))):
            return found is operand and math.isclose(value, factor, rel_tol=1e-7)
    return False


def _cheaper(node: Expr) -> Expr:
    """Matches what PyTorch decomposes GELU into."""
    match node:
        case Op("mul", (Op("mul", (x, Const(0.5))), Op("add", (curve, Const(1))))) if contractions(
            x
        ):
            match curve:
                case Op("erf", (inner,)) if _is_scaled(inner, x, math.sqrt(0.5)):
                    return apply("gelu_16bit", x)
                case Op("tanh", (inner,)) if _is_scaled(
                    inner, x + x * x * x * 0.044715, math.sqrt(2 / math.pi)
                ):
                    return apply("gelu_tanh_16bit", x)
    return node


def with_cheap_activations(epilogue: Expr) -> Expr:
    return expr.rewrite(epilogue, _cheaper)
