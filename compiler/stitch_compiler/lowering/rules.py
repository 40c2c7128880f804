"""The table of lowering rules, and what a rule is given to work with.

A rule takes a `Site` and the operator's arguments, defaults filled in, with tensors as `Value` and
symbolic numbers as `Index` or `Expr`. It returns a `Value` for each result, or raises
`UnsupportedError`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from stitch_compiler.errors import require
from stitch_compiler.frontends.sizes import Symbols
from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element
from stitch_compiler.ir.expr import Expr, Number
from stitch_compiler.ir.graph import Compute, Node, Origin, Shape, Value
from stitch_compiler.ir.index import Index, IndexLike

Rule = Callable[..., Value | Sequence[Value | None]]
Operand = Value | Index | Expr | Number
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}


def lowers(*names: str) -> Callable[[R], R]:
    """Register a rule for "aten.add" (every overload) or "aten.max.dim" (one)."""

    def register(rule: R) -> R:
        for name in names:
            assert name not in RULES, f"{name} has two rules"
            RULES[name] = rule
        return rule

    return register


@dataclass(frozen=True)
class Site:
    """One use of an operator."""

    origin: Origin
    symbols: Symbols
    nodes: list[Node]
    fake_args: Sequence[Any]
    fake_result: Any
    node: fx.Node
    """In the captured graph. The operator may be a part of its decomposition."""
    lowered: Mapping[fx.Node, Sequence[Value | None]]
    """The results of the earlier nodes of that graph."""

    def shape_of(self, fake: torch.Tensor) -> Shape:
        return tuple(map(self.symbols.index, fake.shape))

    @property
    def _first(self) -> torch.Tensor:
        result: torch.Tensor = self.fake_result
        return result if isinstance(result, torch.Tensor) else result[0]

    @property
    def shape(self) -> Shape:
        """Of the first result."""
        return self.shape_of(self._first)

    @property
    def dtype(self) -> torch.dtype:
        return self._first.dtype

    def value(
        self,
        shape: Sequence[IndexLike] | None = None,
        dtype: torch.dtype | None = None,
        hint: str = "",
    ) -> Value:
        """A new tensor, like the first result unless told otherwise."""
        sizes = self.shape if shape is None else tuple(map(Index.of, shape))
        return Value(f"{self.origin.name}:{hint or 'part'}", sizes, dtype or self.dtype)

    def compute(
        self,
        element: Element,
        shape: Sequence[IndexLike] | None = None,
        dtype: torch.dtype | None = None,
        hint: str = "",
    ) -> Value:
        out = self.value(shape, dtype, hint)
        require(out.numel != 0, "it makes an empty tensor")
        node = Compute.define(out, lambda at: element(at).to(out.dtype), [self.origin])
        self.nodes.append(node)
        return out

    @property
    def last(self) -> Compute:
        """The node that `compute` just added."""
        assert isinstance(self.nodes[-1], Compute)
        return self.nodes[-1]


def read(operand: Operand, at: Sequence[Index], dtype: torch.dtype) -> Expr:
    """A tensor's element, broadcast to `at`, or a scalar, in the type to compute in."""
    if isinstance(operand, Value):
        return operand.broadcast(at).to(dtype)
    if isinstance(operand, Expr):
        return operand.to(dtype)
    if isinstance(operand, Index):
        return expr.number(operand).to(dtype)
    require(isinstance(operand, bool | int | float), "an operand is not a real number")
    return expr.constant(operand, dtype)


def per_axis(values: Sequence[IndexLike] | int, count: int) -> tuple[int, ...]:
    """A stride, padding or the like, given once or for each axis."""
    items = [values] if isinstance(values, int) else list(values)
    numbers = [item for item in items if isinstance(item, int)]
    require(len(numbers) == len(items), "a window's geometry depends on a run-time size")
    return tuple(numbers * count if len(numbers) == 1 else numbers)
