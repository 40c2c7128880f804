"""Element-wise operators, casts and constants. The rest decompose into these."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stitch_compiler.errors import require
from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Expr, Op, apply
from stitch_compiler.ir.graph import Value
from stitch_compiler.ir.index import Index
from stitch_compiler.lowering.complex_numbers import multiply, parts
from stitch_compiler.lowering.rules import Operand, Site, lowers, read

_FLOAT_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "sigmoid", "mish", "floor", "ceil", "trunc"),
    *("lgamma", "hypot", "copysign"),
)
_ANY_FUNCTIONS = ("mul", "neg", "relu", "maximum", "minimum")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not")


def _map(
    site: Site,
    function: Callable[..., Expr],
    *operands: Operand,
    dtype: torch.dtype | None = None,
) -> Value:
    """`function` of each position's operands, converted to `dtype` or else the result's type."""
    return site.compute(
        lambda at: function(*(read(operand, at, dtype or site.dtype) for operand in operands))
    )


def _register(name: str) -> None:
    @lowers(f"aten.{name}", f"prims.{name}")
    def rule(site: Site, *operands: Operand) -> Value:
        if name == "mul" and site.dtype.is_complex:
            return multiply(site, *operands)
        require(name not in _FLOAT_FUNCTIONS or site.dtype.is_floating_point, "it is on integers")
        dtype = torch.result_type(*site.fake_args) if name in _COMPARISONS else site.dtype
        if name in _COMPARISONS and dtype.is_floating_point and isinstance(operands[1], float):
            # PyTorch rounds the scalar to the tensor's type before it compares.
            operands = (operands[0], torch.tensor(operands[1], dtype=dtype).item())
        return _map(site, lambda *xs: Op(name, xs, expr.wide(site.dtype)), *operands, dtype=dtype)


for _name in (*_FLOAT_FUNCTIONS, *_ANY_FUNCTIONS, *_BITWISE, *_COMPARISONS, *_LOGICAL):
    _register(_name)


@lowers("aten.abs", "prims.abs")
def absolute(site: Site, a: Value) -> Value:
    if a.dtype.is_complex:
        return site.compute(lambda at: apply("hypot", *parts(a[at])))
    return _map(site, lambda x: apply("abs", x), a)


@lowers("aten.__lshift__")
def shift_left(site: Site, a: Value, b: Operand) -> Value:
    return _map(site, lambda x, y: apply("bitwise_left_shift", x, y), a, b)


@lowers("aten.__rshift__")
def shift_right(site: Site, a: Value, b: Operand) -> Value:
    return _map(site, lambda x, y: apply("bitwise_right_shift", x, y), a, b)


def _scaled(b: Expr, alpha: Operand) -> Expr:
    return b if alpha == 1 else b * read(alpha, (), b.dtype)


@lowers("aten.add", "prims.add")
def add(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _map(site, lambda x, y: x + _scaled(y, alpha), a, b)


@lowers("aten.sub", "prims.sub")
def sub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _map(site, lambda x, y: x - _scaled(y, alpha), a, b)


@lowers("aten.div", "aten.true_divide", "prims.div")
def div(site: Site, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(site, a, b)
    if not site.dtype.is_floating_point:
        return _map(site, lambda x, y: apply("truncated_quotient", x, y), a, b)
    return _map(site, lambda x, y: apply("trunc", x / y) if rounding_mode else x / y, a, b)


@lowers("aten.floor_divide")
def floor_divide(site: Site, a: Operand, b: Operand) -> Value:
    return _map(site, lambda x, y: apply("floored_quotient", x, y), a, b)


@lowers("aten.remainder", "prims.remainder")
def remainder(site: Site, a: Operand, b: Operand) -> Value:
    return _map(site, lambda x, y: apply("floored_remainder", x, y), a, b)


@lowers("aten.fmod", "prims.fmod")
def fmod(site: Site, a: Operand, b: Operand) -> Value:
    return _map(site, lambda x, y: apply("truncated_remainder", x, y), a, b)


def _register_ignoring_nan(name: str, function: str) -> None:
    @lowers(f"aten.{name}", f"prims.{name}")
    def rule(site: Site, a: Operand, b: Operand) -> Value:
        chosen = name if site.dtype.is_floating_point else function
        return _map(site, lambda x, y: apply(chosen, x, y), a, b)


_register_ignoring_nan("fmax", "maximum")
_register_ignoring_nan("fmin", "minimum")


@lowers("prims.isfinite")
def isfinite(site: Site, a: Value) -> Value:
    return _map(site, lambda x: Op("isfinite", (x,), torch.bool), a, dtype=a.dtype)


@lowers("prims.signbit")
def signbit(site: Site, a: Value) -> Value:
    require(a.dtype.is_floating_point, "it is on integers")
    return _map(site, lambda x: Op("signbit", (x,), torch.bool), a, dtype=a.dtype)


@lowers("aten.reciprocal", "prims.reciprocal")
def reciprocal(site: Site, a: Value) -> Value:
    return _map(site, lambda x: 1 / x, a)


@lowers("aten.sign", "prims.sign")
def sign(site: Site, a: Value) -> Value:
    def beyond(x: Expr, name: str) -> Expr:
        return Op(name, (x, expr.constant(0, x.dtype)), torch.bool).to(x.dtype)

    return _map(site, lambda x: beyond(x, "gt") - beyond(x, "lt"), a)


@lowers("aten.round.default", "prims.round")
def round_to_even(site: Site, a: Value) -> Value:
    return _map(site, lambda x: apply("rint", x), a) if site.dtype.is_floating_point else a


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: apply("rsqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@lowers("aten.pow", "prims.pow")
def power(site: Site, base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return _map(site, _POWERS[exponent], base)
    name = "pow" if site.dtype.is_floating_point else "integer_power"
    return _map(site, lambda x, y: apply(name, x, y), base, exponent)


@lowers("aten.bitwise_not", "prims.bitwise_not")
def bitwise_not(site: Site, a: Value) -> Value:
    name = "logical_not" if site.dtype == torch.bool else "bitwise_not"
    return _map(site, lambda x: apply(name, x), a)


@lowers("aten.clamp", "aten.hardtanh", "aten.clamp_min")
def clamp(site: Site, a: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    name = "maximum" if high is None else "minimum" if low is None else "clamp"
    limits = (limit for limit in (low, high) if limit is not None)
    return _map(site, lambda *xs: apply(name, *xs), a, *limits)


def _hard_gate(x: Expr) -> Expr:
    """It multiplies, as PyTorch does on a GPU. The decomposition's division is far slower."""
    return apply("clamp", x + 3, 0, 6) * (1 / 6)


