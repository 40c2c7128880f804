"""Turns a tensor that grows with each call, as a key-value cache does, into a buffer with room.

`cat([keys, new])` would copy the cache, and give each token sizes of its own. Here it becomes a
store at `length`, which is an argument on the device, into a buffer whose capacity is a run-time
size that seldom changes. Whatever had the cache's new length has that capacity: see `padding.py`.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx.experimental.symbolic_shapes import TrackedFake

from stitch_compiler.errors import UnsupportedError
from stitch_compiler.frontends.dynamo.padding import Padding, operand
from stitch_compiler.frontends.dynamo.sizes import expression_of, reader
from stitch_compiler.frontends.dynamo.views import is_written, tensors_of, value_of

Reader = Callable[[Sequence[Any], int], tuple[int, ...]]
"""Takes a call's inputs, and by how much the length has grown since."""


@dataclass(frozen=True)
class Growth:
    """Inputs are given by their positions among those of Dynamo's graph, with the axis that grows.

    After those inputs, the module's arguments count `numbers` as tensors, and `finish` takes the
    grown tensors and then `integers`.
    """

    buffers: dict[int, int]
    """Those that the module appends to, and needs with zeros after their ends."""
    padded: dict[int, int]
    """Those that already have the new length, as a mask does. It only reads them."""
    others: list[int]
    """The rest, but for integers that follow from the length."""
    appended: int
    numbers: Reader
    """The first is the length before the call."""
    integers: Reader
    holds: Reader
    """All true if the graph would hold at that length, and `integers` keep in step with it."""


@dataclass(frozen=True)
class Rewritten:
    growth: Growth
    graph: fx.Graph
    inputs: list[fx.Node]
    """Those of Dynamo's graph."""
    kept: list[fx.Node]
    """Those of them that are not the length."""
    numbers: list[fx.Node]
    given: list[fx.Node]
    """The further inputs of `finish`."""
    lengths: set[sympy.Symbol]
    """What Dynamo requires of these is no longer about any size."""


def _axis(cat: fx.Node) -> int:
    return int(operand(cat, 1, "dim", cat.kwargs.get("axis", 0)) % value_of(cat).ndim)


def _shape(node: fx.Node) -> list[sympy.Expr]:
    return [expression_of(size) for size in value_of(node).shape]


def _appended_to(result: fx.Node) -> fx.Node | None:
    """The `cat` of an input and something of a fixed length, if `result` is all of one."""
    cat = result
    while cat.target is operator.getitem and torch.is_tensor(value_of(cat.all_input_nodes[0])):
        base = cat.all_input_nodes[0]
        if any(map(tensors_of, cat.all_input_nodes[1:])):
            return None
        if _shape(cat) != _shape(base):  # as of a sliding window, once it is full
            return None
        cat = base
    if cat.target not in (torch.cat, torch.concat) or len(parts := operand(cat, 0, "tensors")) != 2:
        return None
    old, new = map(value_of, parts)
    is_alike = old.ndim == new.ndim and (old.dtype, old.device) == (new.dtype, new.device)
    if parts[0].op != "placeholder" or not is_alike or is_written(cat) or is_written(parts[0]):
        return None
    before, added = (_shape(part)[_axis(cat)] for part in parts)
    readers = [user for user in parts[0].users if tensors_of(user) or user.op == "output"]
    grows = len(before.free_symbols) == 1 and added.is_Integer and parts[1] is not parts[0]
    return cat if grows and readers == [cat] else None


def _tie_sizes(total: Any, inputs: Sequence[fx.Node]) -> None:
    """Equate it with the sizes that are equal now, and are guarded to be no less, as a mask's."""
    environment, every = total.node.shape_env, (t.shape for n in inputs for t in tensors_of(n))
    sizes: dict[sympy.Expr, Any]
    sizes = {expression_of(n): n for shape in every for n in shape if expression_of(n).is_Symbol}
    examples = {symbol: sympy.Integer(size.node.hint) for symbol, size in sizes.items()}
    tests = [environment.replace(guard.expr) for guard in environment.guards]
    for symbol, size in sizes.items():
        less = examples | {symbol: examples[symbol] - 1}
        if size.node.hint == total.node.hint and sympy.false in (t.xreplace(less) for t in tests):
            bool(size == total)


