"""Takes a scale that `epilogues.py` folded into 16-bit weights out again, where that matters.

PyTorch rounds a sum, and so errs by a share of that sum. Weights that are rounded again err by a
share of a typical sum. A saturating activation hides the error of all but the smallest sums, and
the second kind is then many times the first.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Load, Op
from stitch_compiler.ir.graph import Compute, Graph, LibraryCall, Node, Value
from stitch_compiler.ir.index import ZERO, Index
from stitch_compiler.options import Options
from stitch_compiler.passes.fusion import is_pointwise
from stitch_compiler.passes.narrow_conv import finished

_BOUNDED = ("clamp", "sigmoid", "tanh", "erf", "erfc", "atan", "sin", "cos")
MAX_DISTANCE = 6
"""The element-wise operators from a call to its activation."""


def unscaled(call: LibraryCall, makers: Mapping[Value, Node], column: Index) -> tuple[Value, Expr]:
    """Its weight before `epilogues.py` scaled it, and that scale in float32."""
    weight, dim = call.b, call.filter_dim
    match makers.get(weight):
        case Compute(at=at, body=Op("mul" | "div" as name, (Load(source, read), factor))) if (
            (weight.hint, weight.shape, weight.dtype) == ("weight", source.shape, source.dtype)
            and read == at
            and factor.variables <= at[dim].variables
        ):
            original, scale = unscaled(replace(call, b=source), makers, column)
            factor = expr.substitute(factor, dict.fromkeys(at[dim].variables, column))
            return original, expr.apply(name, scale, factor)
    return weight, expr.constant(1, torch.float32)


def _saturates(value: Value, users: Mapping[Value, Sequence[Node]], distance: int = 0) -> bool:
    """Whether every use is through a bounded function, as the gate of a SiLU alone is not."""

    def bounds(user: Node) -> bool:
        if not (isinstance(user, Compute) and is_pointwise(user)):
            return False
        parts = expr.nodes(user.body, lambda x: not (isinstance(x, Op) and x.name in _BOUNDED))
        is_passed_on = any(isinstance(part, Load) and part.value is value for part in parts)
        return not is_passed_on or _saturates(user.out, users, distance + 1)

    return distance < MAX_DISTANCE and bool(users[value]) and all(map(bounds, users[value]))


def _scaled_after(call: LibraryCall, makers: Mapping[Value, Node]) -> list[Node]:
    """The bare call, and its epilogue as a node that a generated kernel takes in."""
    name, channel = call.origins[0].name, call.channel_dim
    raw = Value(f"{name}:raw", call.out.shape, call.out.dtype)
    scale = Value(f"{name}:scale", (call.out.shape[channel],), torch.float32, "prepared")
    if call.bias and call.bias.hint == "bias":
        call.bias.dtype = torch.float32  # no library reads it now

    def element(at: Sequence[Index]) -> Expr:
        return finished(call, raw[at] * scale[[at[channel]]], at)

    weight, own = unscaled(call, makers, ZERO)[0], call.origins[:1]
    return [
        Compute.define(scale, lambda at: unscaled(call, makers, at[0])[1], own),
        replace(call, b=weight, out=raw, origins=own, bias=None, residual=None, clamp=None),
        Compute.define(call.out, element, call.origins[1:] or own),
    ]


def unfold_scales(graph: Graph, options: Options) -> None:
    users, makers = graph.users(), graph.producers()
    new: dict[Node, list[Node]] = {}
    for call in (node for node in graph.nodes if isinstance(node, LibraryCall)):
        if call.b.dtype.itemsize != 2 or unscaled(call, makers, ZERO)[0] is call.b:
            continue
        is_clamped = call.clamp is not None and all(map(math.isfinite, call.clamp))
        if is_clamped or _saturates(call.out, users) or not options.folds_scales:
            new[call] = _scaled_after(call, makers)
        else:
            graph.has_folded_scales = True
    graph.replace(new)
