"""Writes the comment above a kernel: what it computes, and its tensors' shapes."""

import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stitch_compiler.emit import cpp
from stitch_compiler.emit.axes import Axes
from stitch_compiler.emit.cpp import AND, ATOM, UNARY, Code, Indices, Names, function
from stitch_compiler.emit.idioms import STATISTICS, local_name, shift_of, silu_argument, unrounded
from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Attention, Contraction, DirectConv, Pack, contractions
from stitch_compiler.ir.decode_attention import Append
from stitch_compiler.ir.expanded import ExpandedDepthwise
from stitch_compiler.ir.experts import GroupedGemm
from stitch_compiler.ir.expr import Const, Expr, Guard, IndexValue, Load, Op, Reduce, Store
from stitch_compiler.ir.gemv import Gemv, Matrix
from stitch_compiler.ir.graph import (
    Compute,
    Value,
    channels_last,
    contiguous,
    dense_strides,
    same_strides,
)
from stitch_compiler.ir.in_place import InPlace
from stitch_compiler.ir.index import ZERO, Index, product
from stitch_compiler.ir.quantised import WithScale
from stitch_compiler.ir.stem import StemConv
from stitch_compiler.ir.tma_gemm import JoinedConv, TmaConv, TmaGemm
from stitch_compiler.scheduling.accesses import slowest_first

LONG = 60
MAX_LINES = 12


class _Plain(Indices):
    """As in mathematics, where nothing overflows."""

    def split(self, index: Index) -> tuple[Index, Index]:
        return Index({}), index

    def named(self, index: Index, axes: Axes) -> Code:
        """With the lengths of its own loops by name: `head * HEAD_DIM + d`."""
        code = self.code(index)
        for loop in sorted(index.variables, key=lambda var: var.serial):
            if index.step(loop) == 1 and loop.extent.constant:
                text = re.sub(rf"\* {loop.extent}\b", f"* {axes.length(loop).code.text}", code.text)
                code = Code(text, code.precedence)
        return code


def _packed_at(group: Index, column: Index, k: Reduce) -> tuple[Index, ...]:
    """A packed operand's position, as if it were an ordinary tensor."""
    groups = slowest_first(group.variables, group)
    return (*map(Index.of, groups), column, *map(Index.of, k.over))


def _is_mean(total: Expr, count: Expr) -> bool:
    if not (isinstance(total, Reduce) and total.op == "sum" and not isinstance(total, Contraction)):
        return False
    return count is expr.number(product(var.extent for var in total.over)).to(count.dtype)


def _without_shift(node: Expr) -> Expr:
    """A mean that is taken from the row's first element is just the mean."""
    match node:
        case Op("add", (first, Op("div", (Reduce() as total, count)))):
            if shift_of(total) is first and _is_mean(total, count):
                return replace(total, body=total.body.children[0]) / count
    return node


