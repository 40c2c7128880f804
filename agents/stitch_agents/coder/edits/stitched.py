"""A stitched pair as a program whose steps a reply can replace."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Self

from stitch_agents.coder.edits import screen
from stitch_agents.coder.edits.forward import Forward, original_name
from stitch_agents.coder.edits.program import (
    Excerpt,
    Program,
    RefusedError,
    Unit,
    merged,
    with_includes,
)
from stitch_agents.coder.edits.python_text import without_fallbacks
from stitch_agents.coder.edits.statements import Statement, body_of
from stitch_agents.jobs.graph import Graph
from stitch_runtime.source.definitions import (
    DEFINE,
    Definition,
    Piece,
    definitions,
    joined,
    reached,
)


def _listing(pieces: Sequence[Piece], statements: Sequence[Piece]) -> str:
    body = "\n".join(f"  {s.text[len(s.lead) :].strip()}" for s in statements)
    define = f"void {DEFINE}(Program& p) {{\n{body}\n}}"
    return "\n\n".join([*(piece.text.strip() for piece in pieces), define])


@dataclass(frozen=True)
class Stitched(Program):
    wrapper: str
    cuda: str

    @cached_property
    def _pieces(self) -> list[Definition]:
        return definitions(self.files[self.cuda])

    @cached_property
    def _define(self) -> Definition:
        for piece in self._pieces:
            if piece.name == DEFINE:
                return piece
        raise RefusedError(f"{self.cuda} has no function `void {DEFINE}(Program& p)`.")

    @cached_property
    def _forward(self) -> Forward:
        return Forward(body_of(self._define)[1])

    @cached_property
    def _tensors(self) -> set[str]:
        return {original_name(s) for s in self._forward.declarations.values() if s.role != "view"}

    @property
    def support(self) -> str:
        """The folder of the support headers, as the .cu file names it."""
        found = re.search(r'#\s*include\s*"([^"\n]*)stitch\.cuh"', self.files[self.cuda])
        return found[1] if found else ""

    @property
    def in_pytorch(self) -> frozenset[str]:
        """The steps that PyTorch runs."""
        steps = self._forward.steps.items()
        return frozenset(step for step, s in steps if s.calls[step] == "external")

    def _used_by(self, ids: Sequence[str]) -> list[Definition]:
        return reached(self._pieces, self._forward.needed_by(ids))

    def _operators(self, ids: Sequence[str], graph: Graph) -> tuple[str, ...]:
        forward = self._forward
        first: dict[str, Piece] = {}  # a later writer of the same name only changes its layout
        for tensor, writer in forward.writers.items():
            first.setdefault(original_name(tensor), writer)
        statements = {forward.steps[step] for step in ids}
        written = [name for name, writer in first.items() if writer in statements]
        return graph.behind((name.partition(":")[0] for name in written), self._tensors)

    def units(self, graph: Graph) -> list[Unit]:
        launchers = {piece.name for piece in self._pieces if piece.name}
        return [
            Unit(
                step,
                " ".join(statement.text[len(statement.lead) :].split()),
                min(statement.words & launchers, default=step),
                self._operators([step], graph),
                statement.calls[step] == "external",
            )
            for step, statement in self._forward.steps.items()
            if not (statement.calls[step] == "external" and step in graph.draws)
        ]

    def resolve(self, name: str) -> list[str]:
        steps = self._forward.steps
        if name in steps:
            return [name]
        named = [(p.name, p.words) for p in self._pieces if p.name and p.name != DEFINE]
        users = {name} & {own for own, _ in named}
        while more := {own for own, words in named if words & users} - users:
            users |= more
        return [step for step, statement in steps.items() if statement.words & users]

    def whole(self, ids: Sequence[str], graph: Graph) -> tuple[str, ...]:
        """With the steps that share a tensor with them which the original does not have."""
        forward, known = self._forward, graph.operators.keys() | graph.tensors
        private = {
            step: {
                tensor
                for tensor in forward.declared_for(statement)
                if tensor.role == "temp" and original_name(tensor) not in known
            }
            for step, statement in forward.steps.items()
            if step not in graph.draws
        }
        chosen = set(ids)
        while (
            more := {s for s in private for c in chosen if private[s] & private.get(c, set())}
            - chosen
        ):
            chosen |= more
        return tuple(step for step in forward.steps if step in chosen)

    def _blank(self, ids: Sequence[str]) -> list[Statement]:
        """The declarations of these steps' tensors, without the compiler's own."""
        tensors = [s for s in self._forward.needed_by(ids) if s.variable and s.role != "prepared"]
        return [s for s in tensors if ":" not in original_name(s) or s.role == "view"]

    def excerpt(self, ids: Sequence[str], graph: Graph, blank: bool = False) -> Excerpt:
        needed, operators = self._forward.needed_by(ids), self._operators(ids, graph)
        if blank:
            return Excerpt(_listing([], self._blank(ids)), operators)
        used = self._used_by(ids)
        steps = [self._forward.steps[step] for step in ids]
        launchers = {d.name for d in used if any(d.name in s.words for s in steps)}
        others = (step for step, s in self._forward.steps.items() if s.words & launchers)
        return Excerpt(_listing(used, needed), operators, tuple(s for s in others if s not in ids))

    def as_reply(self, ids: Sequence[str]) -> str:
        """The code that would put these steps back, if the Coder were shown only their tensors."""
        shown = {s.bare for s in self._blank(ids)}
        statements = [s for s in self._forward.needed_by(ids) if s.bare not in shown]
        return _listing([Piece(d.text[len(d.lead) :]) for d in self._used_by(ids)], statements)

    def _include(self, name: str) -> str:
        if name.startswith("<"):
            return f"#include {name}"
        return f'#include "{self.support}{PurePosixPath(name[1:-1]).name}"'

    def rewritten(
        self, ids: Sequence[str], code: str, blank: bool = False
    ) -> tuple[Self, tuple[str, ...]]:
        includes, pieces = screen.read_code(code)
        new = [piece for piece in pieces if piece.name != DEFINE]
        defines = [piece for piece in pieces if piece.name == DEFINE and piece.code.endswith("}")]
        if blank:
            if not defines:
                raise RefusedError(f"The code has no {DEFINE}, so it adds no step.")
            unseen = {piece.name for piece in self._pieces} - {piece.name for piece in new}
            for name in (word for piece in pieces for word in piece.words & unseen):
                raise RefusedError(f"The code uses {name} without defining it.")
        elif not (defines or {p.name for p in new} & {p.name for p in self._used_by(ids)}):
            raise RefusedError(
                f"The code replaces none of the definitions shown, and has no {DEFINE}."
            )

        before = after = self._forward
        if defines:
            after = before.replaced(ids, body_of(defines[-1])[1])
            after = after.without_orphans(before, self.files[self.wrapper])
        head, _, tail = body_of(self._define)
        define = Definition(head + joined(after.statements) + tail)
        place = self._pieces.index(self._define)
        old = [*self._pieces[:place], define, *self._pieces[place + 1 :]]
        result = merged(old, new, self._used_by(ids), place)
        dropped = {d.name for d in reached(self._pieces, before.statements)}
        dropped -= {d.name for d in reached(result, after.statements)}
        result = with_includes(
            [d for d in result if d.name not in dropped], [*map(self._include, includes)]
        )

        in_pytorch = {step for step, s in after.steps.items() if s.calls[step] == "external"}
        wrapper = without_fallbacks(self.files[self.wrapper], self.in_pytorch - in_pytorch)
        files = {self.cuda: joined(result), self.wrapper: wrapper}
        steps = (step for step in after.steps if step in ids or step not in before.steps)
        return replace(self, files=files), tuple(steps)
