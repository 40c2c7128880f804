"""Every step that a `.cu` file adds at run time, with the lines that state it and its kernels.

It follows `stitch::define` through loops, conditions and layer functions, without compiling
anything. The editor calls it on half-typed text, so it searches for the few constructs that matter
and skips whatever lies between them: a mistake hides no step but its own.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from stitch_runtime.source.definitions import DEFINE, definitions, end_of, masked, string_at
from stitch_runtime.source.layers import Layer, integer
from stitch_runtime.source.statements import CALL, STEP_METHODS

MAX_ITERATIONS = 20_000
"""Of all loops together, so that a mistyped limit cannot hang the editor."""

_DISABLED = re.compile(r"#\s*if\s+0\b.*?#\s*(?:else|elif|endif)\b", re.DOTALL)
_KERNEL = re.compile(r"__global__(?:\s|\w+\s|__\w+__\s*\([^{;]*?\))*?(?!__\w+__)(\w+)\s*\([^;{]*\{")
_FUNCTION = re.compile(r"(?<![\w:])([\w:]+)\s*\(([^(){};]*\b(Program|Launch)\b[^(){};]*)\)\s*\{")
_CONSTRUCT = re.compile(
    rf"{CALL}|(?<![\w.])(?:(?P<function>\w+)\s*\("
    r"|(?P<variable>\w+)\s*=(?P<value>[^=;][^;\n]*);)"
)
_CONSTANT = re.compile(r"^(?:static\s+)?const(?:expr)?\s+\w+\s+(\w+)\s*=([^;]*);", re.MULTILINE)
_COUNTING = re.compile(
    r"[\w\s:]*?(?P<name>\w+)\s*=(?P<first>[^;]+);(?P<condition>[^;]+);"
    r"\s*(?:(?:\+\+|--)\s*(?P=name)|(?P=name)\s*(?:\+\+|--|[-+]=(?P<stride>[^;]+)))\s*"
)
_LAUNCH = re.compile(r"<<<|(?:\blaunch_early|::launch)\s*\(")
_RETURNS = re.compile(r"[\s{]*return\b")
_LAYER = re.compile(r'(.*)\.\s*layer\s*\(\s*(?:("[^"]*")\s*,)?(.*)\)\s*', re.DOTALL)
_SOURCE_AND_LAUNCHER = re.compile(r'"[^"]*"\s*,\s*("[^"]*")\s*,\s*(\w*)')
_QUOTED = re.compile(
    r"\s*// (?P<file>.+?\.py):(?P<line>\d+)  (?P<code>.*?)(?:\.{3})?(?:  \(a change of.*)?"
)

Span = tuple[int, int]
Variables = dict[str, int | Layer]


@dataclass(frozen=True)
class Citation:
    """A line of Python that a step stands for."""

    file_name: str
    line: int
    code: str = ""
    """How that line began."""

    def find(self, lines: list[str]) -> int:
        """Where the line is now. A new comment moves it, and leaves the program valid."""
        numbered = enumerate(lines, 1)
        same = (n for n, line in numbered if self.code and line.strip().startswith(self.code))
        return min(same, key=lambda n: abs(n - self.line), default=self.line)


def citations_in(source: str) -> list[Citation]:
    """Of a step's source, such as "modeling_llama.py:65 from model.py:14": innermost first."""
    places = re.finditer(r"(.*?):(\d+)(?: from |$)", source)
    return [Citation(place[1], int(place[2])) for place in places]


@dataclass(frozen=True)
class Site:
    """A call that adds a step. In a layer function, it adds one for each layer."""

    written: str
    """The id as it stands there."""
    method: str
    function: str
    line: int
    """Like every line here, counted from 1."""
    lines: range
    """With its comments and the tensors that are declared for it."""
    citations: tuple[Citation, ...]
    kernels: tuple[int, ...]
    """The line of each `__global__` that it launches."""


@dataclass(frozen=True)
class Step:
    id: str
    site: Site
    layer: Layer


@dataclass(frozen=True)
class Outline:
    steps: tuple[Step, ...]
    """In the order that they are added, with the preparations."""
    tensors: frozenset[str]
    """The names of those that own their memory."""

    def step(self, id: str) -> Step | None:
        return next((step for step in self.steps if step.id == id), None)


def kernel_lines(code: str) -> dict[str, int]:
    """The line of each kernel's definition, in text whose comments are blanked out."""
    found = reversed(list(_KERNEL.finditer(code)))
    return {kernel[1]: code.count("\n", 0, kernel.start()) + 1 for kernel in found}


