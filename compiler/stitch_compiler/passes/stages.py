"""Turns the start of a GEMM's epilogue into stages, whose loads run under the main loop."""

import math
from dataclasses import replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, Load, Op
from stitch_compiler.ir.graph import Compute
from stitch_compiler.ir.in_place import VECTOR, is_dense
from stitch_compiler.ir.tma_gemm import Stage, TmaGemm, gemm_of
from stitch_compiler.passes.codes import ROUNDINGS


def _only_user(body: Expr, part: Expr) -> Expr | None:
    users = [user for user in expr.nodes(body) for child in user.children if child is part]
    return users[0] if len(users) == 1 else None


def _stage(node: Compute, gemm: TmaGemm, operation: Op, operands: list[Expr]) -> Stage | None:
    match operation.name, operands:
        case "clamp", [Const(low), Const(high)] if gemm.stage("add_residual"):
            return Stage("clamp_values", (low, high)) if math.isfinite(low + high) else None
        case "add" | "mul", [Load(value, at) as load] if (
            not load.picks and load.dtype == gemm.dtype
        ):
            if value.numel == 1 and operation.name == "mul":
                return Stage("scale_values", (value,))
            offset, columns = value.offset(at), gemm.extent[2]
            if is_dense(value) and (offset, value.numel) == (gemm.column, columns):
                return Stage("add_bias" if operation.name == "add" else "scale_columns", (value,))
            is_aligned = value.start.is_multiple_of(VECTOR)
            is_like = is_aligned and value.dtype.itemsize == node.out.dtype.itemsize
            if is_like and offset == gemm.row * columns + gemm.column and operation.name == "add":
                return None if gemm.stage("add_residual") else Stage("add_residual", (value,))
    return None


def with_stages(node: Compute) -> Expr:
    """The kernel's body. A rounding between two stages is dropped."""
    body = node.body
    while (gemm := gemm_of(replace(node, body=body))) and gemm.half is None:
        result: Expr = gemm
        user = _only_user(body, result)
        if isinstance(user, Op) and user.name in ROUNDINGS:
            result, user = user, _only_user(body, user)
        if not isinstance(user, Op):
            break
        stage = _stage(node, gemm, user, [each for each in user.args if each is not result])
        if stage is None:
            break
        body = expr.swap(body, user, replace(gemm, stages=(*gemm.stages, stage)))
    return body
