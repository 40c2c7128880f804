"""Scalar expressions: what one element of a tensor is, in terms of elements of others.

Equal expressions are the same object, so shared work is found by identity and every traversal is
linear. An expression has the type that it is computed in, which is float32 for narrower floats.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary

import torch

from stitch_compiler.ir.index import Index, Var

if TYPE_CHECKING:
    from stitch_compiler.ir.graph import Value

Number = bool | int | float
Reducer = Literal["sum", "prod", "max", "min", "logsumexp"]


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def rounding(dtype: torch.dtype) -> str:
    """The name of the function that rounds a float32 to this narrower type."""
    return f"as_{str(dtype).removeprefix('torch.')}"


class _Interned(type):
    _known: WeakValueDictionary[object, Any] = WeakValueDictionary()  # noqa: RUF012

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        new = super().__call__(*args, **kwargs)
        # As text, 0.0 differs from -0.0, and NaN equals itself.
        key = (cls, *(repr(v) if isinstance(v, float) else v for v in vars(new).values()))
        return cls._known.setdefault(key, new)


class Expr(metaclass=_Interned):
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @property
    def indices(self) -> tuple[Index, ...]:
        """The integer expressions in this node itself."""
        return ()

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        """The same node over other children, with `index` applied to each of its `indices`."""
        return self

    @cached_property
    def variables(self) -> frozenset[Var]:
        """The loop variables that it depends on, other than those that it reduces over."""
        used = frozenset[Var]().union(
            *(index.variables for index in self.indices), *(c.variables for c in self.children)
        )
        return used - set(self.over) if isinstance(self, Reduce) else used

    def __add__(self, other: Expr | Number) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Expr | Number) -> Expr:
        return apply("sub", self, other)

    def __mul__(self, other: Expr | Number) -> Expr:
        return self if other == 1 else apply("mul", self, other)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return apply("div", constant(other, self.dtype), self)

    def to(self, dtype: torch.dtype) -> Expr:
        if isinstance(self, Const):
            return constant(self.value, dtype)
        return self if self.dtype == wide(dtype) else Op("cast", (self,), wide(dtype))


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: Number
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class IndexValue(Expr):
    """A position or a size, as a number to compute with."""

    index: Index
    dtype: torch.dtype = torch.int64

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        return number(index(self.index))


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """One element. Once scheduled, `at` is one offset, and `fill` stands in where `mask` fails.

    Along the dimensions `picked`, the position is computed by `picks`, and `at` has 0.
    """

    value: Value
    at: tuple[Index, ...]
    dtype: torch.dtype
    mask: tuple[Index, ...] = ()
    fill: Number = 0
    picked: tuple[int, ...] = ()
    picks: tuple[Expr, ...] = ()

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.picks

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.at + self.mask

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        mask = tuple(test for test in map(index, self.mask) if not test.is_nonnegative)
        return replace(self, at=tuple(map(index, self.at)), mask=mask, picks=tuple(children))


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """A function from `stitch_compiler.emit.cpp.FUNCTIONS`."""

    name: str
    args: tuple[Expr, ...]
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        return replace(self, args=tuple(children))


@dataclass(frozen=True, eq=False)
class Guard(Expr):
    """`inside` where every test is >= 0, else `outside`: padding, concatenation and scattering.

    `inside` may load out of bounds where it is not chosen. So may `outside`, if there is one test.
    """

    tests: tuple[Index, ...]
    inside: Expr
    outside: Expr
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.inside, self.outside)

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.tests

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        return guard([*map(index, self.tests)], *children)


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """`body` combined over the variables. A thread walks a `window`; a thread group, any other."""

    op: Reducer
    over: tuple[Var, ...]
    body: Expr
    window: bool
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        return replace(self, body=children[0])


@dataclass(frozen=True, eq=False)
class Store(Expr):
    """The root of a kernel that writes `value` to only some elements of its result.

    Along the dimensions `picked` their position is computed, as a `Load`'s is.
    """

    value: Expr
    picked: tuple[int, ...] = ()
    picks: tuple[Expr, ...] = ()
    when: Expr | None = None
    """Nothing is written where this is false."""

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.dtype

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value, *self.picks, *filter(None, [self.when]))

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        picks = tuple(children[1 : 1 + len(self.picks)])
        return Store(children[0], self.picked, picks, self.when and children[-1])


@dataclass(frozen=True, eq=False, kw_only=True)
class StoreTwice(Store):
    """It also writes `value` times `scale` to `copy`, which lies in memory as the result does."""

    copy: Value
    scale: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value, self.scale)

    def rebuild(self, children: Sequence[Expr], index: Callable[[Index], Index]) -> Expr:
        return replace(self, value=children[0], scale=children[1])


def constant(value: Number, dtype: torch.dtype) -> Const:
    if dtype.is_floating_point:
        return Const(float(value), wide(dtype))
    return Const(bool(value) if dtype == torch.bool else int(value), dtype)


def number(index: Index) -> Expr:
    return IndexValue(index) if index.constant is None else Const(index.constant, torch.int64)


def apply(name: str, first: Expr, *rest: Expr | Number) -> Expr:
    """A function whose operands and result all have the first operand's type."""
    others = (arg if isinstance(arg, Expr) else constant(arg, first.dtype) for arg in rest)
    return Op(name, (first, *others), first.dtype)


