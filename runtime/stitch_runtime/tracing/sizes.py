"""Numbers that remember which run-time sizes they came from.

A trace runs at one set of sizes, and must speak for all. So a size that varies is a number that
carries a formula, and each test that Python makes of one is noted with its outcome. Two traces with
the same formulas and tests take the same branches at any sizes. That costs a small part of what
PyTorch's symbolic sizes do, and is spelled the same in every release.
"""

import math
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from stitch_runtime.cache import digest
from stitch_runtime.tracing.reads import is_shown

_ARITHMETIC = ["add", "sub", "mul", "floordiv", "truediv", "mod", "pow"]
_ARITHMETIC += ["and", "or", "xor", "lshift", "rshift"]
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY: dict[str, Callable[..., Any]] = {"neg": operator.neg, "abs": abs, "round": round}
_UNARY |= {"pos": operator.pos, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
_CONVERSIONS: dict[str, Callable[..., Any]] = {"bool": bool, "int": int, "float": float}
_CONVERSIONS |= {"index": operator.index}


@dataclass
class Branches:
    tests: set[str] = field(default_factory=set)
    may_hash: bool = False
    """As a `SymInt` cannot be hashed, libraries then go round their caches, which hide tests."""
    are_builtins: bool = False
    """Whether sizes are subclasses of `int` and `float`, whose values C code can read unseen."""


class Tracked:
    value: Any
    formula: str
    branches: Branches

    def __hash__(self) -> int:
        if not self.branches.may_hash:
            raise TypeError("unhashable type: a run-time size")
        self.branches.tests.add(f"hash[{self.formula}]")
        return hash(self.value)

    def __repr__(self) -> str:
        return self._as_text("")

    def __format__(self, specification: str) -> str:
        return self._as_text(specification)

    def _as_text(self, specification: str) -> str:
        """No test of the text can be seen, so making it counts as one, unless it is printed."""
        if not is_shown(sys._getframe(2)):
            self.branches.tests.add(f"text[{self.formula}]")
        return format(self.value, specification)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(self.value), (self.value,)


class _Opaque(Tracked):
    """Passes for an `int` or a `float`, but is neither, so `0.5 * n` and `math.log(n)` must ask it.

    PyTorch's functions accept it for its symbolic base class, and are then given its value.
    """

    def __init__(self, value: float) -> None:
        self.value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)


_KINDS: dict[tuple[bool, bool], Any] = {
    (False, True): type("_Int", (_Opaque, torch.SymInt), {}),
    (False, False): type("_Float", (_Opaque, torch.SymFloat), {}),
    (True, True): type("_BuiltinInt", (Tracked, int), {}),
    (True, False): type("_BuiltinFloat", (Tracked, float), {}),
}
"""By whether it is a built-in number, and whether it is whole."""


def untracked(value: Any) -> Any:
    """An argument of a PyTorch function, with plain numbers for its sizes."""
    if isinstance(value, Tracked):
        return value.value
    if type(value) is slice:
        return slice(*untracked((value.start, value.stop, value.step)))
    return type(value)(map(untracked, value)) if type(value) in (tuple, list, torch.Size) else value


def track(value: Any, formula: str, branches: Branches) -> Any:
    if not isinstance(value, int | float):
        return value
    number = _KINDS[branches.are_builtins, isinstance(value, int)](value)
    number.value, number.formula, number.branches = value, digest(formula)[:16], branches
    return number


def _method(name: str, function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def apply(self: Tracked, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        result = function(*(getattr(number, "value", number) for number in operands))
        formula = f"{name}{[n.formula if isinstance(n, Tracked) else str(n) for n in operands]}"
        if name not in _TESTS and name not in _CONVERSIONS:
            return track(result, formula, self.branches)
        self.branches.tests.add(f"{formula}={result}")
        return result

    return apply


for _name in (*_ARITHMETIC, *_TESTS):
    setattr(Tracked, f"__{_name}__", _method(_name, getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(Tracked, f"__r{_name}__", _method(_name, getattr(operator, f"__{_name}__"), True))
for _name, _function in (_UNARY | _CONVERSIONS).items():
    setattr(Tracked, f"__{_name}__", _method(_name, _function))