@lowers("aten.hardsigmoid")
def hardsigmoid(site: Site, a: Value) -> Value:
    return _map(site, _hard_gate, a)


@lowers("aten.hardswish")
def hardswish(site: Site, a: Value) -> Value:
    return _map(site, lambda x: x * _hard_gate(x), a)


@lowers("aten.clamp_max")
def clamp_max(site: Site, a: Value, high: Operand) -> Value:
    return clamp(site, a, None, high)


@lowers("aten.where.self", "prims.where")
def where(site: Site, condition: Value, a: Operand, b: Operand) -> Value:
    def element(at: Sequence[Index]) -> Expr:
        choices = (read(a, at, site.dtype), read(b, at, site.dtype))
        return Op("where", (read(condition, at, torch.bool), *choices), choices[0].dtype)

    return site.compute(element)


@lowers("aten.masked_fill")
def masked_fill(site: Site, a: Value, mask: Value, value: Operand) -> Value:
    return where(site, mask, value, a)


@lowers("aten._to_copy", "prims.convert_element_type")
def cast(site: Site, a: Value, *_: Any, **__: Any) -> Value:
    if a.dtype == site.dtype:
        return a
    return copy(site, None, a)


@lowers("aten.copy")
def copy(site: Site, _: object, a: Operand, *__: Any) -> Value:
    if expr.wide(site.dtype) == site.dtype or (isinstance(a, Value) and a.dtype == site.dtype):
        return _map(site, lambda x: x, a)
    # The result may never be stored, and must be rounded all the same.
    return _map(site, lambda x: apply(expr.rounding(site.dtype), x), a)


@lowers("aten.fill", "aten.full", "aten.full_like")
def fill(site: Site, _: object, source: Operand, *__: Any, **___: Any) -> Value:
    return _map(site, lambda x: x, source)


@lowers("aten.scalar_tensor")
def scalar_tensor(site: Site, value: Operand, **_: Any) -> Value:
    return fill(site, None, value)


@lowers("aten.new_full")
def new_full(site: Site, _: Value, size: object, value: Operand, **__: Any) -> Value:
    return fill(site, size, value)


@lowers("aten.ones", "aten.ones_like", "aten.new_ones")
def ones(site: Site, *_: Any, **__: Any) -> Value:
    return fill(site, None, 1)


@lowers(
    *("aten.zeros", "aten.zeros_like", "aten.new_zeros", "aten.zero"),
    *("aten.empty", "aten.empty_like", "aten.new_empty", "aten.empty_strided"),
    "aten.new_empty_strided",
    *("prims.empty_strided", "prims.empty_permuted"),
)
def zeros(site: Site, *_: Any, **__: Any) -> Value:
    return fill(site, None, 0)


@lowers("prims.iota")
def iota(site: Site, _: object, *, start: Operand, step: Operand, **__: Any) -> Value:
    return arange(site, start, 0, step)


@lowers("aten.arange")
def arange(site: Site, *limits: Operand, **_: Any) -> Value:
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1
    exact = torch.float64 if isinstance(start, float) or isinstance(step, float) else torch.int64

    def element(at: Sequence[Index]) -> Expr:
        distance = _scaled(read(at[0], (), exact), step)
        return distance if start == 0 else distance + read(start, (), exact)

    return site.compute(element)
