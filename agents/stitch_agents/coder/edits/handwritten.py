"""The user's own CUDA, in files or in Python strings, as a program of replaceable kernels."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from stitch_agents.coder.edits import python_text, screen
from stitch_agents.coder.edits.program import (
    Excerpt,
    Files,
    Program,
    RefusedError,
    Unit,
    merged,
    with_includes,
)
from stitch_agents.jobs.graph import Graph
from stitch_runtime.source.definitions import Definition, definitions, joined, reached

Source = tuple[str, int]
"""A file, and for Python, which of its strings that hold kernels."""


def _strings(text: str) -> list[ast.Constant]:
    nodes = list(ast.walk(python_text.parse(text)))
    formatted = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    return [
        node
        for node in nodes
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and "__global__" in node.value
        and node not in formatted
    ]


def _sources_in(files: Files) -> Iterator[Source]:
    for name, text in files.items():
        if "__global__" in text:
            count = len(_strings(text)) if name.endswith(".py") else 1
            yield from ((name, index) for index in range(count))


@dataclass(frozen=True)
class Handwritten(Program):
    sources: tuple[Source, ...]
    words: frozenset[str] = frozenset()
    """Those of the host code as the user wrote it. No reply adds to them."""

    @staticmethod
    def of(files: Files) -> "Handwritten":
        program = Handwritten(files, tuple(_sources_in(files)))
        pieces = (piece for pieces in program._pieces.values() for piece in pieces)
        return replace(program, words=screen.host_words(pieces))

    def text_of(self, source: Source) -> str:
        name, index = source
        text = self.files[name]
        return str(_strings(text)[index].value) if name.endswith(".py") else text

    def with_text(self, source: Source, text: str) -> Self:
        name, index = source
        if name.endswith(".py"):
            text = python_text.with_literal(
                self.files[name], _strings(self.files[name])[index], text
            )
        return replace(self, files={**self.files, name: text})

    @cached_property
    def _pieces(self) -> dict[Source, list[Definition]]:
        return {source: definitions(self.text_of(source)) for source in self.sources}

    @cached_property
    def _kernels(self) -> dict[str, tuple[Source, Definition]]:
        return {
            piece.name: (source, piece)
            for source, pieces in self._pieces.items()
            for piece in pieces
            if piece.name and piece.is_kernel
        }

    def units(self, graph: Graph) -> list[Unit]:
        return [
            Unit(name, " ".join(kernel.code.partition("{")[0].split()), name)
            for name, (_, kernel) in self._kernels.items()
        ]

    def resolve(self, name: str) -> list[str]:
        if name in self._kernels:
            return [name]
        named = [
            piece for pieces in self._pieces.values() for piece in pieces if piece.name == name
        ]
        return [kernel for kernel in self._kernels if any(kernel in piece.words for piece in named)]

    def _shown(self, ids: Sequence[str]) -> tuple[Source, list[Definition]]:
        """The kernels in the first one's source, what launches them, and all that those use."""
        source = self._kernels[ids[0]][0]
        pieces = self._pieces[source]
        return source, reached(pieces, [p for p in pieces if p.name and p.words.intersection(ids)])

    def excerpt(self, ids: Sequence[str], graph: Graph, blank: bool = False) -> Excerpt:
        code = "\n\n".join(piece.text.strip() for piece in self._shown(ids)[1])
        return Excerpt(code, graph.behind(graph.operators, ()))

    def rewritten(
        self, ids: Sequence[str], code: str, blank: bool = False
    ) -> tuple[Self, tuple[str, ...]]:
        source, shown = self._shown(ids)
        old = self._pieces[source]
        includes, new = screen.read_code(code)
        if not {piece.name for piece in new} & {piece.name for piece in shown}:
            raise RefusedError("The code replaces none of the definitions shown. Keep their names.")
        if any(not name.startswith("<") for name in includes):
            raise RefusedError("Only system headers can be included.")
        screen.check_host_words(new, old, self.words)
        result = merged(old, new, shown, old.index(shown[-1]) + 1)
        launched = {word for piece in result for word in piece.words if word != piece.name}
        was_launched = {word for piece in old for word in piece.words if word != piece.name}
        result = [p for p in result if p not in shown or p.name not in was_launched - launched]
        kernels = (p.name for p in result if p.is_kernel and (p.name in ids or p not in old))
        if not (steps := tuple(filter(None, kernels))):
            raise RefusedError("The code leaves no kernel in place of those that it replaces.")
        text = joined(with_includes(result, [f"#include {name}" for name in includes]))
        return self.with_text(source, text), steps