def arguments_at(code: str, start: int, limit: int) -> tuple[list[Span], int]:
    """Of the brackets that open just before `start`, and where those end."""
    spans, depth = [], 0
    for mark in re.compile(r"[(\[{}\]),]").finditer(code, start, limit):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth < 0 or (depth == 0 and mark[0] == ","):
            spans.append((start, mark.start()))
            start = mark.end()
        if depth < 0:
            return spans, start
    return [*spans, (start, limit)], limit


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._lines = text, text.split("\n")
        self._code = _DISABLED.sub(lambda found: re.sub(r"\S", " ", found[0]), masked(text))
        self._starts = [0, *(found.end() for found in re.finditer("\n", text))]
        self._functions: dict[str, tuple[list[str], Span]] = {}
        self._launched: dict[str, tuple[int, ...]] = {}
        self._sites: dict[int, Site] = {}
        self._last_lines: dict[str, int] = {}
        self._calling: list[str] = []
        self._iterations = 0
        self._constants: Variables = {}
        self.steps: list[Step] = []
        self.tensors: set[str] = set()

        for found in _CONSTANT.finditer(self._code):
            self._assign(self._constants, found[1], self._value(found.span(2), self._constants))
        kernels, heads = kernel_lines(self._code), list(_FUNCTION.finditer(self._code))
        for head, limit in zip(heads, [*(h.start() for h in heads[1:]), len(text)], strict=False):
            if head[3] == "Launch":
                body = self._code[head.end() : min(end_of(self._code, head.end() - 1), limit)]
                words = dict.fromkeys(re.findall(r"\w+", body))
                self._launched[head[1]] = tuple(kernels[w] for w in words if w in kernels)
            else:  # It is taken to reach the next one, so that a stray brace ends nothing.
                names = [re.sub(r"(?s).*\W", "", each.strip()) for each in head[2].split(",")]
                self._functions[head[1]] = names, (head.end(), limit)

    def call(self, function: str, arguments: list[int | Layer | None]) -> None:
        if function in self._functions and function not in self._calling:
            (parameters, body), variables = self._functions[function], dict(self._constants)
            for name, value in zip(parameters, arguments, strict=False):
                self._assign(variables, name, value)
            self._calling.append(function)
            self._run(body, variables)
            self._calling.pop()

    @staticmethod
    def _assign(variables: Variables, name: str, value: int | Layer | None) -> None:
        if value is None:
            variables.pop(name, None)
        else:
            variables[name] = value

    @staticmethod
    def _integer(expression: str, variables: Variables) -> int | None:
        numbers = {n: v.index if isinstance(v, Layer) else v for n, v in variables.items()}
        known = {name: number for name, number in numbers.items() if number is not None}
        return integer(re.sub(r"\.\s*index\(\)", "", expression), known)

    def _value(self, span: Span, variables: Variables) -> int | Layer | None:
        expression, found = self._code[slice(*span)].strip(), _LAYER.fullmatch(self._code, *span)
        if expression in variables:
            return variables[expression]
        if not (found and isinstance(outer := self._value(found.span(1), variables), Layer)):
            return self._integer(expression, variables)
        path = string_at(self._text, found.start(2)) if found[2] else None
        return outer.inner(path, self._integer(found[3], variables))

    def _run(self, span: Span, variables: Variables) -> None:
        position, end = span
        while found := _CONSTRUCT.search(self._code, position, end):
            position = found.end()
            if found["method"]:
                self._state(found, variables.get(found["object"]), end)
            elif found["variable"]:
                position = found.start("value")
                value = self._value(found.span("value"), variables)
                self._assign(variables, found["variable"], value)
            elif found["function"] in ("for", "if"):
                position = self._control(found["function"], position, end, variables)
            elif found["function"] in self._functions:
                spans = arguments_at(self._code, position, end)[0]
                self.call(found["function"], [self._value(each, variables) for each in spans])

    def _statement(self, start: int, limit: int) -> Span:
        """What a `for`, an `if` or an `else` governs. An `else` that follows is not part of it."""
        first = re.compile(r"\s*(?:(\{)|(for|if)\s*\()?").match(self._code, start, limit)
        assert first is not None
        if first[1]:
            return start, arguments_at(self._code, first.end(), limit)[1]
        if not first[2]:
            return start, self._code.find(";", start, limit) + 1 or limit
        end = self._statement(arguments_at(self._code, first.end(), limit)[1], limit)[1]
        return start, (self._otherwise(end, limit)[1] if first[2] == "if" else end)

    def _otherwise(self, start: int, limit: int) -> Span:
        found = re.compile(r"\s*else\b").match(self._code, start, limit)
        return self._statement(found.end(), limit) if found else (start, start)

    def _control(self, keyword: str, start: int, limit: int, variables: Variables) -> int:
        """Runs a loop or a condition, and returns where it ends."""
        after = arguments_at(self._code, start, limit)[1]
        if after == limit:
            return start
        header, body = self._code[start : after - 1], self._statement(after, limit)
        if keyword == "for":
            for _ in self._counting(header, variables):
                self._run(body, variables)
            return body[1]
        holds, otherwise = self._integer(header, variables), self._otherwise(body[1], limit)
        if holds and _RETURNS.match(self._code, *body):
            return limit
        for branch in (body, otherwise) if holds is None else [body if holds else otherwise]:
            self._run(branch, variables)
        return otherwise[1]

    def _counting(self, header: str, variables: Variables) -> Iterator[None]:
        """Sets the counter for each iteration. A loop that cannot be counted runs once."""
        if not (loop := _COUNTING.fullmatch(header)):
            yield
            return
        sign = "-" * bool(re.search("-[-=]", header))
        name, stride = loop["name"], self._integer(f"{sign}({loop['stride'] or 1})", variables)
        self._assign(variables, name, index := self._integer(loop["first"], variables))
        if index is None or not stride or self._integer(loop["condition"], variables) is None:
            variables.pop(name, None)
            yield
            return
        while self._integer(loop["condition"], variables) and self._iterations < MAX_ITERATIONS:
            self._iterations += 1
            yield
            variables[name] = index = index + stride

    def _state(self, call: re.Match[str], layer: int | Layer | None, limit: int) -> None:
        written = string_at(self._text, call.end())
        if written is None or not isinstance(layer, Layer):
            return
        if call["method"] in STEP_METHODS:
            if call.start() not in self._sites:
                self._sites[call.start()] = self._site(call, written, limit)
            self.steps.append(Step(layer.name(written), self._sites[call.start()], layer))
        elif call["method"] not in ("size", "layer", "view", "find"):
            self.tensors.add(layer.name(written))

    def _site(self, call: re.Match[str], written: str, limit: int) -> Site:
        function, end = self._calling[-1], self._statement(call.end(), limit)[1]
        line, last, opening = (
            bisect_right(self._starts, position)
            for position in (call.start(), end - 1, self._functions[function][1][0])
        )
        first = line  # of its paragraph, which opens with the Python lines of all its steps
        while first > opening + 1 and self._lines[first - 2].strip():
            first -= 1
        quotes = filter(None, map(_QUOTED.fullmatch, self._lines[first - 1 : line - 1]))
        citations = [Citation(q["file"], int(q["line"]), q["code"].rstrip()) for q in quotes]
        given = _SOURCE_AND_LAUNCHER.match(self._code, call.end(), end)
        source = string_at(self._text, given.start(1)) if given else None
        citations += citations_in(source or "")[bool(citations) :]
        lines = range(min(line, max(first, self._last_lines.get(function, 0) + 1)), last + 1)
        self._last_lines[function] = last
        kernels = self._launched.get(given[2], ()) if given else ()
        return Site(written, call["method"], function, line, lines, tuple(citations), kernels)


@lru_cache(8)
def outline(text: str) -> Outline:
    reader = _Reader(text.removeprefix("\ufeff").replace("\r\n", "\n"))
    reader.call(DEFINE, [Layer()])
    return Outline(tuple(reader.steps), frozenset(reader.tensors))


def name_at(text: str, line: int) -> str | None:
    """The step, kernel or launcher on this line. In a layer's function, the first layer's step."""
    steps = outline(text).steps
    for position in (n for n, step in enumerate(steps) if line in step.site.lines):
        return next((s.id for s in steps[position:] if s.site.method != "prepare"), None)
    last = 1
    for definition in definitions(text.removeprefix("\ufeff")):
        blank = len(definition.text) - len(definition.text.lstrip())
        first = last + definition.text.count("\n", 0, blank)
        last += definition.text.count("\n")
        if first <= line <= last and (definition.is_kernel or _LAUNCH.search(definition.code)):
            return definition.name
    return None