def _guard_only_sizes(inputs: Sequence[fx.Node]) -> None:
    """The next call brings views of the buffers, and must not be traced again for their strides."""
    fakes = {id(value_of(node)) for node in inputs}
    tracked = value_of(inputs[0]).fake_mode.shape_env.tracked_fakes
    for entry in [entry for entry in tracked if id(entry.fake) in fakes]:
        place = next(n for n, other in enumerate(tracked) if other is entry)
        tracked[place : place + 1] = [
            TrackedFake(size, TensorPropertySource(entry.source, TensorProperty.SIZE, axis), None)
            for axis, size in enumerate(entry.fake.shape)
            if isinstance(size, torch.SymInt)
        ]


def _holds(inputs: Sequence[fx.Node], length: torch.SymInt, integers: list[sympy.Expr]) -> Reader:
    environment, (symbol,) = length.node.shape_env, expression_of(length).free_symbols
    tests = {environment.replace(guard.expr) for guard in environment.guards}
    tests = {test for test in tests if symbol in test.free_symbols}
    if (greatest := environment.var_to_range[symbol].upper).is_Integer:
        tests.add(symbol <= greatest)
    if all(symbol not in (each - symbol).free_symbols for each in integers):
        with suppress(UnsupportedError):
            return reader(inputs, sorted(tests, key=str), symbol)
    return reader(inputs, [sympy.false], symbol)


def with_buffers(original: fx.Graph) -> Rewritten | None:
    """None if nothing grows, or if an operator that reads it would notice the spare room."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(original, {}))
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    found = {result: _appended_to(result) for result in output.all_input_nodes}
    cats = {result: cat for result, cat in found.items() if cat}
    totals = {_shape(cat)[_axis(cat)] for cat in cats.values()}
    olds = {operand(cat, 0, "tensors")[0]: _axis(cat) for cat in cats.values()}
    lengths = {_shape(old)[axis] for old, axis in olds.items()}
    if not len(totals) == len(lengths) == 1 or len(olds) != len(cats):
        return None
    first, axis = next(iter(olds.items()))
    length, total = value_of(first).shape[axis], value_of(next(iter(cats))).shape[axis]
    _tie_sizes(total, inputs)
    try:
        padding = Padding(graph, length, total, olds)
        integers = [node for node in output.all_input_nodes if padding.is_length(value_of(node))]
        given = [padding.extra_input("result", value_of(node)) for node in (*cats, *integers)]
        for result, stand_in in zip((*cats, *integers), given, strict=True):
            output.replace_input_with(result, stand_in)
        for node in reversed(graph.nodes):
            if node.target is operator.getitem and not node.users:
                graph.erase_node(node)
        padded = padding.rewrite(inputs, {cat: _axis(cat) for cat in cats.values()})
        fixed = [node for node in inputs if not padding.is_length(value_of(node))]
        (symbol,), formulas = padding.symbols, [expression_of(value_of(n)) for n in integers]
        growth = Growth(
            {inputs.index(old): axis for old, axis in olds.items()},
            {inputs.index(node): axis for node, axis in padded.items()},
            [inputs.index(node) for node in fixed if node not in olds and node not in padded],
            int(total - length),
            reader(inputs, [*padding.numbers], symbol),
            reader(inputs, formulas, symbol),
            _holds(inputs, length, formulas),
        )
    except UnsupportedError:
        return None
    _guard_only_sizes([*olds])
    padding.resize(olds | padded)
    numbers = [*padding.numbers.values()]
    return Rewritten(growth, graph, inputs, fixed, numbers, given, padding.symbols)
