"""Attention, as matmuls and a softmax that a later pass joins again, and recurrent layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from stitch_compiler.errors import require
from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element, joined, put
from stitch_compiler.ir.expr import Expr, apply, compare, constant, where
from stitch_compiler.ir.graph import Recurrence, Value
from stitch_compiler.ir.index import Index
from stitch_compiler.lowering.library import matmul_of, stacked
from stitch_compiler.lowering.norms import softmax_of
from stitch_compiler.lowering.rules import Site, lowers, read
from stitch_compiler.lowering.views import reshaped


@lowers("aten.scaled_dot_product_attention")
def attention(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    require(dropout == 0, "it has dropout")
    leading = site.shape[:-2]

    def for_each_head(given: Value) -> Value:
        if enable_gqa and (share := leading[-1] // given.shape[-3]) != 1:
            shape, few = put(given.shape, -3, leading[-1]), given
            given = site.compute(lambda at: few[put(at, -3, at[-3] // share)], shape)
        return stacked(site, given, leading)

    query, key, value = stacked(site, query, leading), for_each_head(key), for_each_head(value)
    wide = expr.wide(site.dtype)  # in which PyTorch's kernels keep the scores
    logits = matmul_of(site, query, key, transposed=True, dtype=wide)
    head_size = query.shape[-1]

    def score(at: Sequence[Index]) -> Expr:
        if scale is None and head_size.constant is None:
            scaled = logits[at] * apply("rsqrt", read(head_size, (), wide))
        else:
            scaled = logits[at] * (head_size.example**-0.5 if scale is None else scale)
        if mask and mask.dtype == torch.bool:
            scaled += where(mask.broadcast(at), constant(0, wide), -math.inf)
        elif mask:
            scaled += mask.broadcast(at).to(wide)
        is_ahead = compare("gt", expr.number(at[-1]), expr.number(at[-2]))
        return where(is_ahead, -math.inf, scaled) if is_causal else scaled

    scores = site.compute(score, logits.shape, wide, "scores")
    return matmul_of(site, softmax_of(site, scores, -1, site.dtype, is_safe=True), value)


@lowers("stitch.recurrent")
def recurrent(
    site: Site,
    cell: Any,
    x: Value,
    first_h: Value,
    first_c: Value | None,
    weights: Sequence[Value],
    has_bias: bool,
    layers: int,
    batch_first: bool,
) -> list[Value]:
    """All in float32. Each layer's matmuls with its input are done ahead, for all time steps."""
    each = 4 if has_bias else 2
    directions, hidden = len(weights) // each // layers, first_h.shape[-1]
    time, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    width = weights[0].shape[0]

    def single(element: Element, *shape: Index | int, hint: str = "") -> Value:
        return site.compute(element, shape, torch.float32, hint)

    def in_order(at: Sequence[Index]) -> Sequence[Index]:
        return (at[1], at[0], at[2]) if batch_first else at

    def both(layer: int, which: int, hint: str) -> Value:
        """One of a layer's tensors, for one direction after the other."""
        if which >= each:
            return single(lambda _: constant(0, torch.float32), width * directions, hint=hint)
        own = [weights[(layer * directions + d) * each + which] for d in range(directions)]
        shape = put(own[0].shape, 0, width * directions)
        return single(lambda at: joined(own, 0, at, torch.float32), *shape, hint=hint)

    def initial(state: Value, layer: int) -> Value:
        return single(
            lambda at: state[put(at, 0, at[0] + layer * directions)], directions, batch, hidden
        )

    def run(layer: int, given: Value) -> tuple[Value, Value, Value]:
        bias, weight = both(layer, 2, "input_bias"), both(layer, 0, "input_weight")
        # Under any autocast cuDNN's layers run in float16, which bfloat16 would not match.
        projected = matmul_of(site, given, weight, transposed=True, keeps_precision=True)
        inputs = single(lambda at: projected[at] + bias[at[2:]], *projected.shape, hint="gates")
        h = initial(first_h, layer)
        operands = [inputs, both(layer, 1, "weight"), both(layer, 3, "bias"), h]
        operands.append(initial(first_c, layer) if first_c else h)
        out = site.value((time, batch, directions, hidden), torch.float32, "states")
        last_c = site.value(h.shape, torch.float32, "last_c")
        work = site.value((batch, width), torch.float32, "work")
        site.nodes.append(Recurrence(cell, operands, [out, last_c, work], (site.origin,)))
        last_h = single(lambda at: out[[(1 - at[0]) * (time - 1), at[1], at[0], at[2]]], *h.shape)
        return reshaped(site, out, (time, batch, hidden * directions)), last_h, last_c

    def stack(states: Sequence[Value]) -> Value:
        return site.compute(lambda at: joined(states, 0, at, site.dtype), first_h.shape)

    results = [run(0, single(lambda at: x[in_order(at)], time, batch, x.shape[2]))]
    for layer in range(1, layers):
        results.append(run(layer, results[-1][0]))
    outs, last_hs, last_cs = zip(*results, strict=True)
    return [site.compute(lambda at: outs[-1][in_order(at)]), stack(last_hs), stack(last_cs)]
