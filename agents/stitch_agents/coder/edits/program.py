"""A candidate's source, as the Planner and the Coder see it and as a reply may change it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from stitch_agents.jobs.graph import Graph
from stitch_runtime.cache import digest
from stitch_runtime.source.definitions import Definition

Files = Mapping[str, str]
"""Text by relative path."""


class RefusedError(Exception):
    """A reply cannot be used. The message tells the Coder why."""


@dataclass(frozen=True)
class Unit:
    """What a task can name: a step of a generated module, or a kernel of the user's own."""

    id: str
    code: str
    """The statement that adds the step, or the kernel's signature."""
    kind: str
    """Equal for units that share their code."""
    operators: tuple[str, ...] = ()
    in_pytorch: bool = False
    repeats: tuple[str, ...] = ()
    """The steps that the same statement adds in later layers. They change with this one."""
    tiling: str = ""
    """The building block that its kernel runs on, with its parameters."""


@dataclass(frozen=True)
class Excerpt:
    """All that the Coder needs for some units."""

    code: str
    operators: tuple[str, ...] = ()
    shared_with: tuple[str, ...] = ()
    """Other units that use this code."""
    layers: int = 1
    """How many times its statements run."""


@dataclass(frozen=True)
class Program(ABC):
    files: Files
    """The only ones that a reply can change."""

    @property
    def digest(self) -> str:
        return digest(*(part for file in sorted(self.files.items()) for part in file))

    def is_like(self, other: "Program") -> bool:
        """Whether they differ in layout at most."""
        return all(text.split() == other.files[name].split() for name, text in self.files.items())

    @abstractmethod
    def units(self, graph: Graph) -> list[Unit]: ...

    @abstractmethod
    def resolve(self, name: str) -> list[str]:
        """The units that have this id, or that use a kernel or function of this name."""

    @abstractmethod
    def excerpt(self, ids: Sequence[str], graph: Graph, blank: bool = False) -> Excerpt:
        """With `blank`, it holds the tensors and operators, and none of the present code."""

    @abstractmethod
    def rewritten(
        self, ids: Sequence[str], code: str, blank: bool = False
    ) -> tuple[Self, tuple[str, ...]]:
        """With `code` in place of these units, and the ids of the units that it has there now."""

    def changed(self, ids: Sequence[str], code: str, blank: bool) -> tuple[Self, tuple[str, ...]]:
        """As `rewritten`, but code that only repeats what the Coder was shown is refused."""
        program, steps = self.rewritten(ids, code, blank)
        if not blank and program.is_like(self):
            raise RefusedError("The code is the same as before.")
        return program, steps


def merged(
    old: Sequence[Definition], new: Sequence[Definition], shown: Sequence[Definition], end: int
) -> list[Definition]:
    """Each of `new` in place of its namesake, or else before those that may use it, or at `end`."""
    places = {d.name: index for index, d in reversed(list(enumerate(old))) if d.name}
    present, allowed = {d.bare for d in old}, {d.name for d in shown}
    new = [d for d in new if d.name in allowed or d.bare not in present]
    for name in (d.name for d in new if d.name in places and d.name not in allowed):
        raise RefusedError(f"The name {name} belongs to code outside this task. Choose another.")
    added: dict[int, list[Definition]] = {}
    for position, definition in enumerate(new):
        later = (places[d.name] for d in new[position:] if d.name in places)
        place = places.get(definition.name or "", min(later, default=end))
        text = f"\n\n{definition.text.strip()}"
        if definition.name in places and not definition.lead.strip():
            text = old[place].lead + definition.text.strip()
        added.setdefault(place, []).append(Definition(text))
    replaced = {definition.name for definition in new} - {None}
    result = []
    for index, definition in enumerate(old):
        result += added.pop(index, []) + [definition] * (definition.name not in replaced)
    return result + added.get(len(old), [])


def with_includes(old: Sequence[Definition], lines: Sequence[str]) -> list[Definition]:
    """The missing ones come after those that open the file."""
    present = {definition.bare for definition in old}
    new = [Definition(f"\n{line}") for line in lines if Definition(line).bare not in present]
    place = next((n for n, d in enumerate(old) if not d.code.startswith("#include")), len(old))
    if new and place == 0:
        new.append(Definition("\n"))
    return [*old[:place], *new, *old[place:]]
