"""Writes the expression for one lane's value."""

from collections import Counter

import torch

from stitch_compiler.emit.cpp import (
    AND,
    ATOM,
    BITS,
    C_TYPES,
    COMPARE,
    FUNCTIONS,
    PRODUCT,
    SUM,
    Code,
    function,
    literal,
)
from stitch_compiler.emit.idioms import local_name
from stitch_compiler.emit.loops import LoopWriter
from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Const, Expr, Guard, IndexValue, Load, Number, Op, Reduce
from stitch_compiler.ir.index import Index

LONG = 66
_PROMOTING = {
    *("add", "sub", "mul", "neg", "abs"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_left_shift"),
}
_TAKES_ANY_INTEGER = ("cast", "checked", "wrapped")


def bare(value: Number, dtype: torch.dtype) -> Code:
    """A literal for where C++ widens an int by itself."""
    return literal(value, torch.int32 if dtype == torch.int64 and abs(value) < 2**31 else dtype)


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
            code = self._indices.code(node.index)
            is_wide = any(atom in self._int64 for atoms in node.index.terms for atom in atoms)
            return code if is_wide else function(kind, [code])
        if isinstance(node, Load):
            element = f"{self._parameters[node.value]}[{self._offset(node, node.at[0], args).text}]"
            access = Code(element if node.value.dtype == node.dtype else f"{kind}({element})")
            if not node.mask:
                return access
            return function("where", [self._test(node.mask), access, bare(node.fill, node.dtype)])
        if isinstance(node, Guard):
            return function("where", [self._test(node.tests), *args])
        assert isinstance(node, Op)
        code = function(kind if node.name == "cast" else node.name, self._operands(node, args))
        # C++ widens small integers to int, where PyTorch wraps them around.
        is_promoted = node.dtype.itemsize < 4 and node.name in _PROMOTING
        stays_bool = node.dtype == torch.bool and code.precedence == BITS
        return function(kind, [code]) if is_promoted and not stays_bool else code

    def _operands(self, node: Op, args: list[Code]) -> list[Code]:
        """With sizes by name, and without the widening that C++ would do here by itself."""
        match node:
            case Op("div", (Reduce(over=over), Const(value)), torch.float32) if (
                self._indices.count(over).value.constant == value < 2**24
            ):
                return [args[0], self._indices.count(over).code]
        precedence = FUNCTIONS.get(node.name, ("", ATOM))[1]
        takes_any = node.name in _TAKES_ANY_INTEGER or precedence == COMPARE
        is_widened = node.name in ("add", "sub", "mul", "where")
        has_wide = is_widened and not all(isinstance(arg, Const) for arg in node.args[-2:])
        operands = []
        for arg, code in zip(node.args, args, strict=True):
            if isinstance(arg, IndexValue) and takes_any and arg not in self._known:
                code = self._indices.code(arg.index)
            elif isinstance(arg, Const) and (takes_any or has_wide):
                code = bare(arg.value, arg.dtype)
            operands.append(code)
        if size := self._picked_size(node):
            operands[1] = size
        return operands

    def _picked_size(self, check: Op) -> Code | None:
        """The size that a position is checked against, as that of the axis it is for."""
        is_check = check.name in ("checked", "wrapped")
        for load in (self._plan.target, *expr.loads(self._plan.body)) if is_check else ():
            for dim, pick in zip(load.picked, load.picks, strict=True):
                if pick is check and expr.number(load.value.shape[dim]) is check.args[1]:
                    return self._axes.dim(load.value, dim).code
        return None

    def _offset(self, load: Load, index: Index, picks: list[Code]) -> Code:
        """`index`, after the moves to the positions that are computed."""
        terms = []
        for dim, pick, code in zip(load.picked, load.picks, picks, strict=True):
            stride = load.value.strides[dim]
            named = self._axes.strides(load.value).get(stride.constant or 0)
            if stride != 1:
                wide = code if pick.dtype == torch.int64 else function("int64_t", [code])
                code = function("mul", [wide, (named or self._axes.literal(stride)).code])
            terms.append(code.at(PRODUCT))
        rest = self._indices.offset(load.value, index)
        if not terms or index == 0:
            return Code(" + ".join(terms), SUM) if terms else rest
        return Code(" + ".join([*terms, rest.at(PRODUCT if "-" in rest.text else SUM)]), SUM)

    def _hint(self, node: Expr) -> str:
        inner = node.inside if isinstance(node, Guard) else node
        if isinstance(inner, Load):
            return f"{self._parameters[inner.value]}_val"
        return local_name(node)

    def _test(self, tests: tuple[Index, ...]) -> Code:
        if tests not in self._known:
            texts = self._indices.tests(tests)
            if len(texts) == 1:
                return Code(texts[0], AND)
            self._known[tests] = self._names.new("inside")
            self._line(f"const bool {self._known[tests]} = {' && '.join(texts)};")
        return Code(self._known[tests])
