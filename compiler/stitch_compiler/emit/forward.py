"""Writes the forward pass: a function for each run of like layers, and `stitch::define`."""

import re
from collections.abc import Callable, Iterable, Sequence

from stitch_compiler.emit import cpp
from stitch_compiler.emit.cpp import C_TYPES, Indices, Names, comment, string
from stitch_compiler.emit.launchers import Launchers
from stitch_compiler.emit.layers import Carried, Found, Loop, Operand, Shared, rolled
from stitch_compiler.emit.statements import (
    TENSOR,
    Statement,
    Statements,
    heading,
    layout,
    method_of,
)
from stitch_compiler.emit.variables import Variables
from stitch_compiler.ir.graph import Value
from stitch_compiler.plan import Plan


def _type(value: Value) -> str:
    return f"Tensor<{C_TYPES[value.dtype]}>"


class _Body:
    """The lines of one function. Steps that quote the same Python make one paragraph."""

    def __init__(self, names: Names, indices: Indices, wanted: dict[Value, str]) -> None:
        self.names, self._indices, self._wanted = names, indices, wanted
        self.variables: dict[Operand, str] = {}
        self.lines: list[str] = []
        self._waiting: list[str] = []
        self._heading: list[str] = []

    def _declare(self, operand: Operand, value: Value) -> str:
        self.variables[operand] = self.names.new(self._wanted.get(value, value.name))
        return f"auto {self.variables[operand]} = "

    def variable(self, operand: Operand) -> str:
        """A tensor that another function declared is looked up by its name."""
        if operand not in self.variables:
            assert isinstance(operand, Value | Found)
            value = operand.first if isinstance(operand, Found) else operand
            head = f"{self._declare(operand, value)}p.find<{C_TYPES[value.dtype]}>"
            call = cpp.call(head, [string(operand.name)], ";", "  ")
            self._waiting.append(f"{call}  // {', '.join(layout(value, self._indices))}")
        return self.variables[operand]

    def state(self, statement: Statement, name: str, operands: Iterable[Operand]) -> None:
        variables = iter([self.variable(operand) for operand in operands])
        arguments = [re.sub(TENSOR, lambda _: next(variables), a) for a in statement.arguments]
        head = self._declare(statement.declares, statement.declares) if statement.declares else ""
        call = cpp.call(f"{head}p.{method_of(statement)}", [string(name), *arguments], ";", "  ")
        self._waiting.append(call)
        if statement.step and statement.method != "prepare":
            self.paragraph(heading(statement.step))

    def paragraph(self, comments: list[str], *lines: str) -> None:
        """Puts these comments over all that was stated since the last paragraph."""
        if not comments or comments != self._heading:
            self.lines += [""] * bool(self.lines) + comments
        self._heading = comments
        self.flush(*lines)

    def flush(self, *lines: str) -> None:
        self.lines += [*self._waiting, *lines]
        self._waiting = []


def _layer_class(loop: Loop) -> str:
    steps = (statement.first.step for statement in loop.body if statement.first.step)
    scopes = (scope for step in steps for origin in step.origins for scope in origin.scopes)
    return next((s.kind for s in scopes if s.path == loop.first_path), "")


def _has_steps(loop: Loop) -> bool:
    return any(statement.first.step for statement in loop.body)


def _function_name(loop: Loop) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?=[A-Z][a-z])", "_", _layer_class(loop) or "layer")
    return f"{words}_forward" if _has_steps(loop) else "layer_inputs"


def _operands(loop: Loop) -> list[Operand]:
    return list(dict.fromkeys(operand for s in loop.body for operand in s.operands))


def _relative(loop: Loop) -> Callable[[str], str]:
    def relative(path: str) -> str:
        inside = path.removeprefix(f"{loop.first_path}.")
        return inside if inside != path else re.sub(r"[._]\d+(?=[.:@]|$)", "", path)

    return relative


