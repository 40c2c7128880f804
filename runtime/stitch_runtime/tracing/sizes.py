"""Numbers that remember which run-time sizes they came from.

A trace runs at one set of sizes, and must speak for all. So a size that varies is an `int` that
carries a formula, and each test that Python makes of one is noted with its outcome. Two traces with
the same formulas and tests take the same branches at any sizes. That costs a small part of what
PyTorch's symbolic sizes do, and is spelled the same in every release.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stitch_runtime.cache import digest

_ARITHMETIC = ["add", "sub", "mul", "floordiv", "truediv", "mod", "pow"]
_ARITHMETIC += ["and", "or", "lshift", "rshift"]
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY: dict[str, Callable[..., Any]] = {"neg": operator.neg, "abs": abs, "round": round}
_UNARY |= {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
_CONVERSIONS: dict[str, Callable[..., Any]] = {"bool": bool, "int": int, "float": float}


@dataclass
class Branches:
    tests: set[str] = field(default_factory=set)
    may_hash: bool = False
    """As a `SymInt` cannot be hashed, libraries then go round their caches, which hide tests."""


class Tracked:
    value: Any
    formula: str
    branches: Branches

    def __hash__(self) -> int:
        if not self.branches.may_hash:
            raise TypeError("unhashable type: a run-time size")
        self.branches.tests.add(f"hash[{self.formula}]")
        return hash(self.value)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(self.value), (self.value,)


class _Int(Tracked, int):
    pass


class _Float(Tracked, float):
    pass


def track(value: Any, formula: str, branches: Branches) -> Any:
    if not isinstance(value, int | float):
        return value
    number = _Int(value) if isinstance(value, int) else _Float(value)
    number.value, number.formula, number.branches = value, digest(formula)[:16], branches
    return number


def _method(name: str, function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def apply(self: Tracked, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        result = function(*(getattr(number, "value", number) for number in operands))
        formula = f"{name}{[getattr(number, 'formula', str(number)) for number in operands]}"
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
