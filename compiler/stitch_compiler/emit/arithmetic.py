"""Writes the expression for one lane's value."""

from collections import Counter

from stitch_compiler.emit.cpp import (
    AND,
    C_TYPES,
    Code,
    function,
    literal,
)
from stitch_compiler.emit.loops import LoopWriter
from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, Guard, IndexValue, Load, Op, Reduce
from stitch_compiler.ir.index import Index

LONG = 64
_PROMOTING = {
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "bitwise_not",
    "bitwise_left_shift",
}


class ArithmeticWriter(LoopWriter):
    def _scalar(self, root: Expr) -> Code:
        """One lane's value. What is used twice, or would make a long line, gets a name."""
        parts = list(expr.nodes(root, lambda node: node not in self._known))
        uses = Counter(c for node in parts if node not in self._known for c in node.children)
        codes: dict[Expr, Code] = {}
        for node in parts:
            if node in self._known:
                codes[node] = Code(self._known[node])
                continue
            code = self._node(node, [codes[child] for child in node.children])
            is_long = node is not root and len(code.text) > (LONG if node.children else LONG // 2)
            if (uses[node] > 1 and not isinstance(node, Const)) or is_long:
                self._known[node] = name = self._names.new(self._hint(node))
                self._line(f"const {C_TYPES[node.dtype]} {name} = {code.text};")
                code = Code(name)
            codes[node] = code
        return codes[root]

    def _node(self, node: Expr, args: list[Code]) -> Code:
        kind = C_TYPES[node.dtype]
        if isinstance(node, Const):
            return literal(node.value, node.dtype)
        if isinstance(node, IndexValue):
            return function(kind, [self._indices.code(node.index)])
        if isinstance(node, Load):
            moves = [*args, *[self._indices.code(node.at[0])] * (not args or node.at[0] != 0)]
            offset = function("add", moves) if len(moves) > 1 else moves[0]
            element = f"{self._parameters[node.value]}[{offset.text}]"
            return self._masked(
                node, element if node.value.dtype == node.dtype else f"{kind}({element})"
            )
        if isinstance(node, Guard):
            return function("where", [Code(self._test(node.tests), AND), *args])
        assert isinstance(node, Op)
        code = function(kind if node.name == "cast" else node.name, args)
        # C++ widens small integers to int, where PyTorch wraps them around.
        is_promoted = node.dtype.itemsize < 4 and node.name in _PROMOTING
        return function(kind, [code]) if is_promoted else code

    def _hint(self, node: Expr) -> str:
        inner = node.inside if isinstance(node, Guard) else node
        if isinstance(inner, Load):
            return f"{self._parameters[inner.value]}_v"
        is_mean = isinstance(node, Op) and node.name == "div" and isinstance(node.args[0], Reduce)
        return "mean" if is_mean else "t"

    def _test(self, tests: tuple[Index, ...]) -> str:
        if tests not in self._known:
            text = " && ".join(map(self._indices.test, tests))
            if len(tests) == 1:
                return text
            self._known[tests] = self._names.new("inside")
            self._line(f"const bool {self._known[tests]} = {text};")
        return self._known[tests]

    def _masked(self, load: Load, access: str, fill: str = "{}") -> Code:
        """`fill` wraps the value for where the mask fails."""
        if not load.mask:
            return Code(access)
        other = Code(fill.format(literal(load.fill, load.dtype).text))
        return function("where", [Code(self._test(load.mask), AND), Code(access), other])
