"""Run-time sizes: which axes they are, and PyTorch's expressions over them in our terms."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

from stitch_compiler.errors import UnsupportedError
from stitch_compiler.ir.expr import Expr, apply, constant, number
from stitch_compiler.ir.index import Index, Size, larger, product, smaller, total

Axes = Mapping[tuple[str, int], str]
"""The name of the size that each (input tensor, axis) is."""
_REAL_FUNCTIONS = {"Add": "add", "Mul": "mul", "Pow": "pow", "FloatPow": "pow"}
_REAL_FUNCTIONS |= {"IntTrueDiv": "div", "FloatTrueDiv": "div", "Max": "maximum", "Min": "minimum"}


def varying_axes(
    examples: Sequence[Mapping[str, torch.Tensor]], named: Sequence[tuple[str, int]] = ()
) -> Axes:
    """Those named, and those that differ between the examples. Equal ones share a size."""
    histories = {
        (name, axis): tuple(example[name].shape[axis] for example in examples)
        for name, tensor in examples[0].items()
        for axis in range(tensor.ndim)
    }
    varying = [key for key, sizes in histories.items() if len(set(sizes)) > 1]
    names: dict[tuple[int, ...], str] = {}
    for key in (*named, *varying):
        is_batch = key == next(iter(histories)) and "batch" not in names.values()
        count = sum(name != "batch" for name in names.values())
        names.setdefault(
            histories[key], "batch" if is_batch else f"length{count + 1 if count else ''}"
        )
    alike = (key for key, sizes in histories.items() if sizes in names and max(sizes) > 1)
    return {key: names[histories[key]] for key in (*named, *varying, *alike)}


def _is_a_step(module: torch.nn.Module, lead: torch.Tensor) -> bool:
    """One token, as in decoding: of one sequence, or of each that the module has a cache for."""
    caches = (buffer for buffer in module.buffers() if buffer.ndim > 2 and buffer.shape[1] > 1)
    return lead.shape[1] == 1 and len(lead) in (1, *map(len, caches))


def batch_guesses(
    module: torch.nn.Module, tensors: Mapping[str, torch.Tensor], taken: Container[object] = ()
) -> Iterator[Axes]:
    """Ways to read the inputs as a batch, likeliest first."""
    lead = next((name for name, tensor in tensors.items() if tensor.ndim), None)
    if lead is None:
        return
    layouts = [m.batch_first for m in module.modules() if hasattr(m, "batch_first")]
    sequence_first = layouts and not any(layouts) and tensors[lead].ndim in (2, 3)
    for axis in (1, 0) if sequence_first else (0, 1):
        if axis >= tensors[lead].ndim or (lead, axis) in taken:
            continue
        if axis == 1 and not sequence_first and _is_a_step(module, tensors[lead]):
            continue
        size, axes = tensors[lead].shape[axis], {}
        for name, tensor in tensors.items():
            matching = [
                d for d, n in enumerate(tensor.shape) if n == size and (name, d) not in taken
            ]
            if matching:
                axes[name, axis if axis in matching else matching[0]] = "batch"
        yield axes
        if size == 1 and len(axes) > 1:  # the other ones may be there to broadcast
            yield {(lead, axis): "batch"}


def _said_not_one(test: sympy.Basic) -> sympy.Expr | None:
    """The derived length that this condition keeps from being 1, if that is all that it does."""
    forms = {(sympy.Ne, 1), (sympy.Gt, 1), (sympy.Ge, 2)}
    is_of_form = isinstance(test, sympy.Rel) and (type(test), test.rhs) in forms
    is_derived = is_of_form and len(test.free_symbols) == 1 and not test.lhs.is_Symbol
    return test.lhs if is_derived else None


def _as_ratio(number: sympy.Expr) -> sympy.Expr:
    """A float that Python works out from sizes, as the fraction that was meant."""
    if number.is_Number:
        return sympy.Rational(Fraction(float(number)).limit_denominator(1 << 10))
    if number.is_integer:
        return number
    kind, parts = type(number).__name__, [_as_ratio(part) for part in number.args]
    if kind in ("IntTrueDiv", "FloatTrueDiv"):
        return parts[0] / parts[1]
    if kind not in ("ToFloat", "Add", "Mul"):
        raise UnsupportedError(f"the size {number} has no integer formula")
    return sympy.Mul(*parts) if kind == "Mul" else sympy.Add(*parts)


@dataclass(frozen=True)
class Symbols:
    """The sizes of one captured graph."""

    sizes: Mapping[sympy.Symbol, Size]
    environment: Any
    """PyTorch's `ShapeEnv`, which gathers the conditions that tracing relied on."""
    roundings: list[sympy.Basic] = field(default_factory=list)
    """That integer arithmetic gives the sizes that Python works out in floating point."""

    def index(self, value: int | torch.SymInt) -> Index:
        return Index.of(value) if isinstance(value, int) else self._convert(value.node.expr)

    def _convert(self, expression: sympy.Expr) -> Index:
        if expression.is_Integer:
            return Index.of(int(expression))
        if expression in self.sizes:
            return Index.of(self.sizes[expression])
        if expression.is_Symbol:
            raise UnsupportedError("a size depends on a tensor's values")
        kind = type(expression).__name__
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
            above, below = _as_ratio(expression.args[0]).as_numer_denom()
            rounded = FloorDiv(above + (below - 1) * int(kind == "CeilToInt"), below)
            # 100 * 0.29 is just under 29.
            if (test := sympy.Eq(expression, rounded, evaluate=False)) not in self.roundings:
                self.roundings.append(test)
            return self._convert(rounded)
        parts = [self._convert(arg) for arg in expression.args]
        if kind in ("Add", "Mul"):
            return total(parts) if kind == "Add" else product(parts)
        if kind in ("Min", "Max"):
            return reduce(smaller if kind == "Min" else larger, parts)
        if kind == "Pow" and (power := parts[1].constant) is not None and power >= 0:
            return product([parts[0]] * power)
        if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod") and parts[1].example > 0:
            return parts[0] % parts[1] if kind.endswith("Mod") else parts[0] // parts[1]
        raise UnsupportedError(f"the size {expression} has no integer formula")

    def real(self, expression: sympy.Expr) -> Expr:
        """A float that Python works out from sizes."""
        if expression.is_Number:
            return constant(float(expression), torch.float64)
        if expression.is_integer:
            return number(self._convert(expression)).to(torch.float64)
        kind, parts = type(expression).__name__, [self.real(arg) for arg in expression.args]
        if kind == "ToFloat":
            return parts[0]
        if kind == "OpaqueUnaryFn_sqrt":
            return apply("sqrt", parts[0])
        if kind not in _REAL_FUNCTIONS:
            raise UnsupportedError(f"the number {expression} has no formula")
        return reduce(lambda a, b: apply(_REAL_FUNCTIONS[kind], a, b), parts)

    def python(self, expression: sympy.Basic) -> str:
        """Source that `stitch_runtime.trees.evaluate` accepts."""
        names = {s: sympy.Symbol(size.name, integer=True) for s, size in self.sizes.items()}
        if not expression.free_symbols <= names.keys():
            raise UnsupportedError("a size depends on a tensor's values")
        return str(PythonPrinter().doprint(expression.xreplace(names)))

    def limits(self) -> dict[str, tuple[int, int | None]]:
        ranges = {size.name: self.environment.var_to_range[s] for s, size in self.sizes.items()}
        return {
            name: (int(bounds.lower), int(bounds.upper) if bounds.upper.is_Integer else None)
            for name, bounds in ranges.items()
        }

    def conditions(self, may_be_one: Callable[[sympy.Expr], bool] = lambda _: False) -> list[str]:
        """What the sizes must meet besides their limits. Lowering can add to these.

        Tracing notes that each derived length is not 1, if only to work out strides. `may_be_one`
        says for which of them that does not matter.
        """
        if not self.sizes:
            return []
        others = {s: v for s, v in self.environment.replacements.items() if s not in self.sizes}
        found = []
        for guard in self.environment.guards:
            test = guard.expr
            for _ in others:  # one replacement can lead to another
                test = test.xreplace(others)
            is_limit = isinstance(test, sympy.core.relational._Inequality) and (
                {test.lhs.is_Symbol, test.rhs.is_Symbol} == {True, False}
                and {test.lhs.is_Integer, test.rhs.is_Integer} == {True, False}
                and max(a for a in test.args if a.is_Integer) > 2
            )
            if (length := _said_not_one(test)) is not None and may_be_one(length):
                test = sympy.Ge(length, 1, evaluate=False)
            if test.free_symbols and not is_limit:
                found.append(self.python(test))
        return list(dict.fromkeys([*found, *map(self.python, self.roundings)]))