class _Formula:
    """In exact arithmetic, so without roundings. `sum_k(...)` is the sum over `k`."""

    def __init__(self, node: Compute, axes: Axes) -> None:
        self._axes, self._indices = axes, _Plain({**axes.sizes, **axes.loops})
        self._names = Names([*axes.tensors.values(), *axes.loops.values()])
        self._codes: dict[Expr, Code] = {}
        self._defined: dict[str, str] = {}
        body = expr.rewrite(node.body, _without_shift)
        self._is_elementwise = not node.scan and all(
            part is part.value.broadcast(node.at)
            if isinstance(part, Load) and part.value.rank <= node.out.rank
            else isinstance(part, Op | Const)
            for part in expr.nodes(body)
        )
        appends = (part for part in expr.nodes(body) if isinstance(part, Append))
        results = [self._store(a.body, a.target) for a in appends if isinstance(a.body, Store)]
        if isinstance(body, WithScale):
            scale = self._element(body.target.value, body.target.at)
            results.append(f"{scale} = {self._write(body.scale).text}")
            body = expr.swap(body.codes, body.scale, body.target)
        if isinstance(body, Store):
            results.append(self._store(body, node.out[node.at]))
        else:
            result, at = self._write(body).text, node.at
            if node.scan:
                result = f"running_{node.scan[0]}_{self._position([at[node.scan[1]]])}({result})"
            if isinstance(body, Pack):
                at = _packed_at(at[0], at[2], body)
            results.append(f"{self._element(node.out, at)} = {result}")
        self.lines = [*(f"{name} = {text}" for text, name in self._defined.items()), *results]

    def _write(self, body: Expr) -> Code:
        """Parts that are shared, long or well known get a line of their own."""
        parts = list(expr.nodes(body))
        operands = {part: self._operands(part) for part in parts}
        reached = {body}
        for part in reversed(parts):
            reached.update(operands[part] if part in reached else ())
        scores = [unrounded(part.body) for part in parts if isinstance(part, Attention)]
        uses = Counter(operand for part in reached for operand in operands[part])
        for part in filter(reached.__contains__, parts):
            code = self._code(part)
            is_shared = uses[part] > 1 or local_name(part) in STATISTICS
            is_element = isinstance(part.inside if isinstance(part, Guard) else part, Load)
            is_long = len(code.text) > LONG and not (is_element and code.precedence == ATOM)
            is_named = (is_shared and part.children) or is_long or part in scores
            if is_named and part is not unrounded(body) and part is unrounded(part):
                code = self._define("score" if part in scores else local_name(part), code)
            self._codes[part] = code
        return self._codes[body]

    @staticmethod
    def _operands(node: Expr) -> list[Expr]:
        if isinstance(node, Contraction):
            return [node.body]
        if isinstance(node, Op) and node.name == "div" and _is_mean(*node.args):
            return [*node.args[0].children]
        argument = silu_argument(node) if node is unrounded(node) else None
        return [argument] if argument else list(dict.fromkeys(node.children))

    def _define(self, wanted: str, code: Code) -> Code:
        if code.text not in self._defined:
            self._defined[code.text] = self._names.new(wanted)
        return Code(self._defined[code.text])

    def _position(self, at: Sequence[Index]) -> str:
        return ", ".join(self._indices.named(index, self._axes).text for index in at)

    def _element(self, value: Value, at: Sequence[Index]) -> str:
        name = self._axes.tensors[value]
        return name if self._is_elementwise or not at else f"{name}[{self._position(at)}]"

    def _over(self, name: str, node: Reduce, body: str) -> Code:
        loops = ",".join(self._axes.loops[var] for var in node.over)
        return Code(f"{name}_{{{loops}}}({body})" if "," in loops else f"{name}_{loops}({body})")

    def _code(self, node: Expr) -> Code:
        args = [self._codes.get(child, Code("")) for child in node.children]
        match node:
            case _ if node is not unrounded(node):
                return args[0]
            case Const(value):
                text = str(value).lower() if isinstance(value, int) else f"{value:.7g}"
                return Code(text, UNARY if text[0] == "-" else ATOM)
            case IndexValue(index):
                return self._indices.code(index)
            case Load(value, at, picked=picked) if picked:
                picks = dict(zip(picked, args, strict=True))
                texts = (picks.get(d, self._indices.code(i)).text for d, i in enumerate(at))
                return Code(f"{self._axes.tensors[value]}[{', '.join(texts)}]")
            case Load(value, at):
                return Code(self._element(value, at))
            case Guard(_, Load(), Const(0)):
                return Code(f"padded({args[0].text})")
            case Guard(tests):
                condition = Code(" && ".join(map(self._indices.test, tests)), AND)
                return function("where", [condition, *args])
            case Contraction():
                return self._contraction(node, args[0])
            case Pack() | Store():
                return args[0]
            case Reduce(op):
                return self._over(op, node, args[0].text)
        assert isinstance(node, Op)
        return self._operation(node, args)

    def _operation(self, node: Op, args: list[Code]) -> Code:
        match node:
            case _ if argument := silu_argument(node):
                return Code(f"silu({self._codes[argument].text})")
            case Op("checked" | "wrapped" | "cast") if node.dtype.itemsize == 8:
                return args[0]
            case Op("mul", (a, b)) if a is b:
                return Code(f"{args[0].at(ATOM)}^2", UNARY)
            case Op("div", (Reduce() as total, count)) if _is_mean(total, count):
                return self._over("mean", total, self._codes[total.body].text)
        return function(cpp.C_TYPES[node.dtype] if node.name == "cast" else node.name, args)

    def _linear(self, node: TmaGemm, left: Code) -> Code:
        """Several projections are written as one, of their concatenated weights."""

        def name(weight: Value) -> str:
            if not (node.loop == "Decoding" and weight.encoding):
                return self._axes.tensors[weight]
            parts = dict.fromkeys(part.first.value for part in weight.encoding.parts)
            return f"decoded({', '.join(self._axes.tensors[part] for part in parts)})"

        names, position = [*map(name, node.weights)], [node.column, *map(Index.of, node.over)]
        whole = f"cat({', '.join(names)})" if len(names) > 1 else names[0]
        weight = f"{whole if node.half is None else names[node.half]}[{self._position(position)}]"
        code = self._over("sum", node, function("mul", [left, Code(weight)]).text)
        for stage in node.stages:
            tensors = [self._axes.tensors[tensor] for tensor in stage.tensors]
            if stage.function in ("add_bias", "add_residual"):
                assert isinstance(node.body, Load)
                rows = (node.row,) if isinstance(node, TmaConv) else node.body.at[:-1]
                rows = rows if stage.function == "add_residual" else ()
                at = self._position([*rows, node.column + (node.half or 0) * node.extent[2]])
                code = function("add", [code, Code(f"{tensors[0]}[{at}]")])
            elif stage.function in ("scale_values", "scale_columns"):
                at = self._position([node.column if stage.function == "scale_columns" else ZERO])
                code = function("mul", [code, Code(f"{tensors[0]}[{at}]")])
            elif stage.function != "prefetch_columns":
                code = Code(f"{stage.function}({', '.join([code.text, *tensors])})")
        return code

    def _weight(self, node: Gemv) -> Code:
        """As [n, k], whatever the format."""

        def tensor(first: Load) -> str:
            picks = "".join(f"[{self._write(pick).text}]" for pick in first.picks)
            return self._axes.tensors[first.value] + picks

        def matrix(of: Matrix) -> str:
            parts = ", ".join(dict.fromkeys(map(tensor, of.tensors)))
            return f"decoded({parts})" if of.format.startswith("Quantised") else parts

        names = [*map(matrix, node.matrices)]
        whole = f"cat({', '.join(names)})" if len(names) > 1 else names[0]
        at = [node.column + node.matrices[0].first, *map(Index.of, node.over)]
        return Code(f"{whole}[{self._position(at)}]")

    def _store(self, store: Store, target: Load) -> str:
        value = self._write(store).text
        place = self._code(replace(target, picked=store.picked, picks=store.picks)).text
        return f"{place} = {value}" + (
            f", where {self._codes[store.when].text}" if store.when else ""
        )

    def _stem(self, node: StemConv, image: Code) -> Code:
        geometry = node.geometry
        taps, pool = ("x".join(str(w.taps) for w in own) for own in (geometry.conv, geometry.pool))
        filters = self._element(node.right.value, node.scale.at)
        conv = self._define("conv", Code(f"conv_{taps}({image.text}, {filters})"))
        scale, shift = (self._code(vector).text for vector in (node.scale, node.shift))
        return Code(f"max_pool_{pool}({conv.text} * {scale} + {shift})")

    def _contraction(self, node: Contraction, left: Code) -> Code:
        if isinstance(node, JoinedConv):
            windows = ", ".join(f"window({self._axes.tensors[x]})" for x in node.images)
            left = Code(f"cat({windows})[{self._position([node.row, *map(Index.of, node.over)])}]")
        if isinstance(node, TmaGemm):
            return self._linear(node, left)
        if isinstance(node, StemConv):
            return self._stem(node, left)
        if isinstance(node, ExpandedDepthwise):
            taps = "x".join(str(window.taps) for window in node.windows)
            filters = self._element(node.right.value, node.right.at[-1:])
            return Code(f"depthwise_{taps}({left.text}, {filters})")
        if isinstance(node, Gemv):
            return self._over("sum", node, function("mul", [left, self._weight(node)]).text)
        if isinstance(node, GroupedGemm):
            expert = f"expert_of({self._position([node.row])})"
            element = f"[{expert}, {self._position(node.right.at[1:])}]"
            weight = Code(self._axes.tensors[node.right.value] + element)
            return self._over("sum", node, function("mul", [left, weight]).text)
        group, _, column = node.position
        at = node.right.at if isinstance(node, InPlace) else _packed_at(group, column, node)
        if isinstance(node, DirectConv):
            taps, pool = ("x".join(map(str, n)) for n in (node.geometry.taps, node.geometry.pool))
            filters = self._element(node.right.value, at[: -len(node.over)])
            text = f"conv_{taps}({left.text}, {filters})"
            return Code(f"max_pool_{pool}({text})" if max(node.geometry.pool) > 1 else text)
        if isinstance(node, Attention):
            left = left if node.weights == "scores" else self._over("softmax", node, left.text)
        term = function("mul", [left, Code(self._element(node.right.value, at))])
        return self._over("sum", node, term.text) if node.over else term


