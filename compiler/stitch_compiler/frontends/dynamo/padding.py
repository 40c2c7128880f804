"""Gives a growing axis spare room at its end, throughout a graph, without changing any result.

Each tensor that has the axis keeps its values in the live part. Most operators see to that by
themselves. Those that reduce over the axis get a mask, and any other is refused.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import sympy
import torch
from torch import fx

from stitch_compiler.errors import require
from stitch_compiler.frontends.dynamo.sizes import expression_of
from stitch_compiler.frontends.dynamo.views import is_written, tensors_of, value_of

_CASTS = {"to", "type_as", "float", "half", "bfloat16", "bool", "int", "long"}
_COPIES = _CASTS | {"contiguous", "clone", "detach"}
_POINTWISE = {"dropout", "masked_fill", "zeros_like", "ones_like", "full_like", "min", "max"}
_MOVES = {"transpose", "permute", "unsqueeze", "squeeze", "expand", "repeat", "repeat_interleave"}
_RESHAPES = {"reshape", "view", "flatten", "unflatten"}
_FILLS = {"ones", "zeros", "full", "new_ones", "new_zeros", "new_full"}
_DIM_PLACES = {"cat": 1, "concat": 1, "split": 2, "chunk": 2}
"""These join or part tensors along the axis that is their argument at this position."""


def operand(node: fx.Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def _set_operand(node: fx.Node, place: int, name: str, value: Any) -> None:
    if place < len(node.args):
        node.update_arg(place, value)
    else:
        node.update_kwarg(name, value)


def _is_pointwise(node: fx.Node, name: str) -> bool:
    if getattr(node.target, "__module__", None) == "_operator":
        return name not in ("getitem", "setitem", "matmul", "imatmul")
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return name in _COPIES | _POINTWISE or any(torch.Tag.pointwise in o.tags for o in overloads)


def _require(condition: object, node: fx.Node) -> None:
    require(condition, f"{node.name} would notice spare room")


class Padding:
    def __init__(
        self, graph: fx.Graph, length: Any, total: Any, buffers: Mapping[fx.Node, int]
    ) -> None:
        """The `buffers` have `length` elements before the call, and `total` after it."""
        self._graph, self._buffers, self._total = graph, buffers, expression_of(total)
        self.symbols: set[sympy.Symbol] = self._total.free_symbols
        (symbol,) = self.symbols
        _require((excess := self._total - symbol).is_Integer, next(iter(buffers)))
        self._capacity_size = total - int(excess)  # the symbol stands for the capacity from now on
        self._start = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(self._start):  # a mark, since any other node may be erased
            self._start = graph.call_function(tuple)
        self._capacity = self.extra_input("capacity", self._capacity_size)
        self._example = value_of(next(iter(buffers)))
        self.numbers: dict[sympy.Expr, fx.Node] = {}
        """The integers that depend on the length and serve as values. Each is an argument."""
        self._length, self._appended = self._number(length), int(total - length)
        self._zeroed: set[fx.Node] = set()
        """Those whose spare room holds zeros."""
        self._live, self._masked = cache(self._make_live), cache(self._make_masked)

    def is_length(self, value: object) -> bool:
        is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_symbolic and not self.symbols.isdisjoint(value.node.expr.free_symbols)  # type: ignore[attr-defined]

    def extra_input(self, name: str, value: Any) -> fx.Node:
        with self._graph.inserting_before(self._start):
            node = self._graph.placeholder(name)
        node.target, node.meta["example_value"] = node.name, value
        return node

    def _number(self, size: torch.SymInt) -> fx.Node:
        if (key := expression_of(size)) not in self.numbers:
            scalar = self._example.new_empty((), dtype=torch.int64)
            self.numbers[key] = self.extra_input("offset" if self.numbers else "length", scalar)
        return self.numbers[key]

    def _axes(self, node: object) -> list[int]:
        """Those of a tensor that are padded, counted from its last."""
        value = value_of(node) if isinstance(node, fx.Node) else None
        shape = value.shape if isinstance(value, torch.Tensor) else ()
        return [axis - len(shape) for axis, size in enumerate(shape) if self.is_length(size)]

    def _add(self, like: fx.Node | None, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """A new node, in the submodule of `like`."""
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self._graph.create_node(kind, target, args, kwargs)
        node.meta = dict(like.meta) if like else {}
        return node

    def _make_live(self, axis: int) -> fx.Node:
        """True in the live part of this axis."""
        with self._graph.inserting_before(self._start):
            places = self._add(None, torch.arange, self._capacity, device=self._example.device)
            end = self._add(None, operator.add, self._length, self._appended)
            live = self._add(None, operator.lt, places, end)
            return self._add(None, "view", live, *([1, -1] if axis == -1 else [-1, *[1] * ~axis]))

    def _make_masked(self, node: fx.Node, axis: int, fill: float) -> fx.Node:
        """With `fill` in its spare room. Layers that share the tensor share this too."""
        _require(not is_written(node) and value_of(node).ndim > 1, node)
        live, is_input = self._live(axis), node.op == "placeholder"
        with self._graph.inserting_before(self._start if is_input else node.next):
            if value_of(node).dtype is torch.bool:
                return self._add(node, operator.and_, node, live)
            return self._add(node, torch.where, live, node, fill)

    def _with_zeros(self, node: fx.Node, axis: int) -> fx.Node:
        return node if node in self._zeroed else self._masked(node, axis, 0)

    def _integer(self, node: fx.Node, is_value: bool) -> Any:
        """An integer operand by its formula, since the way to it may lead through the length."""
        value = value_of(node)
        if not self.is_length(value):
            if not isinstance(value, int | torch.SymInt) or node.op == "placeholder":
                return node
            fixed = isinstance(value, int) or expression_of(value).is_Integer
            return int(value) if fixed else self.extra_input("size", value)
        _require(isinstance(value, torch.SymInt), node)
        if is_value:
            return self._number(value)
        _require(expression_of(value) == self._total, node)
        return self._capacity

    def _settle_integers(self, node: fx.Node, are_values: bool = False) -> None:
        node.args, node.kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda each: self._integer(each, are_values)
        )

    def rewrite(self, inputs: Sequence[fx.Node], cats: Mapping[fx.Node, int]) -> dict[fx.Node, int]:
        """Returns the other inputs that must be padded, with their axes."""
        padded = {}
        for node in [*self._graph.nodes]:
            sizes = (n for tensor in tensors_of(node) for n in tensor.shape if self.is_length(n))
            if node in self._buffers:
                _require(len(self._axes(node)) == 1, node)
                continue
            _require(all(expression_of(size) == self._total for size in sizes), node)
            if node in cats:
                self._append(node, cats[node])
            elif node.op == "placeholder":
                if node in inputs and (axes := self._axes(node)):
                    _require(len(axes) == 1 and not is_written(node), node)
                    padded[node] = axes[0] % value_of(node).ndim
            elif node.op == "output":
                results = (n for n in node.all_input_nodes if n.op != "placeholder" or n in inputs)
                _require(not any(map(self._is_touched, results)), node)
                node.args = fx.map_arg(
                    node.args, lambda n: n if n.op == "placeholder" else self._integer(n, False)
                )
            elif tensors_of(node) or node.target is operator.setitem:
                self._rewrite(node)
        for node in reversed(self._graph.nodes):
            is_idle = not (node.users or tensors_of(node) or node.op == "output")
            if is_idle and any(map(self._is_touched, node.all_input_nodes)):
                self._graph.erase_node(node)
        self._graph.erase_node(self._start)
        return padded

    def _is_touched(self, node: fx.Node) -> bool:
        """Whether its value, or its shape, depends on the length."""
        value = value_of(node)
        parts = value if isinstance(value, tuple | list) else [value]
        shapes = (part.shape if isinstance(part, torch.Tensor) else [part] for part in parts)
        return any(self.is_length(size) for shape in shapes for size in shape)

    def _append(self, cat: fx.Node, axis: int) -> None:
        buffer, new = operand(cat, 0, "tensors")
        with self._graph.inserting_before(cat):
            steps = self._add(cat, torch.arange, self._appended, device=self._example.device)
            places = self._add(cat, operator.add, steps, self._length)
        for node in (steps, places):
            del node.meta["example_value"]
        cat.op, cat.target = "call_method", "index_copy_"
        cat.args, cat.kwargs = (buffer, axis, places, new), {}
        self._zeroed.add(cat)

    def _rewrite(self, node: fx.Node) -> None:
        touched = [each for each in node.all_input_nodes if self._is_touched(each)]
        if not (touched or self._is_touched(node)):
            return self._settle_integers(node)
        name = str(getattr(node.target, "__name__", node.target)).removesuffix("_")
        operands: tuple[Any, ...] = node.args
        source: Any = operands[0] if operands else None
        if name in _DIM_PLACES:
            return self._along_another_axis(node, touched, _DIM_PLACES[name])
        _require(torch.is_tensor(value_of(node)), node)
        axes = self._axes(node)
        if name == "arange":
            return self._arange(node)
        if _is_pointwise(node, name):
            self._pointwise(node, touched)
        elif name in _MOVES | _RESHAPES:
            self._move(node, source, is_reshape=name in _RESHAPES)
        elif name == "getitem":
            if torch.is_tensor(value_of(source)):
                self._index(node, source)
        elif name in _FILLS:
            value = operand(node, 1 + name.startswith("new"), "fill_value") if "full" in name else 0
            _require(value not in touched, node)
        elif name == "embedding":
            _require(touched == [source], node)
            node.update_arg(0, self._with_zeros(source, axes[0] + 1))
        elif name == "softmax":
            axis = operand(node, 1, "dim") % value_of(node).ndim - value_of(node).ndim
            if axis in axes:
                node.update_arg(0, self._masked(source, axis, -math.inf))
        elif name in ("matmul", "bmm"):
            _require(len(operands) == 2 and min(value_of(n).ndim for n in operands) > 1, node)
            if -1 in self._axes(source):
                node.args = tuple(map(self._with_zeros, operands, (-1, -2)))
        elif name == "scaled_dot_product_attention":
            self._attention(node)
        else:
            _require(name == "linear" and touched == [source], node)
        is_copy = name in _COPIES | _MOVES | _RESHAPES or (name == "getitem" and len(touched) == 1)
        if is_copy and source in self._zeroed and not is_written(node):
            self._zeroed.add(node)
        return self._settle_integers(node)

    def _along_another_axis(self, node: fx.Node, touched: list[fx.Node], place: int) -> None:
        dim = operand(node, place, "dim", node.kwargs.get("axis", 0))
        _require(isinstance(dim, int) and all(map(tensors_of, touched)), node)
        for each in touched:
            rank = value_of(each).ndim
            _require(dim % rank - rank not in self._axes(each), node)
        self._settle_integers(node)

    def _arange(self, node: fx.Node) -> None:
        _require(len(node.args) in (1, 2) and not {"start", "end", "step"} & {*node.kwargs}, node)
        if len(node.args) == 1:
            return self._settle_integers(node)
        _require(value_of(node).dtype is torch.int64, node)
        start = fx.map_arg(node.args[0], lambda each: self._integer(each, True))
        if not isinstance(count := value_of(node).shape[0], int):
            count = self._integer(self.extra_input("size", count), False)
        with self._graph.inserting_before(node):
            steps = self._add(node, torch.arange, count, **node.kwargs)
        node.target, node.args, node.kwargs = operator.add, (steps, start), {}
        return None

    def _pointwise(self, node: fx.Node, touched: list[fx.Node]) -> None:
        _require({*self._axes(node)} == {a for each in touched for a in self._axes(each)}, node)
        if not all(map(tensors_of, touched)):  # as a tensor, an integer would be promoted otherwise
            tensors = [t for each in (node, *node.all_input_nodes) for t in tensors_of(each)]
            _require(all(t.dtype in (torch.int64, torch.bool) for t in tensors), node)
            _require(getattr(node.target, "__module__", None) == "_operator", node)
            self._settle_integers(node, are_values=True)

    def _move(self, node: fx.Node, source: Any, is_reshape: bool) -> None:
        before, after = self._axes(source), self._axes(node)
        _require(len(before) == len(after), node)
        for old, new in zip(before, after, strict=True) if is_reshape else ():
            counts = (math.prod(value_of(n).shape[:a]) for n, a in ((source, old), (node, new)))
            _require(len({*map(expression_of, counts)}) == 1, node)

    def _index(self, node: fx.Node, source: Any) -> None:
        """A slice may only keep the axis whole, and an index is kept within the live part."""
        key = node.args[1]
        parts = [*key] if isinstance(key, tuple) else [key]
        axis, rank = -value_of(source).ndim, sum(p is not None and p is not ... for p in parts)
        for place, part in enumerate(parts):
            is_padded = axis in self._axes(source)
            if part is None or part is ...:
                axis += (value_of(source).ndim - rank) * (part is ...)
                continue
            if isinstance(part, slice):
                stop = value_of(part.stop) if isinstance(part.stop, fx.Node) else part.stop
                is_whole = stop is None or self.is_length(stop)
                is_whole &= part.start in (None, 0) and part.step in (None, 1)
                _require(is_whole if is_padded else not self.is_length(stop), node)
            elif isinstance(part, fx.Node) and tensors_of(part):
                _require(value_of(part).dtype in (torch.int64, torch.int32), node)
                for own in self._axes(part):
                    part = self._masked(part, own, 0)
                parts[place] = self._from_the_start(node, part) if is_padded else part
            else:
                _require(not is_padded and not isinstance(part, list | tuple | bool), node)
                _require(not (isinstance(part, fx.Node) and self._is_touched(part)), node)
            axis += 1
        node.update_arg(1, tuple(parts))

    def _from_the_start(self, node: fx.Node, index: fx.Node) -> fx.Node:
        """A negative index counts from the end of the live part."""
        with self._graph.inserting_before(node):
            end = self._add(index, operator.add, self._length, self._appended)
            is_negative = self._add(index, operator.lt, index, 0)
            wrapped = self._add(index, operator.add, index, end)
            made = self._add(index, torch.where, is_negative, wrapped, index)
        for each in (end, is_negative, wrapped, made):
            each.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
        return made

    def _attention(self, node: fx.Node) -> None:
        query, *pair = (operand(node, n, name) for n, name in enumerate(("query", "key", "value")))
        is_plain = not (operand(node, 4, "dropout_p") or operand(node, 5, "is_causal"))
        _require(is_plain and [*map(self._axes, (query, *pair))] == [[], [-2], [-2]], node)
        _set_operand(node, 1, "key", self._with_zeros(pair[0], -2))
        _set_operand(node, 2, "value", self._with_zeros(pair[1], -2))
        if (mask := operand(node, 3, "attn_mask")) is None:
            mask = self._live(-1)
        else:
            is_bool = value_of(mask).dtype is torch.bool
            mask = self._masked(mask, -1, 0 if is_bool else -math.inf)
        _set_operand(node, 3, "attn_mask", mask)

    def resize(self, inputs: Mapping[fx.Node, int]) -> None:
        """Give these inputs the capacity along these axes."""
        for node, axis in inputs.items():
            shape = [*value_of(node).shape]
            shape[axis] = self._capacity_size
            node.meta["example_value"] = value_of(node).new_empty(shape)