def _can_vary(size: torch.SymInt, traced: int) -> bool:
    """False where conditions such as `size // 64 == 2` fix it in all but name."""
    tests = [guard.expr for guard in size.node.shape_env.guards]
    return any(
        all(test.xreplace({size.node.expr: sympy.Integer(other)}) != sympy.false for test in tests)
        for other in (traced + 1, traced - 1, traced * 2, traced // 2)
    )


def open_sizes(
    fakes: Mapping[str, torch.Tensor], axes: Axes, given: Mapping[str, int]
) -> tuple[Symbols, Axes] | None:
    """The sizes that stayed open, and their axes."""
    sizes: dict[Any, Size] = {}
    found: dict[tuple[str, int], str] = {}
    environment = None
    for (tensor_name, axis), name in axes.items():
        size = fakes[tensor_name].shape[axis]
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
            environment = size.node.shape_env
            if not (found or _can_vary(size, max(given[name], 2))):
                return None
            repeats = sum(known.name.partition("_")[0] == name for known in sizes.values())
            unique = f"{name}_{repeats + 1}" if repeats else name
            found[tensor_name, axis] = sizes.setdefault(
                size.node.expr, Size(unique, given[name])
            ).name
        elif (
            not found
            or (isinstance(size, torch.SymInt) and not size.node.expr.is_Integer)
            or int(size) != given[name]
        ):
            return None
    return Symbols(sizes, environment), found