def _layout(value: Value) -> str:
    for order, words in ((contiguous, ""), (channels_last, " channels last")):
        is_possible = order is contiguous or value.rank > 3
        if is_possible and same_strides(
            value.shape, value.strides, dense_strides(value.shape, order(value.rank))
        ):
            return words
    return " broadcast" if 0 in value.strides else " strided"


def _shapes(node: Compute, axes: Axes) -> list[str]:
    gemms = (x for x in contractions(node.body) if not isinstance(x, InPlace | ExpandedDepthwise))
    packed = {gemm.right.value for gemm in gemms}
    packed.update([node.out] * isinstance(node.body, Pack))
    alike: dict[str, list[str]] = {}
    for value, name in axes.tensors.items():
        dims = ", ".join(axes.dim(value, dim).code.text for dim in range(value.rank))
        shape = "in tensor-core order" if value in packed else f"[{dims}]{_layout(value)}"
        alike.setdefault(shape, []).append(name)
    return [f"{', '.join(names)}: {shape}" for shape, names in alike.items()]


def formula(node: Compute, axes: Axes, operators: Sequence[str]) -> list[str]:
    """The comment's lines. A formula that is too long to help gives way to PyTorch's operators."""
    lines = [part for line in _Formula(node, axes).lines for part in cpp.wrap(line, "// ")]
    if len(lines) > MAX_LINES * len(node.writes):
        summary = f"{axes.tensors[node.out]} is the result of {', '.join(operators)}, fused."
        lines = textwrap.wrap(summary, 100, initial_indent="// ", subsequent_indent="// ")
    rows = [""]
    for shape in _shapes(node, axes):
        if rows[-1] and len(rows[-1]) + len(shape) > 90:
            rows.append("")
        rows[-1] += f"   {shape}"
    return [*lines, *(f"//{row}" for row in rows)]