def compare(name: str, first: Expr, second: Expr | Number) -> Expr:
    other = second if isinstance(second, Expr) else constant(second, first.dtype)
    return Op(name, (first, other), torch.bool)


def where(condition: Expr, chosen: Expr | Number, other: Expr | Number) -> Expr:
    """At least one of the choices is an expression, and gives the type."""
    dtype = next(choice.dtype for choice in (chosen, other) if isinstance(choice, Expr))
    choices = (c if isinstance(c, Expr) else constant(c, dtype) for c in (chosen, other))
    return Op("where", (condition, *choices), dtype)


def guard(tests: Sequence[Index], inside: Expr, outside: Expr) -> Expr:
    open_tests = tuple(dict.fromkeys(test for test in tests if not test.is_nonnegative))
    if any((-1 - test).is_nonnegative for test in open_tests):
        return outside
    return Guard(open_tests, inside, outside, inside.dtype) if open_tests else inside


def within(position: Index, size: Index) -> list[Index]:
    """The tests for 0 <= position < size."""
    return [position, size - 1 - position]


def nodes(root: Expr, enter: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Each node once, children first. `enter` decides whose children are visited."""
    seen = {root}
    stack = [(root, iter(root.children if enter(root) else ()))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(child.children if enter(child) else ())))
                break
        else:
            yield stack.pop()[0]


def loads(root: Expr) -> list[Load]:
    return [node for node in nodes(root) if isinstance(node, Load)]


def reductions(root: Expr) -> list[Reduce]:
    return [node for node in nodes(root) if isinstance(node, Reduce)]


def rewrite(
    root: Expr,
    rule: Callable[[Expr], Expr] = lambda node: node,
    index: Callable[[Index], Index] = lambda index: index,
) -> Expr:
    """Rebuild from the leaves up, passing each index through `index` and each node to `rule`."""
    new: dict[Expr, Expr] = {}
    for node in nodes(root):
        new[node] = rule(node.rebuild([new[child] for child in node.children], index))
    return new[root]


def substitute(root: Expr, values: Mapping[Var, Index]) -> Expr:
    return rewrite(root, index=lambda index: index.substitute(values))


def swap(root: Expr, old: Expr, new: Expr) -> Expr:
    done: dict[Expr, Expr] = {old: new}
    for node in nodes(root, lambda node: node is not old):
        if node is not old:
            done[node] = node.rebuild([done[child] for child in node.children], lambda i: i)
    return done[root]
