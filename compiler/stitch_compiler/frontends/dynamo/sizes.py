"""The arguments of a graph of Dynamo's, and the run-time sizes that they carry."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.printers import PythonPrinter

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.dynamo.views import value_of

Varies = Callable[[str, int], bool]
"""Whether the integer input of this name, which has this value now, is to be left open."""

_GROWTHS = (9, 16, 32, 1)
"""Tried in turn, since a size may have to stay a multiple of something."""
_WAY = re.compile(r"^[LG]_(kw)?(args_(?=\D))?")


def _expr(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _shape(value: Any) -> list[Any]:
    return [value, 0] if isinstance(value, torch.SymInt) else list(value.shape)


def _example(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def _share_sizes(inputs: Sequence[fx.Node], varies: Varies) -> None:
    """Have Dynamo guard that tensors of one shape keep one shape, as the layers of a cache do.

    Otherwise each would bring sizes of its own. Each comparison here is such a guard.
    """
    alike: dict[tuple[int, ...], list[Any]] = {}
    lengths: dict[int, Any] = {}
    for shape in (_shape(value) for value in map(value_of, inputs) if torch.is_tensor(value)):
        for size, first in zip(
            shape, alike.setdefault((*map(_example, shape),), shape), strict=True
        ):
            if _expr(size).is_Symbol and _expr(first).is_Symbol:
                bool(size == first)
        lengths |= {_example(size): size for size in shape[1:] if _expr(size).is_Symbol}
    axes = {symbol for shape in alike.values() for n in shape for symbol in _expr(n).free_symbols}
    for node in inputs:
        number = value_of(node)
        if isinstance(number, torch.SymInt) and _expr(number).free_symbols - axes:
            example = _example(number)
            is_open = example in lengths or varies(str(node.target), example)
            if is_open and number >= 2:  # as every open size is
                bool(number == lengths.setdefault(example, number))
            else:
                int(number)


class Sizes:
    def __init__(self, inputs: Sequence[fx.Node], varies: Varies) -> None:
        """`inputs` are those that are no weights."""
        values = list(map(value_of, inputs))
        open_sizes = [n for value in values for n in _shape(value) if isinstance(n, torch.SymInt)]
        if any(size.node.hint is None for size in open_sizes):
            raise CaptureError("a size depends on a tensor's values")
        _share_sizes(inputs, varies)
        self.arguments: dict[fx.Node, str] = {}
        """The tensors, and then the integers that are not among their sizes, with their names."""
        self._places: dict[sympy.Expr, tuple[fx.Node, int]] = {}
        for node in sorted(inputs, key=lambda node: isinstance(value_of(node), torch.SymInt)):
            value = value_of(node)
            if isinstance(value, torch.Tensor) or (
                _expr(value).is_Symbol and _expr(value) not in self._places
            ):
                self.arguments[node] = self._name(node)
                for axis, size in enumerate(map(_expr, _shape(value))):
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
            if test.free_symbols and test.free_symbols <= self._places.keys():
                tests.append(test)
        return list(dict.fromkeys(tests))

    def python(self, size: Any) -> str:
        expression = size if isinstance(size, sympy.Basic) else _expr(size)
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
                if not _expr(size).is_Atom:  # a program's axis is a size, and no formula of sizes
                    lines.append(f"{name} = {name}.narrow({axis}, 0, {self.python(size)})")
            lines.append(f"assert [*{name}.shape] == [{', '.join(map(self.python, shape))}]")
        return lines

    def open_axes(self) -> list[str]:
        return [
            f"{name}:{axis}"
            for node, name in self.arguments.items()
            for axis, size in enumerate(_shape(value_of(node)))
            if _expr(size).free_symbols
        ]

    def longer_shapes(self) -> list[list[int]] | None:
        """All sizes grow alike, which keeps a mask as long as its cache, and an index in range."""
        examples = {s: _example(_shape(value_of(n))[d]) for s, (n, d) in self._places.items()}
        for growth in _GROWTHS if examples else ():
            sizes = {symbol: sympy.Integer(size + growth) for symbol, size in examples.items()}
            if all(test.xreplace(sizes) for test in self._tests):
                shapes = (_shape(value_of(node)) for node in self.arguments)
                return [[int(_expr(size).xreplace(sizes)) for size in shape] for shape in shapes]
        return None
