"""Folds a LayerNorm or RMSNorm into the GEMMs on either side. See `gemm/folded_norm.cuh`.

The weights stay as they are. All that is prepared has one value for each column.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element, fold, joined, per_column
from stitch_compiler.ir.expr import Const, Expr, Load, Op, Reduce, apply
from stitch_compiler.ir.graph import Compute, Graph, Node, Value, contiguous, loop
from stitch_compiler.ir.in_place import is_dense
from stitch_compiler.ir.index import ZERO, Index, Var, total
from stitch_compiler.ir.tma_gemm import Stage, TmaGemm, gemm_of, with_gemm
from stitch_compiler.options import Options
from stitch_compiler.passes.cleanup import is_own, viewed_in
from stitch_compiler.passes.codes import ROUNDINGS

MIN_WIDTH = 32
MIN_GAMMA = 2**-10
"""Smaller ones all round get no more gain than this would."""


@dataclass(frozen=True)
class Norm:
    """Of the rows of `x`: normalised * gamma + beta."""

    x: Value
    is_centred: bool
    epsilon: float
    column: Var
    gamma: Expr
    beta: Expr | None

    def at(self, per_column: Expr, column: Index) -> Expr:
        return expr.substitute(per_column, {self.column: column})


def without_roundings(body: Expr) -> Expr:
    def rule(part: Expr) -> Expr:
        is_rounding = isinstance(part, Op) and part.name in ROUNDINGS
        return part.children[0] if is_rounding else part

    return expr.rewrite(body, rule)


def _averaged(mean: Expr, column: Var) -> Expr | None:
    """What this is the mean of along a row, at `column`."""
    match mean:
        case Op("div", (Reduce("sum", (over,), body), Const(count))):
            if over.extent == column.extent and over.extent.constant == count:
                return expr.substitute(body, {over: Index.of(column)})
    return None


def _is_mean(mean: Expr, x: Load, column: Var) -> bool:
    """PyTorch's norms are lowered with a mean that is taken from the row's first element."""
    first = expr.substitute(x, {column: ZERO})
    match mean:
        case Op("add", (start, rise)) if start is first:
            return _averaged(rise, column) is x - first
    return _averaged(mean, column) is x


def normalised(body: Expr, column: Var) -> Norm | None:
    match body:
        case (
            Op("mul", (spread, Op("rsqrt", (Op("add", (variance, Const(epsilon))),))))
            | Op("mul", (Op("rsqrt", (Op("add", (variance, Const(epsilon))),)), spread))
            | Op("div", (spread, Op("sqrt", (Op("add", (variance, Const(epsilon))),))))
        ) if _averaged(variance, column) is spread * spread:
            one = expr.constant(1, body.dtype)
            match spread:
                case Load(x):
                    return Norm(x, False, epsilon, column, one, None)
                case Op("sub", (Load(x) as own, mean)) if _is_mean(mean, own, column):
                    return Norm(x, True, epsilon, column, one, None)
    return None


def _affine(body: Expr, column: Var) -> Norm | None:
    if not (isinstance(body, Op) and body.name in ("add", "mul")) or normalised(body, column):
        return normalised(body, column)
    for inner, other in (body.args, body.args[::-1]):
        is_fixed = all(load.value.is_constant for load in expr.loads(other))
        if is_fixed and other.variables <= {column} and (norm := _affine(inner, column)):
            if body.name == "add":
                return replace(norm, beta=norm.beta + other if norm.beta else other)
            is_first = isinstance(norm.gamma, Const) and norm.gamma.value == 1
            gamma = other if is_first else norm.gamma * other
            return replace(norm, gamma=gamma, beta=norm.beta and norm.beta * other)
    return None


def norm_of(node: Node | None) -> Norm | None:
    """If the kernel is just a norm of the rows of a contiguous 16-bit tensor."""
    if not isinstance(node, Compute) or node.scan or node.inside or not node.at:
        return None
    out, column = node.out, node.at[-1].atom
    if not (isinstance(column, Var) and out.dtype.itemsize == 2 and expr.reductions(node.body)):
        return None
    norm = _affine(body := without_roundings(node.body), column)
    if norm is None or (norm.x.shape, norm.x.dtype) != (out.shape, out.dtype):
        return None
    own = (x for x in expr.loads(body) if x.value is norm.x)
    is_rowwise = all(x.at[:-1] == node.at[:-1] for x in own) and norm.x[node.at] in expr.loads(body)
    return norm if is_rowwise and is_dense(norm.x) and is_dense(out) else None


def _bias(stages: Sequence[Stage]) -> Value | None:
    """If that is what these stages are, and it is known ahead."""
    is_bias = [stage.function for stage in stages] == ["add_bias"]
    return stages[0].tensors[0] if is_bias and stages[0].tensors[0].is_constant else None


def _place(stages: Sequence[Stage], function: str) -> int:
    return next((n for n, stage in enumerate(stages) if stage.function == function), len(stages))


class _Folding:
    """Of one norm. The GEMMs' nodes change in place, and `prepared` gets what they need."""

    def __init__(self, kernel: Compute, norm: Norm) -> None:
        self._kernel, self._norm, self._width = kernel, norm, norm.column.extent
        self.prepared: list[Compute] = []
        out, name = kernel.out, kernel.out.name.partition("@")[0]
        self._scaled = Value(f"{name}:scaled", out.shape, out.dtype, order=out.order)
        shape = (1 + (self._width + 31) // 32, out.numel // self._width, Index.of(2))
        self._statistics = Value(f"{name}:statistics", shape, torch.float32)
        self._statistics.order = contiguous(3)
        gamma = norm.gamma
        if (
            isinstance(gamma, Load)
            and gamma.at == (Index.of(norm.column),)
            and is_dense(gamma.value)
        ):
            self._gamma = gamma.value
        else:
            self._gamma = self._prepare(
                kernel, "gamma", self._width, lambda at: norm.at(gamma, at[0])
            )

    def _prepare(self, node: Compute, hint: str, length: Index, element: Element) -> Value:
        origin = node.lead or node.origins[0]
        made = per_column(f"{origin.name}:{hint}", length, torch.float32, element, [origin])
        self.prepared.append(made)
        return made.out

    def _gain(self) -> Value:
        def element(_: Sequence[Index]) -> Expr:
            column = loop("r", self._width)
            largest = fold("max", [column], apply("abs", self._gamma[[column]]))
            return 0.5 / apply("maximum", largest, MIN_GAMMA)

        return self._prepare(self._kernel, "gain", Index.of(1), element)

    def _centred(self, node: Compute, bias: Value) -> Value:
        def element(at: Sequence[Index]) -> Expr:
            column = loop("r", self._width)
            return bias[at] - fold("sum", [column], bias[[column]]) / self._width.example

        return self._prepare(node, "centred_bias", self._width, element)

    def produce(self, node: Compute, gemm: TmaGemm, keeps_x: bool) -> None:
        norm, stages, residual = self._norm, [*gemm.stages], gemm.stage("add_residual")
        place = _place(stages, "add_residual" if residual else "add_normalised")
        bias, is_last = _bias(stages[:place][-1:]), place >= len(stages) - 1
        stages += [Stage("store_values", (norm.x,))] * keeps_x
        if norm.is_centred and residual:
            stages.append(Stage("subtract_offset", (*residual.tensors, *filter(None, [bias]))))
        elif norm.is_centred and bias and is_last and not keeps_x:
            stages[place - 1] = Stage("add_bias", (self._centred(node, bias),))
        gain = [self._gain()] if norm.x.dtype == torch.float16 else []
        kind = "Norm::layer" if norm.is_centred else "Norm::rms"
        stages.append(Stage("take_statistics", (self._statistics, norm.epsilon, *gain), (kind,)))
        node.body = with_gemm(node, stages=(*stages, Stage("scale_columns", (self._gamma,))))
        node.out, node.also = self._scaled, (*[norm.x] * keeps_x, self._statistics)
        node.origins = tuple(dict.fromkeys((*node.origins, *self._kernel.origins)))

    def _shifted(self, node: Compute, bias: Value | None, length: Index, shift: Element) -> Stage:
        element: Element = (lambda at: shift(at) + bias[at]) if bias else shift
        return Stage("add_bias", (self._prepare(node, "shifted_bias", length, element),))

    def consume(self, node: Compute, gemm: TmaGemm) -> None:
        norm, stages, width = self._norm, [*gemm.stages], (self._width.example,)
        columns = total(weight.shape[0] for weight in gemm.weights)

        def times_weights(factor: Callable[[Index], Expr]) -> Element:
            k = loop("k", self._width)
            return lambda at: fold(
                "sum", [k], factor(k) * joined(gemm.weights, 0, [at[0], k], torch.float32)
            )

        if beta := norm.beta:
            bias, shift = _bias(stages[:1]), times_weights(lambda k: norm.at(beta, k))
            stages[: bool(bias)] = [self._shifted(node, bias, columns, shift)]
        finish = Stage("finish_rms_norm", (self._statistics,), width)
        if norm.is_centred:
            sums = times_weights(lambda k: self._gamma[[k]])
            arguments = (self._statistics, self._prepare(node, "weight_sums", columns, sums))
            finish = Stage("finish_layer_norm", arguments, width)
        assert isinstance(gemm.body, Load)
        node.body = with_gemm(node, body=self._scaled[gemm.body.at], stages=(finish, *stages))

    def add_as_residual(self, node: Compute, gemm: TmaGemm) -> None:
        norm, stages, place = self._norm, [*gemm.stages], _place(gemm.stages, "add_residual")
        stages[place] = Stage("add_normalised", (self._scaled, self._statistics, self._gamma))
        if beta := norm.beta:
            bias = _bias(stages[:place][-1:])
            shifted = self._shifted(node, bias, self._width, lambda at: norm.at(beta, at[0]))
            stages[place - bool(bias) : place] = [shifted]
        node.body = with_gemm(node, stages=tuple(stages))


def _uses(node: Node, value: Value) -> tuple[bool, bool] | None:
    """Whether a GEMM has `value` for its x, and for its residual. None for any other use."""
    gemm = gemm_of(node)
    if gemm is None or not isinstance(node, Compute):
        return None
    outside = expr.nodes(node.body, lambda part: not isinstance(part, TmaGemm))
    others = [part.value for part in outside if isinstance(part, Load)]
    residual = Stage("add_residual", (value,))
    others += (x for stage in gemm.stages if stage != residual for x in stage.tensors)
    is_fixed = all(weight.is_constant for weight in gemm.weights)
    is_alike = residual not in gemm.stages or gemm.extent[2] == value.shape[-1]
    if value in others or not (is_fixed and is_alike):
        return None
    return gemm.left is value, residual in gemm.stages


def fold_norms(graph: Graph, options: Options) -> None:
    if not (options.hopper_sms and options.folds_norms):
        return
    makers, users = graph.producers(), graph.users()
    viewed = viewed_in(graph)
    prepared: list[Node] = []
    for kernel in [*graph.nodes]:
        if not (isinstance(kernel, Compute) and (norm := norm_of(kernel))):
            continue
        (out,), maker = kernel.writes, makers.get(norm.x)
        if not (isinstance(maker, Compute) and isinstance(gemm := maker.body, TmaGemm)):
            continue
        is_plain = maker.out.offset(maker.at) == gemm.row * gemm.extent[2] + gemm.column
        has_rows = gemm.extent[2] == out.shape[-1] and gemm.extent[2].example >= MIN_WIDTH
        uses = [_uses(user, out) for user in users[out]]
        if not (is_own(out, viewed) and is_plain and has_rows and all(uses)):
            continue
        folding, is_seen = _Folding(kernel, norm), norm.x.role != "temp" or norm.x in viewed
        folding.produce(maker, gemm, is_seen or bool(norm.x.alias) or users[norm.x] != [kernel])
        for user, use in zip(users[out], uses, strict=True):
            for applies, change in zip(
                use or (), (folding.consume, folding.add_as_residual), strict=True
            ):
                if applies and isinstance(user, Compute) and (own := gemm_of(user)):
                    change(user, own)
        graph.nodes.remove(kernel)
        prepared += folding.prepared
    graph.nodes += prepared
    graph.nodes.sort(key=lambda node: not any(value.is_constant for value in node.writes))


def has_folded_norms(graph: Graph) -> bool:
    return any(gemm.stage("take_statistics") for gemm in map(gemm_of, graph.nodes) if gemm)
