"""What Stitch checks as one: a pair, a module class that has none yet, or a lone `.cu` file."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from stitch_agents.jobs import DeclaredPair, Finding, JobError, Target
from stitch_agents.jobs.settings import declared_pairs, read_settings
from stitch_runtime import last_run
from stitch_runtime.build import read_sources
from stitch_runtime.errors import StitchError
from stitch_runtime.record import Record, read_record, source_hash
from stitch_server.lsp.syntax.project import Project

SETTINGS = "pyproject.toml"
_NAMED_SOURCE = re.compile(r"""["']([\w./-]+\.(?:cuh?|cpp|cc|h))["']""")

Key = tuple[Target, Target | None]


@dataclass(frozen=True)
class Unit:
    target: Target
    candidate: Target | None = None
    record: Record | None = field(default=None, compare=False)
    declared: DeclaredPair | None = field(default=None, compare=False)
    files: frozenset[Path] = field(default=frozenset(), compare=False)
    """All that its verdict depends on."""
    changed: tuple[str, ...] = field(default=(), compare=False)
    """The names of the sources that are no longer those that were stitched."""

    @property
    def key(self) -> Key:
        """A class keeps its key when a pair is written beside it."""
        return self.target, self.candidate if self.declared or self.is_apart else None

    @property
    def name(self) -> str:
        return self.target.name or self.target.path.name

    @property
    def is_lone_cuda(self) -> bool:
        return self.target.name is None

    @property
    def wrapper(self) -> Path | None:
        return self.candidate.path if self.candidate and self.record else None

    @property
    def cuda(self) -> Path | None:
        return (
            (self.wrapper.parent / self.record.cuda).resolve()
            if self.wrapper and self.record
            else None
        )

    def fallback_cause(self) -> str | None:
        """Why the user's own program last ran the original in its place, if it did."""
        return (
            last_run.fallback_cause(self.cuda, self.wrapper) if self.cuda and self.wrapper else None
        )

    @property
    def is_apart(self) -> bool:
        """Whether it was stitched into another folder than the original's."""
        return self.wrapper is not None and self.wrapper.parent != self.target.path.parent

    @property
    def parent(self) -> Target | None:
        """The module that it was stitched as a part of."""
        if not (self.wrapper and self.record and self.record.part_of):
            return None
        file, name, _ = self.record.part_of
        return Target(str((self.wrapper.parent / file).resolve()), name)

    @property
    def is_installed(self) -> bool:
        """Whether its class is a library's, and so stands in no file of the workspace."""
        return self.record is not None and not self.record.original[0].endswith(".py")

    @property
    def outputs(self) -> set[Path]:
        """What stitching or optimizing it may replace."""
        own = {self.cuda, self.candidate and self.candidate.path}
        native = {path for path in self.files if path.suffix == ".cu"} if self.declared else set()
        return {path for path in own | native if path}

    @property
    def stitched_sources(self) -> list[Path]:
        if not (self.wrapper and self.record):
            return []
        return [(self.wrapper.parent / name).resolve() for name in self.record.sources]


def is_manifest(name: str) -> bool:
    """Whether a file of this name may define pairs."""
    return name == SETTINGS or name.endswith("_cuda.py")


def _real(target: Target) -> Target:
    return Target(str(target.path.resolve()), target.name)


def read_manifest(path: Path) -> tuple[list[Unit], list[Finding]]:
    """The pairs that a wrapper or a pyproject.toml defines, and what is wrong with it."""
    if not path.is_file():
        return [], []
    if path.name == SETTINGS:
        is_ours = b"stitch" in path.read_bytes()
        pairs, problems = declared_pairs(path) if is_ours else ([], [])
        return [Unit(_real(p.reference), p.candidate, declared=p) for p in pairs], problems
    if (record := read_record(path)) is None:
        return [], []
    file, name = record.original
    if record.part_of and not file.endswith(".py"):  # the class is an installed library's
        file = record.part_of[0]
    return [
        Unit(Target(str((path.parent / file).resolve()), name), Target(str(path), name), record)
    ], []


def _with_includes(source: Path) -> set[Path]:
    """An included NAME.cuh brings NAME.cu with it."""
    try:
        files = {*read_sources(source)}
    except StitchError:
        return {source}
    beside = (path.with_suffix(".cu") for path in files if path.suffix == ".cuh")
    return files.union(*(read_sources(path) for path in filter(Path.is_file, beside)))


def dependencies(unit: Unit, project: Project) -> frozenset[Path]:
    if unit.is_lone_cuda:
        return frozenset(_with_includes(unit.target.path))
    starts, native = {unit.target, unit.candidate, unit.parent}, {unit.cuda}
    with suppress(JobError):  # the job will say what is wrong
        starts.add(read_settings(unit.parent or unit.target).inputs)
    if unit.declared and unit.candidate:
        starts.add(unit.declared.inputs)
        named = _NAMED_SOURCE.findall(project.read(unit.candidate.path))  # as in cpp_extension.load
        native |= {*filter(Path.is_file, (unit.candidate.path.parent / name for name in named))}
        native |= {*map(Path, unit.declared.sources)}
    python = project.imports(start.path.resolve() for start in starts if start)
    tables = (folder / SETTINGS for folder in unit.target.path.parents)
    settings = [path for path in tables if "stitch" in project.read(path)][:1]
    included = (_with_includes(path) for path in native if path)
    return frozenset(python.union(settings, unit.stitched_sources, *included))


def changed_sources(unit: Unit) -> tuple[str, ...]:
    """One that does not parse is still being written, and is left out."""
    hashes = unit.record.sources.values() if unit.record else ()
    pairs = zip(unit.stitched_sources, hashes, strict=True)
    return tuple(path.name for path, was in pairs if source_hash(path) not in (was, ""))
