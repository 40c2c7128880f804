"""Multiplies in float16 where TF32 is allowed and the operands have bounds.

float16 has TF32's digits at twice its rate and half its bytes, but little range. So each operand
is scaled such that its bound (see `bounds.py`) is near the top of that range. Nothing can overflow,
and a value loses digits only below 2^-24 of its bound. Residuals and norms stay in float32.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element
from stitch_compiler.ir.contractions import contractions
from stitch_compiler.ir.expr import Expr, Load, Op, StoreTwice, apply
from stitch_compiler.ir.graph import Compute, Graph, Matmul, Node, Origin, Value
from stitch_compiler.ir.index import Index
from stitch_compiler.options import Options
from stitch_compiler.passes.bounds import Bound, Bounds, moved_from
from stitch_compiler.passes.epilogues import absorb_epilogues
from stitch_compiler.passes.narrow_conv import finished

HINT = "scaled_float16"
LOGIT_SCALE = "logit_scale"
MIN_ROWS, MIN_WORK = 64, 1 << 24
"""With fewer rows or multiplications, cuBLASLt may use no TF32, and little would be gained."""
TOP = 2.0**15
TOP_OF_ROWS = 2.0**10
"""For a norm's result. It leaves room for weights that make a linear's result scaled as it is."""


class _Narrowing:
    def __init__(self, graph: Graph) -> None:
        self.bounds, self._makers, self._users = Bounds(graph), graph.producers(), graph.users()
        self._scales: dict[Expr, Expr] = {}
        self._narrowed: dict[Value, Value] = {}
        self._attending: set[Node] = set()
        self.nodes: list[Node] = []

    def _scalar(self, value: Expr, origin: Origin, hint: str) -> Expr:
        if value not in self._scales:
            made = self.bounds.prepare(
                f"{origin.name}:{hint}", [Index.of(1)], lambda _: value, origin
            )
            self._scales[value] = made[[0]]
        return self._scales[value]

    def _scale_for(self, limit: Expr, top: float, origin: Origin, hint: str) -> Expr:
        return self._scalar(top / apply("maximum", limit, 1e-30), origin, hint)

    def _scale(self, value: Value) -> Expr:
        bound, origin = self.bounds[value], self._makers[value].origins[0]
        assert bound
        return self._scale_for(
            bound.limit, TOP_OF_ROWS if bound.is_of_rows else TOP, origin, "scale"
        )

    def _define(self, like: Value, name: str, element: Element, origins: Sequence[Origin]) -> Value:
        out = Value(f"{name}:{HINT}", like.shape, torch.float16)
        out.role = "prepared" if like.is_constant else "temp"
        self.nodes.append(Compute.define(out, element, origins))
        return out

    def _scaled(self, value: Value, name: str, scale: Expr, origin: Origin) -> Value:
        return self._define(value, name, lambda at: value[at] * scale, [origin])

    def _is_only_attended(self, value: Value) -> bool:
        return value.role == "temp" and all(
            user in self._attending or (moved_from(user) and self._is_only_attended(user.writes[0]))
            for user in self._users[value]
        )

    def _narrow(self, value: Value) -> Value:
        """`value` times its scale. A projection that only attention reads is made so at once."""
        if value not in self._narrowed:
            self._narrowed[value] = self._first_narrowed(value, self._makers[value])
        return self._narrowed[value]

    def _first_narrowed(self, value: Value, maker: Node) -> Value:
        origin, scale, source = maker.origins[0], self._scale(value), moved_from(maker)
        if (
            source
            and self.bounds[source.value] == self.bounds[value]
            and isinstance(maker, Compute)
        ):
            inner = self._narrow(source.value)

            def moved(at: Sequence[Index]) -> Expr:
                body = maker.element(at)
                (load,) = expr.loads(body)
                return expr.swap(body, load, inner[load.at])

            return self._define(value, value.name, moved, maker.origins)
        is_projection = isinstance(maker, Matmul) and self.is_linear(maker) and not maker.clamp
        if is_projection and isinstance(maker, Matmul) and self._is_only_attended(value):
            a, out = (
                self._narrow(maker.a),
                Value(f"{value.name}:{HINT}", value.shape, torch.float16),
            )
            b = self._scaled(maker.b, f"{origin.name}:weight", scale / self._scale(maker.a), origin)
            bias = maker.bias and self._scaled(maker.bias, f"{origin.name}:bias", scale, origin)
            self.nodes.append(replace(maker, a=a, b=b, bias=bias, out=out))
            return out
        return self._scaled(value, value.name, scale, origin)

    def _multiply(self, call: Matmul, a: Value, b: Value, scale: Expr, hint: str) -> None:
        origin, raw = call.origins[0], Value(f"{call.out.name}:raw", call.out.shape, torch.float32)
        undo = self._scalar(1 / scale, origin, hint)
        self.nodes.append(replace(call, a=a, b=b, out=raw, bias=None, residual=None, clamp=None))
        rest = Compute.define(call.out, lambda at: finished(call, raw[at] * undo, at), call.origins)
        # A residual is then added in the GEMM, and not in the norm after it.
        self.nodes.append(replace(rest, whole=bool(call.residual)))

    def is_linear(self, call: Matmul) -> bool:
        k, n = call.a.shape[-1], call.out.shape[-1]
        rows = call.out.numel.example // max(n.example, 1)
        is_large = rows >= MIN_ROWS and rows * (n * k).example >= MIN_WORK
        has_vectors = call.b.rank == 2 and k.is_multiple_of(8) and n.is_multiple_of(8)
        is_free = call.b.is_constant and not call.keeps_precision
        return is_large and has_vectors and is_free and self.bounds[call.a] is not None

    def linear(self, call: Matmul) -> None:
        origin = call.origins[0]
        scale = self._scale_for(self.bounds.longest_row(call), TOP, origin, "weight_scale")
        a, name = self._narrow(call.a), f"{origin.name}:weight"
        weight = call.b if call.transposed else replace(call.b, shape=call.b.shape[::-1])
        b = self._define(weight, name, lambda at: call.right((), at[1], at[0]) * scale, [origin])
        self._multiply(replace(call, transposed=True), a, b, self._scale(call.a) * scale, "unscale")

    def find_attention(self, call: Matmul) -> None:
        """A batch of matmuls of two projections, or of a softmax and one."""
        bounds: list[Bound | bool | None] = [self.bounds[call.b]]
        bounds.append(self.bounds.is_softmax(call.a) or self.bounds[call.a])
        if call.b.rank > 2 and all(bounds) and call.a.shape[-2].example >= MIN_ROWS // 4:
            self._attending.add(call)

    def take(self, node: Node) -> None:
        if isinstance(node, Matmul) and node in self._attending:
            b, scale = self._narrow(node.b), self._scale(node.b)
            if self.bounds.is_softmax(node.a):
                a = self._define(node.a, node.a.name, node.a.__getitem__, node.origins)
                self._multiply(node, a, b, scale, "unscale")
            else:
                self._multiply(
                    node, self._narrow(node.a), b, scale * self._scale(node.a), LOGIT_SCALE
                )
        elif isinstance(node, Matmul) and self.is_linear(node):
            self.linear(node)
        else:
            self.nodes.append(node)


def narrow_to_float16(graph: Graph, options: Options) -> None:
    is_allowed = options.tf32_matmuls and options.narrows_tf32 and not options.rounds_to_bfloat16
    if not (is_allowed and options.hopper_sms and options.tensor_cores != "never"):
        return
    absorb_epilogues(graph, lambda call: isinstance(call, Matmul) and call.b.rank == 2)
    narrowing = _Narrowing(graph)
    for node in graph.nodes:
        if isinstance(node, Matmul):
            narrowing.find_attention(node)
    for node in graph.nodes:
        narrowing.take(node)
    fixed = [node for node in graph.nodes if any(value.is_constant for value in node.writes)]
    moved = set(fixed)
    rest = [node for node in narrowing.nodes if node not in moved]
    graph.nodes = [*fixed, *narrowing.bounds.prepared, *rest]


def store_twice(graph: Graph) -> None:
    """A norm whose result is needed in float32 too, as a residual, writes both."""
    makers = graph.producers()
    for node in [*graph.nodes]:
        match node:
            case Compute(out, at, Op("mul", (Load(x) as load, scale))) if out.hint == HINT:
                maker = makers.get(x)
                if not isinstance(maker, Compute) or x.is_constant or load is not x[at]:
                    continue
                is_plain = not (maker.scan or maker.also or contractions(maker.body))
                is_alike = (x.shape, x.strides, x.start) == (out.shape, out.strides, out.start)
                if is_plain and is_alike and x.role != "state" and not (x.alias or out.alias):
                    maker.body = StoreTwice(maker.body, copy=out, scale=scale)
                    maker.also = (out,)
                    graph.nodes.remove(node)


def has_narrowed(graph: Graph) -> bool:
    return any(value.hint == HINT for node in graph.nodes for value in node.reads)
