"""A generated module as a program whose steps a reply can replace.

A statement in a layer's function adds a step to every layer. It is one unit, under the id that it
has in the first of them, and a reply that rewrites it rewrites them all.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from stitch_agents.coder.edits import dataflow, repeats, screen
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
from stitch_agents.jobs.graph import Graph
from stitch_runtime.source.definitions import (
    DEFINE,
    Definition,
    Piece,
    definitions,
    joined,
    reached,
)
from stitch_runtime.source.layers import Layer
from stitch_runtime.source.statements import Statement, body_of, states_steps
from stitch_runtime.source.steps import Outline, Step, outline

Bodies = Mapping[str, Sequence[Statement]]
"""Some statements of each function, by its name."""


def _all(bodies: Bodies) -> list[Statement]:
    return [statement for statements in bodies.values() for statement in statements]


@dataclass(frozen=True)
class Stitched(Program):
    wrapper: str
    cuda: str
    spreads: bool = False
    """Whether a change of steps reaches every like sequence of steps too."""

    @cached_property
    def _pieces(self) -> list[Definition]:
        return definitions(self.files[self.cuda])

    @cached_property
    def _outline(self) -> Outline:
        return outline(self.files[self.cuda])

    @cached_property
    def _functions(self) -> dict[str, Definition]:
        found = {piece.name: piece for piece in self._pieces if piece.name and states_steps(piece)}
        if DEFINE not in found:
            raise RefusedError(f"{self.cuda} has no function `void {DEFINE}(Program& p)`.")
        return found

    @cached_property
    def _forwards(self) -> dict[str, Forward]:
        return {name: Forward(body_of(piece)[1]) for name, piece in self._functions.items()}

    @cached_property
    def _units(self) -> dict[str, list[Step]]:
        """Each unit's steps, one for each layer."""
        found: dict[tuple[str, str], list[Step]] = {}
        for step in self._outline.steps:
            forward = self._forwards.get(step.site.function)
            if forward and step.site.written in forward.steps:
                found.setdefault((step.site.function, step.site.written), []).append(step)
        return {steps[0].id: steps for steps in found.values()}

    @cached_property
    def _tensors(self) -> set[str]:
        return {name.partition("@")[0] for name in self._outline.tensors}

    def _statement(self, unit: str) -> Statement:
        site = self._units[unit][0].site
        return self._forwards[site.function].steps[site.written]

    def _layers(self, function: str) -> list[Layer]:
        steps = (step for step in self._outline.steps if step.site.function == function)
        return list(dict.fromkeys(step.layer for step in steps)) or [Layer()]

    def _targets(self, ids: Iterable[str]) -> dict[str, list[str]]:
        """The ids as each function writes them, in the order of the file."""
        sites = [self._units[unit][0].site for unit in ids]
        found = {f: [s.written for s in sites if s.function == f] for f in self._functions}
        return {function: written for function, written in found.items() if written}

    def _needed_by(self, ids: Iterable[str]) -> Bodies:
        return {f: self._forwards[f].needed_by(own) for f, own in self._targets(ids).items()}

    def _used_by(self, ids: Iterable[str]) -> list[Definition]:
        return reached(self._pieces, _all(self._needed_by(ids)))

    @property
    def support(self) -> str:
        """The folder of the support headers, as the .cu file names it."""
        found = re.search(r'#\s*include\s*"([^"\n]*)stitch\.cuh"', self.files[self.cuda])
        return found[1] if found else ""

    @property
    def step_ids(self) -> list[str]:
        """In all layers."""
        return [step.id for step in self._outline.steps]

    @property
    def in_pytorch(self) -> frozenset[str]:
        """The steps that PyTorch runs, in all layers."""
        return frozenset(step.id for step in self._outline.steps if step.site.method == "external")

    @cached_property
    def _writers(self) -> dict[str, tuple[str, Statement]]:
        """By the name of each tensor. A later writer of that name only changes its layout."""
        found: dict[str, tuple[str, Statement]] = {}
        for function, forward in self._forwards.items():
            layer = self._layers(function)[0]
            for tensor, writer in forward.writers.items():
                found.setdefault(layer.name(original_name(tensor)), (function, writer))
        return found

    def _operators(self, ids: Sequence[str], graph: Graph) -> tuple[str, ...]:
        own = {(self._units[unit][0].site.function, self._statement(unit)) for unit in ids}
        written = [name for name, writer in self._writers.items() if writer in own]
        return graph.behind((name.partition(":")[0] for name in written), self._tensors)

    def _tiling(self, unit: str) -> str:
        used = reached(self._pieces, [self._statement(unit)])
        aliases = (piece.code for piece in used if re.search(r"\busing \w+ = \w+<", piece.code))
        outside_functions = (code for code in aliases if code.startswith(("struct", "using")))
        return " ".join(word for code in outside_functions for word in code.split())

    def units(self, graph: Graph) -> list[Unit]:
        launchers = {piece.name for piece in self._pieces if piece.name}
        statements = {unit: self._statement(unit) for unit in self._units}
        return [
            Unit(
                unit,
                " ".join(statements[unit].text[len(statements[unit].lead) :].split()),
                min(statements[unit].words & launchers, default=unit),
                self._operators([unit], graph),
                first.site.method == "external",
                tuple(step.id for step in later),
                self._tiling(unit),
            )
            for unit, (first, *later) in self._units.items()
            if not (first.site.method == "external" and unit in graph.draws)
        ]

    def resolve(self, name: str) -> list[str]:
        units = self._units.items()
        for named in (
            [unit for unit, steps in units if any(step.id == name for step in steps)],
            [unit for unit, steps in units if steps[0].site.written == name],
        ):
            if named:
                return named
        defined = [(p.name, p.words) for p in self._pieces if p.name and not states_steps(p)]
        users = {name} & {own for own, _ in defined}
        while more := {own for own, words in defined if words & users} - users:
            users |= more
        return [unit for unit in self._units if self._statement(unit).words & users]

    def whole(self, ids: Sequence[str], graph: Graph) -> tuple[str, ...]:
        """With the steps that share a tensor with them which the original does not have."""
        known = graph.operators.keys() | graph.tensors

        def private_to(unit: str) -> set[str]:
            step = self._units[unit][0]
            tensors = self._forwards[step.site.function].declared_for(self._statement(unit))
            names = (step.layer.name(t.first_string() or "") for t in tensors if t.role == "temp")
            return {name for name in names if name.partition("@")[0] not in known}

        private = {unit: private_to(unit) for unit in self._units if unit not in graph.draws}
        chosen = set(ids)
        while (
            more := {s for s in private for c in chosen if private[s] & private.get(c, set())}
            - chosen
        ):
            chosen |= more
        return tuple(unit for unit in self._units if unit in chosen)

    def _listing(self, pieces: Sequence[Piece], bodies: Bodies) -> str:
        texts = [piece.text.strip() for piece in pieces]
        for function, statements in bodies.items():
            lines = (f"  {s.text[len(s.lead) :].strip()}" for s in statements)
            head = body_of(self._functions[function])[0].strip()
            head = f"void {DEFINE}(Program& p) {{" if function == DEFINE else head
            texts.append("\n".join([head, *lines, "}"]))
        return "\n\n".join(texts)

    @staticmethod
    def _is_given(statement: Statement) -> bool:
        """Whether it declares a tensor of the original's, and not one of the compiler's own."""
        is_original = ":" not in original_name(statement) or statement.role == "view"
        return bool(statement.variable) and statement.role != "prepared" and is_original

    def excerpt(self, ids: Sequence[str], graph: Graph, blank: bool = False) -> Excerpt:
        needed, operators = self._needed_by(ids), self._operators(ids, graph)
        layers = max((len(self._units[unit]) for unit in ids), default=1)
        if blank:
            given = {f: [*filter(self._is_given, statements)] for f, statements in needed.items()}
            return Excerpt(self._listing([], given), operators, layers=layers)
        used, steps = self._used_by(ids), [self._statement(unit) for unit in ids]
        launchers = {d.name for d in used if any(d.name in s.words for s in steps)}
        others = (u for u in self._units if u not in ids and self._statement(u).words & launchers)
        own = self._targets(ids)
        shown = {f: [*needed[f], *self._forwards[f].handing_on(own[f])] for f in own}
        return Excerpt(self._listing(used, shown), operators, tuple(others), layers)

    def steps_unlike(self, other: "Stitched") -> tuple[str, ...]:
        """The steps of both, in all layers, whose statements or kernels differ."""

        def code(program: Stitched, unit: str) -> list[str]:
            pieces = (*_all(program._needed_by([unit])), *program._used_by([unit]))
            return sorted(piece.bare for piece in pieces)

        shared = (unit for unit in self._units if unit in other._units)
        unlike = (unit for unit in shared if code(self, unit) != code(other, unit))
        return tuple(step.id for unit in unlike for step in self._units[unit])

    def as_reply(self, ids: Sequence[str]) -> str:
        """The code that would put these steps back, if the Coder were shown only their tensors."""
        needed = self._needed_by(ids).items()
        hidden = {f: [s for s in statements if not self._is_given(s)] for f, statements in needed}
        return self._listing([Piece(d.text[len(d.lead) :]) for d in self._used_by(ids)], hidden)

    def _include(self, name: str) -> str:
        if name.startswith("<"):
            return f"#include {name}"
        header = re.sub(r"^stitch[^/]*/", "", name[1:-1])
        return f'#include "{self.support}{header}"'

    def _patches(self, pieces: Iterable[Definition], targets: Mapping[str, object]) -> Bodies:
        """A reply's statements by function. Its `stitch::define` may stand for a layer's."""
        given = {p.name: p for p in pieces if p.name in self._functions and p.code.endswith("}")}
        if len(targets) == 1 and DEFINE in given and not given.keys() & targets:
            given = {next(iter(targets)): given[DEFINE]}
        patches = {}
        for function, piece in given.items():
            assert function is not None
            path = self._layers(function)[0].path  # which the task's ids begin with
            text = piece.text.replace(f'("{path}.', '("') if path else piece.text
            statements = body_of(Definition(text))[1]
            present = {s.bare for s in self._forwards[function].statements}
            if function in targets:
                patches[function] = statements
            elif any(s.code and s.bare not in present for s in statements):
                raise RefusedError(f"{function} has no step of this task. Leave it alone.")
        return patches

    def _patched(
        self,
        function: str,
        ids: Sequence[str],
        given: Sequence[Statement],
        new: Sequence[Definition],
    ) -> Definition:
        def is_returned(written: str) -> bool:
            names = (layer.name(written) for layer in self._layers(function))
            return any(f'"tensor": "{name}"' in self.files[self.wrapper] for name in names)

        before, (head, _, tail) = self._forwards[function], body_of(self._functions[function])
        launchers = dataflow.signatures([*self._pieces, *new])
        known = dataflow.unwritten(before, dataflow.signatures(self._pieces))

        def edited(old: Forward, ids: Sequence[str], given: Sequence[Statement]) -> Forward:
            forward = old.replaced(ids, given).without_orphans(old, is_returned)
            for name, fault in dataflow.unwritten(forward, launchers).items():
                if name not in known:
                    raise RefusedError(fault)
            return forward

        after = edited(before, ids, given)
        for there in repeats.elsewhere(before, ids, given) if self.spreads else ():
            with suppress(RefusedError):  # a later step needs what the edit leaves out
                after = edited(after, *there)
        return Definition(head + joined(after.statements) + tail)

    def rewritten(
        self, ids: Sequence[str], code: str, blank: bool = False
    ) -> tuple[Self, tuple[str, ...]]:
        includes, pieces = screen.read_code(code)
        new, targets = [p for p in pieces if p.name not in self._functions], self._targets(ids)
        patches = self._patches(pieces, targets)
        if blank:
            for function in (function for function in targets if function not in patches):
                raise RefusedError(f"The code has no {function}, so it adds no step.")
            unseen = {piece.name for piece in self._pieces} - {piece.name for piece in pieces}
            for name in (word for piece in pieces for word in piece.words & unseen):
                raise RefusedError(f"The code uses {name} without defining it.")
        elif not (patches or {p.name for p in new} & {p.name for p in self._used_by(ids)}):
            raise RefusedError(
                f"The code replaces none of the definitions shown, and has no {DEFINE}."
            )

        changed = {
            self._functions[f]: self._patched(f, targets[f], patches[f], new) for f in patches
        }
        old = [changed.get(piece, piece) for piece in self._pieces]
        place = min(map(self._pieces.index, self._functions.values()))
        result = merged(old, new, self._used_by(ids), place)
        dropped = {d.name for d in reached(self._pieces, self._functions.values())}
        dropped -= {d.name for d in reached(result, (d for d in result if states_steps(d)))}
        result = with_includes(
            [d for d in result if d.name not in dropped], [*map(self._include, includes)]
        )

        after = replace(self, files={**self.files, self.cuda: joined(result)})
        if after._repeated_ids > self._repeated_ids:
            raise RefusedError("Each step needs an id of its own, in every layer.")
        wrapper = without_fallbacks(self.files[self.wrapper], self.in_pytorch - after.in_pytorch)
        stated = {step for statement in _all(patches) for step in statement.steps}
        added = {u for u, (first, *_) in after._units.items() if first.site.written in stated}
        steps = tuple(u for u in after._units if u in ids or u in added - self._units.keys())
        return replace(after, files={**after.files, self.wrapper: wrapper}), steps

    @property
    def _repeated_ids(self) -> int:
        ids = [step.id for step in self._outline.steps if step.site.method != "prepare"]
        return len(ids) - len(set(ids))
