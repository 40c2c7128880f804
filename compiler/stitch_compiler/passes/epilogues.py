"""Moves what follows a convolution or a matmul into it: scale, bias, residual and clamp.

It matches arithmetic and not operators, so BatchNorm, a bias and a learned scale are all one case.
"""

import math
from collections.abc import Callable, Sequence

from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, Load, Op, apply
from stitch_compiler.ir.graph import Compute, Graph, LibraryCall, Node, Value
from stitch_compiler.ir.index import Index
from stitch_compiler.passes.narrow_conv import is_thin


class _Absorption:
    """One try at absorbing `user` into `call`. `added` holds the prepare nodes that it took."""

    def __init__(self, call: LibraryCall, user: Compute) -> None:
        self.call, self.user = call, user
        self.result = call.out[user.at]
        self.channel = user.at[call.channel_dim]
        self.added: list[Node] = []

    def attempt(self) -> bool:
        body, call = self.user.body, self.call
        if body is self.result:
            return True
        if not isinstance(body, Op) or call.clamp:
            return False
        first, *rest = body.args
        if body.name in ("add", "mul") and rest[0] is self.result:
            first, rest = rest[0], [first]
        if first is not self.result:
            return False
        if body.name in ("add", "sub") and self._per_channel(rest[0]):
            return self._shift(body.name, rest[0])
        if body.name in ("mul", "div") and self._per_channel(rest[0]):
            return self._scale(body.name, rest[0])
        return self._residual(rest[0]) if body.name == "add" else self._clamp(body.name, rest)

    def _per_channel(self, operand: Expr) -> bool:
        if isinstance(operand, Load):
            fixed = all(index.variables or index.constant is not None for index in operand.at)
            is_plain = operand.value.is_constant and fixed and not operand.picks
            return is_plain and operand.variables <= self.channel.variables
        return isinstance(operand, Const)

    def _at(self, operand: Expr, channel: Index) -> Expr:
        return expr.substitute(operand, dict.fromkeys(self.channel.variables, channel))

    def _prepare(self, hint: str, like: Value | None, element: Callable[..., Expr]) -> Value:
        call = self.call
        shape = like.shape if like else (call.out.shape[call.channel_dim],)
        out = Value(f"{call.origins[0].name}:{hint}", shape, call.out.dtype, "prepared")
        self.added.append(Compute.define(out, element, self.user.origins))
        return out

    def _shift(self, name: str, operand: Expr) -> bool:
        call, bias = self.call, self.call.bias
        channels = call.out.shape[call.channel_dim]
        if channels.constant is None:
            return False
        if bias:
            call.bias = self._prepare(
                "bias", bias, lambda at: apply(name, bias[at], self._at(operand, at[0]))
            )
        elif name == "sub":
            call.bias = self._prepare(
                "bias", None, lambda at: apply("neg", self._at(operand, at[0]))
            )
        elif (
            isinstance(operand, Load)
            and (operand.value.shape, operand.value.dtype) == ((channels,), call.out.dtype)
            and operand.at == (self.channel,)
        ):
            call.bias = operand.value
        else:
            call.bias = self._prepare("bias", None, lambda at: self._at(operand, at[0]))
        return True

    def _scale(self, name: str, operand: Expr) -> bool:
        call, weight, bias = self.call, self.call.b, self.call.bias
        # A plain number is not worth a second copy of the weights.
        is_alike = weight.is_constant and weight.dtype == call.out.dtype
        if call.residual or not is_alike or isinstance(operand, Const):
            return False
        call.b = self._prepare(
            "weight",
            weight,
            lambda at: apply(name, weight[at], self._at(operand, at[call.filter_dim])),
        )
        if bias:
            call.bias = self._prepare(
                "bias", bias, lambda at: apply(name, bias[at], self._at(operand, at[0]))
            )
        return True

    def _residual(self, operand: Expr) -> bool:
        call = self.call
        if call.residual or not isinstance(operand, Load) or operand is self.result:
            return False
        other = operand.value
        if operand.picks or (other.shape, other.dtype, operand.at) != (
            call.out.shape,
            call.out.dtype,
            self.user.at,
        ):
            return False
        call.residual = other
        return True

    def _clamp(self, name: str, operands: list[Expr]) -> bool:
        limits = [float(operand.value) for operand in operands if isinstance(operand, Const)]
        if len(limits) < len(operands) or any(map(math.isnan, limits)):
            return False
        match name, limits:
            case "relu", []:
                self.call.clamp = (0.0, math.inf)
            case "maximum", [low]:
                self.call.clamp = (low, math.inf)
            case "minimum", [high]:
                self.call.clamp = (-math.inf, high)
            case "clamp", [low, high]:
                self.call.clamp = (low, high)
        return self.call.clamp is not None


def _is_better_left(call: LibraryCall, user: Compute, later: Sequence[Node]) -> bool:
    """The libraries' fast kernels fuse ReLU and no other clamp. A generated one takes any."""
    is_clamp = isinstance(user.body, Op) and user.body.name == "clamp"
    feeds_window = len(later) == 1 and is_thin(later[0]) and later[0].a is user.out
    is_scaled_later = call.b.hint == "weight" and call.b.dtype.itemsize == 2  # `weight_scales.py`
    return is_clamp and feeds_window and not (is_thin(call) or is_scaled_later)


def absorb_epilogues(graph: Graph, into: Callable[[LibraryCall], bool] = lambda _: True) -> None:
    users = graph.users()
    # A call takes the place of the last node that it absorbed, where all its operands are ready.
    replaced: dict[Node, list[Node]] = {}
    for call in graph.nodes:
        if not (isinstance(call, LibraryCall) and into(call)):
            continue
        place: Node = call
        added: list[Node] = []
        while len(users[call.out]) == 1:
            (user,) = users[call.out]
            if not isinstance(user, Compute) or user in replaced or user.whole:
                break
            if user.out.role != "temp":
                break
            if (user.out.shape, user.out.dtype) != (call.out.shape, call.out.dtype):
                break
            if _is_better_left(call, user, users[user.out]):
                break
            absorption = _Absorption(call, user)
            if not absorption.attempt():
                break
            added += absorption.added
            call.out, call.origins = user.out, tuple(dict.fromkeys(call.origins + user.origins))
            replaced[place], place = [], user
        replaced[place] = [*added, call]
    graph.nodes = [new for node in graph.nodes for new in replaced.get(node, [node])]
