"""How a layer function's names become the program's. `Program::layer` does the same in C++."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

_FIELD = re.compile(r"\{(_?)([-+*\di]+)\}")
_OPERATORS: dict[type[ast.AST], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@lru_cache(1024)
def _parsed(expression: str) -> ast.expr:
    """Once for all of a loop's iterations. Python 3.11 can fail when two parses overlap."""
    python = " ".join(expression.replace("&&", " and ").replace("||", " or ").split())
    return ast.parse(python, mode="eval").body


def integer(expression: str, variables: Mapping[str, int]) -> int | None:
    """The value of an integer or boolean expression of C++. None if it cannot be told."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return variables[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.BoolOp(op, operands):
                return (all if isinstance(op, ast.And) else any)(map(value, operands))
        raise ValueError(expression)

    try:
        return value(_parsed(expression))
    except (ArithmeticError, KeyError, RecursionError, SyntaxError, ValueError):
        return None


@dataclass(frozen=True)
class Layer:
    """What `p.layer(path, index)` stands for. The default is the whole program."""

    path: str = ""
    """Such as "model.layers.3"."""
    index: int | None = None

    def _field(self, found: re.Match[str]) -> str:
        number = integer(found[2], {} if self.index is None else {"i": self.index})
        if number is None:
            return found[0]
        return "" if found[1] and number == 1 else f"{found[1]}{number}"

    def name(self, written: str) -> str:
        """The run-time name of a tensor or a step that the layer's function states."""
        if self == Layer():
            return written
        name = _FIELD.sub(self._field, written)
        return name[1:] if name.startswith("/") else f"{self.path}.{name}" if self.path else name

    def inner(self, path: str | None, index: int | None) -> "Layer":
        if path is None:
            return Layer(self.path, index)
        container, shown = self.name(path) if path else self.path, "{i}" if index is None else index
        return Layer(f"{container}.{shown}" if container else str(shown), index)
