"""The arguments of a graph of Dynamo's, and the run-time sizes that they carry."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.printers import PythonPrinter

from stitch_compiler.errors import CaptureError, UnsupportedError
from stitch_compiler.frontends.dynamo.views import is_written, value_of

Varies = Callable[[str, int, bool], bool]
"""Whether an integer input is to be left open, from its name, its value, and if an axis has it."""

_GROWTHS = (9, 16, 32, 1)
"""Tried in turn, since a size may have to stay a multiple of something."""
_WAY = re.compile(r"^[LG]_(kw)?(args_(?=\D))?")


def expression_of(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _shape(value: Any) -> list[Any]:
    return [value, 0] if isinstance(value, torch.SymInt) else list(value.shape)


def _example(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def idle_strides(inputs: Sequence[fx.Node]) -> set[str]:
    """The integers that only say how a view lies in memory. One program takes any such layout."""
    tensors = [value for value in map(value_of, inputs) if torch.is_tensor(value)]
    strided = (tensor for tensor in tensors if tensor.layout is torch.strided)
    layouts = {expression_of(n) for t in strided for n in (*t.stride(), t.storage_offset())}
    layouts -= {s for t in tensors for n in t.shape for s in expression_of(n).free_symbols}
    integers = (node for node in inputs if isinstance(value_of(node), torch.SymInt))
    return {n.name for n in integers if not n.users and expression_of(value_of(n)) in layouts}


def share_sizes(inputs: Sequence[fx.Node], varies: Varies) -> None:
    """Have Dynamo guard that tensors of one shape keep one shape, as the layers of a cache do.

    Otherwise each would bring sizes of its own. Each comparison here is such a guard.
    """
    sizes = (size for value in map(value_of, inputs) for size in _shape(value))
    if any(isinstance(size, torch.SymInt) and size.node.hint is None for size in sizes):
        raise CaptureError("a size depends on a tensor's values")
    alike: dict[tuple[int, ...], list[Any]] = {}
    lengths: dict[int, Any] = {}
    for shape in (_shape(value) for value in map(value_of, inputs) if torch.is_tensor(value)):
        for size, first in zip(
            shape, alike.setdefault((*map(_example, shape),), shape), strict=True
        ):
            if expression_of(size).is_Symbol and expression_of(first).is_Symbol:
                bool(size == first)
        lengths |= {_example(size): size for size in shape[1:] if expression_of(size).is_Symbol}
    axes = {s for shape in alike.values() for n in shape for s in expression_of(n).free_symbols}
    for node in inputs:
        if not isinstance(number := value_of(node), torch.SymInt):
            continue
        example, symbols = _example(number), expression_of(number).free_symbols
        is_tied = bool(symbols) and symbols <= axes
        is_open = varies(str(node.target), example, is_tied or example in lengths)
        if is_tied:
            continue
        if is_open and symbols and number >= 2:  # as every open size is
            bool(number == lengths.setdefault(example, number))
        else:
            int(number)


def reader(
    inputs: Sequence[fx.Node], wanted: Sequence[sympy.Basic], growing: sympy.Symbol | None = None
) -> Callable[..., tuple[int, ...]]:
    """A function that works these sizes out from a call's inputs.

    If one is `growing`, it also takes by how much that has grown since.
    """
    ways: dict[sympy.Expr, str] = {}
    for place, value in enumerate(map(value_of, inputs)):
        for axis, size in enumerate(map(expression_of, _shape(value))):
            way = f"inputs[{place}]" + f".shape[{axis}]" * torch.is_tensor(value)
            if len(size.free_symbols) == 1 and (excess := size - min(size.free_symbols)).is_Integer:
                ways.setdefault(size - excess, f"({way} - {excess})")
    if not all(size.free_symbols <= ways.keys() for size in wanted):
        raise UnsupportedError("a size is no axis of an input")
    if growing in ways:
        ways[growing] = f"({ways[growing]} + grown)"
    names = {symbol: sympy.Symbol(way, integer=True) for symbol, way in ways.items()}
    texts = (f"{PythonPrinter().doprint(size.xreplace(names))}, " for size in wanted)
    text = f"lambda inputs{', grown' * (growing is not None)}: ({''.join(texts)})"
    function: Callable[..., Any] = eval(text, {"math": math, "torch": torch})
    return function


class Sizes:
    def __init__(self, inputs: Sequence[fx.Node], free: Collection[sympy.Symbol] = ()) -> None:
        """`inputs` are those that are no weights. Dynamo's guards say nothing of `free` sizes."""
        values = list(map(value_of, inputs))
        open_sizes = [n for value in values for n in _shape(value) if isinstance(n, torch.SymInt)]
        self._free = free
        self.arguments: dict[fx.Node, str] = {}
        """The tensors, and then the integers that are not among their sizes, with their names."""
        self._places: dict[sympy.Expr, tuple[fx.Node, int]] = {}
        for node in sorted(inputs, key=lambda node: isinstance(value_of(node), torch.SymInt)):
            value = value_of(node)
            if isinstance(value, torch.Tensor) or (
                expression_of(value).is_Symbol and expression_of(value) not in self._places
            ):
                self.arguments[node] = self._name(node)
                for axis, size in enumerate(map(expression_of, _shape(value))):
                    if size.is_Symbol:
                        self._places.setdefault(size, (node, axis))
        self.names = {symbol: f"size_{n}" for n, symbol in enumerate(self._places)}
        self._tests = self._guards(open_sizes[0].node.shape_env) if open_sizes else []

    def _name(self, node: fx.Node) -> str:
        """It ends with an underscore, as no name of Python's or of an operator's result does."""
        name = _WAY.sub("", str(node.target)).strip("_").lower() + "_"
        is_usable = isinstance(value_of(node), torch.Tensor) and name.isidentifier()
        if is_usable and name not in self.arguments.values():
            return name
        return f"argument_{len(self.arguments)}_"

    def _guards(self, environment: Any) -> list[sympy.Basic]:
        """What Dynamo requires of the sizes. A trial at others could index out of range."""
        tests = [symbol >= 2 for symbol in self._places]
        for guard in environment.guards:
            test = environment.replace(guard.expr)
            if test.free_symbols and test.free_symbols <= self._places.keys() - self._free:
                tests.append(test)
        return list(dict.fromkeys(tests))

    def python(self, size: Any) -> str:
        expression = size if isinstance(size, sympy.Basic) else expression_of(size)
        if not expression.free_symbols <= self.names.keys():
            raise CaptureError(f"the size {expression} is no axis of an argument")
        names = {symbol: sympy.Symbol(name, integer=True) for symbol, name in self.names.items()}
        return str(PythonPrinter().doprint(expression.xreplace(names)))

    def prologue(self) -> list[str]:
        """Statements that read the sizes, and check them."""
        lines = [
            f"{self.names[symbol]} = {self.arguments[node]}.shape[{axis}]"
            for symbol, (node, axis) in self._places.items()
        ]
        lines += [f"assert {self.python(test)}" for test in self._tests]
        for node, name in self.arguments.items():
            shape = _shape(value_of(node))
            for axis, size in enumerate(shape):
                if not expression_of(size).is_Atom:  # a program's axis is no formula of sizes
                    lines.append(f"{name} = {name}.{self._cut(node, axis, size)}")
            lines.append(f"assert [*{name}.shape] == [{', '.join(map(self.python, shape))}]")
        return lines

    def _cut(self, node: fx.Node, axis: int, size: Any) -> str:
        """Not a view if it can be helped: export would equate the sizes, to tell if it is dense."""
        if is_written(node):
            return f"narrow({axis}, 0, {self.python(size)})"
        device = f"{self.arguments[node]}.device"
        return f"index_select({axis}, torch.arange({self.python(size)}, device={device}))"

    def open_axes(self) -> list[str]:
        return [
            f"{name}:{axis}"
            for node, name in self.arguments.items()
            for axis, size in enumerate(_shape(value_of(node)))
            if expression_of(size).free_symbols
        ]

    def longer_shapes(self) -> list[list[int]] | None:
        """All sizes grow alike, which keeps a mask as long as its cache, and an index in range."""
        examples = {s: _example(_shape(value_of(n))[d]) for s, (n, d) in self._places.items()}
        for growth in _GROWTHS if examples else ():
            sizes = {symbol: sympy.Integer(size + growth) for symbol, size in examples.items()}
            if all(test.xreplace(sizes) for test in self._tests):
                shapes = (_shape(value_of(node)) for node in self.arguments)
                return [
                    [int(expression_of(size).xreplace(sizes)) for size in shape] for shape in shapes
                ]
        return None