class Forward:
    def __init__(self, plan: Plan) -> None:
        self._names = Names(["i"])
        self._sizes = {size: self._names.new(size.name) for size in plan.graph.sizes}
        self._indices, self._variables = Indices(self._sizes), Variables(plan)
        self.launchers = Launchers(self._names, plan.steps)
        stated = Statements(plan, self.launchers, self._indices)
        sections = [[statement] for statement in stated.inputs], stated.blocks
        inputs, steps = (rolled(each) if stated.has_unique_names else [*each] for each in sections)
        self.loops = [part for part in (*inputs, *steps) if isinstance(part, Loop)]
        self.functions: list[str] = []

        functions = iter([self._names.new(_function_name(loop)) for loop in self.loops])
        parts = (part.hoisted if isinstance(part, Loop) else part for part in (*inputs, *steps))
        own = [statement for part in parts for statement in part]
        values = [*dict.fromkeys(v for s in own for v in (*s.operands, s.declares) if v)]
        self._define = _Body(self._names.inner(), self._indices, self._variables.wanted(values))

        self._define.lines = [
            f"  const int64_t {name} = p.size({string(size.name)}, {size.example});"
            for size, name in self._sizes.items()
        ]
        for section in (inputs, steps):
            for part in section:
                if isinstance(part, Loop):
                    self._repeat(part, next(functions))
                else:
                    self._state(part)
            self._define.flush()

    @property
    def define(self) -> str:
        return "\n".join(self._define.lines)

    def _state(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            self._define.state(statement, statement.name, statement.operands)

    def _repeat(self, loop: Loop, function: str) -> None:
        define = self._define
        for statement in loop.hoisted:
            self._state([statement])
            if statement.step:
                define.paragraph(heading(statement.step))
        lines, passed = [], dict[Carried | Shared, str]()
        for carried in (operand for operand in _operands(loop) if isinstance(operand, Carried)):
            initial = define.variable(carried.initial)
            is_taken = initial in passed.values() or Shared(carried.initial) in _operands(loop)
            if initial == self._carried_name(carried) and not is_taken:  # as the Python reuses it
                passed[carried] = define.variables.pop(carried.initial)
            else:
                passed[carried] = define.names.new(self._carried_name(carried))
                lines.append(f"  auto {passed[carried]} = {initial};")
        result = next(iter(passed.values()), None)
        passed |= {o: define.variable(o.value) for o in _operands(loop) if isinstance(o, Shared)}
        self._function(loop, function, passed)

        layer = "p.layer(i)" if loop.path is None else f"p.layer({string(loop.path)}, i)"
        head = f"{result} = {function}" if result else function
        define.paragraph(
            [],
            *lines,
            f"  for (int i = {loop.indices.start}; i < {loop.indices.stop}; ++i)",
            cpp.call(head, [layer, *self._sizes.values(), *passed.values()], ";", "    "),
        )
        define.variables |= {c.final: name for c, name in passed.items() if isinstance(c, Carried)}
        for output in loop.outputs:
            define.flush(f"  p.output({define.variable(output)});")

    def _carried_name(self, carried: Carried) -> str:
        value = carried.result
        if value.is_constant or value.hint == "statistics":  # of a norm that is folded
            return "gamma" if value.is_constant else value.hint
        return self._variables.python_name(value) or "hidden"

    def _function(self, loop: Loop, name: str, passed: dict[Carried | Shared, str]) -> None:
        values = [s.first.declares for s in loop.body if s.first.declares]
        values += [operand.first for operand in _operands(loop) if isinstance(operand, Found)]
        body = _Body(
            self._names.inner(), self._indices, self._variables.wanted(values, _relative(loop))
        )
        carried = [operand for operand in passed if isinstance(operand, Carried)]
        parameters = []
        for operand, outside in passed.items():
            is_carried = isinstance(operand, Carried)
            value = operand.result if isinstance(operand, Carried) else operand.value
            wanted = self._carried_name(operand) if isinstance(operand, Carried) else outside
            body.variables[operand] = body.names.new(wanted)
            reference = "&" * (is_carried and operand != carried[0])
            remark = ", ".join(layout(value, self._indices))
            parameters.append((f"{_type(value)}{reference} {body.variables[operand]}", remark))

        end = next((s for s in loop.body if len(s.ids) < len(loop.indices)), None)
        for statement in loop.body:
            if statement is end:
                given = f" {body.variables[carried[0]]}" if carried else ""
                body.paragraph(
                    ["  // After the last layer other steps follow, which stitch::define states."],
                    f"  if (p.index() == {loop.indices[-1]}) return{given};",
                )
            body.state(statement.first, statement.name, statement.operands)
        body.flush(
            *(f"  {body.variables[c]} = {body.variables[c.result]};" for c in carried[1:]),
            *(f"  return {body.variables[c.result]};" for c in carried[:1]),
        )
        result = _type(carried[0].result) if carried else "void"
        opening = ", ".join(["Program p", *(f"int64_t {size}" for size in self._sizes.values())])
        signature = _signature(f"{result} {name}", opening, parameters)
        self.functions.append("\n".join([_title(loop), *signature, *body.lines, "}"]))


def _title(loop: Loop) -> str:
    what = f"One {_layer_class(loop) or 'layer'}" if _has_steps(loop) else "One layer's inputs"
    first, last = loop.indices[0], loop.indices[-1]
    if loop.path is None:
        return f"// {what}, for i from {first} to {last}."
    return "// " + comment(f"{what}, for {loop.first_path} to {last}. Names are relative to it.")


def _signature(head: str, opening: str, tensors: Sequence[tuple[str, str]]) -> list[str]:
    """Each tensor has a line, with its layout as a comment."""
    if not tensors:
        return [f"{head}({opening}) {{"]
    parameters = [f"{head}({opening}", *(f"    {parameter}" for parameter, _ in tensors)]
    lines = [*(f"{line}," for line in parameters[:-1]), f"{parameters[-1]})"]
    width = max(map(len, lines[1:]))
    remarks = zip(lines[1:], tensors, strict=True)
    return [lines[0], *(f"{line:{width}}  // {remark}" for line, (_, remark) in remarks), "{"]
