"""The pairs in the workspace, and the files that each depends on."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from stitch_agents.jobs import Finding, Target
from stitch_agents.jobs.files import project_files
from stitch_server.lsp.documents import saved_text
from stitch_server.lsp.syntax.project import Project
from stitch_server.lsp.units import (
    SETTINGS,
    Key,
    Unit,
    changed_sources,
    dependencies,
    is_manifest,
    read_manifest,
)

_Entries = dict[Path, tuple[list[Unit], list[Finding]]]


class Index:
    """Files are read in a thread, and the result takes effect at once, in the event loop."""

    def __init__(self, roots: Callable[[], list[Path]]) -> None:
        self._roots, self._lock = roots, asyncio.Lock()
        self._entries: _Entries = {}

    @property
    def pairs(self) -> list[Unit]:
        return [unit for units, _ in self._entries.values() for unit in units]

    @property
    def problems(self) -> list[Finding]:
        return [finding for _, findings in self._entries.values() for finding in findings]

    def find(self, key: Key) -> Unit | None:
        return next((unit for unit in self.pairs if unit.key == key), None)

    def of_target(self, target: Target) -> list[Unit]:
        """The pair beside it first, and hand-written ones last."""
        own = (unit for unit in self.pairs if unit.target == target)
        return sorted(own, key=lambda unit: (unit.declared is not None, unit.is_apart))

    def depending_on(self, path: Path) -> list[Unit]:
        return [unit for unit in self.pairs if path in unit.files]

    def _described(self, unit: Unit, project: Project) -> Unit:
        before = self.find(unit.key) or unit
        gone = {path for path in before.files if not path.exists()}  # they may come back
        return replace(
            unit, files=dependencies(unit, project) | gone, changed=changed_sources(unit)
        )

    async def describe(self, unit: Unit) -> Unit:
        """With its files as they are now, whether or not it is a pair."""
        return await asyncio.to_thread(self._described, unit, Project(saved_text, self._roots()))

    async def _read(self, manifests: Callable[[], Iterable[Path]]) -> None:
        project = Project(saved_text, self._roots())

        def read() -> _Entries:
            entries = {}
            for path in manifests():
                try:
                    units, problems = read_manifest(path)
                    entries[path] = [self._described(unit, project) for unit in units], problems
                except Exception as error:  # one damaged pair must not hide the others
                    message = f"This pair cannot be read: {error}"
                    entries[path] = [], [Finding("bad-pair", "error", message, str(path), 1)]
            return entries

        async with self._lock:
            self._entries = self._entries | await asyncio.to_thread(read)

    async def settled(self) -> None:
        async with self._lock:
            pass

    async def scan(self) -> None:
        roots = self._roots()
        await self._read(lambda: (p for root in roots for p in project_files(root, is_manifest)))

    async def look_around(self, path: Path) -> None:
        """For pairs that the scan missed, or that were made since."""

        def near() -> set[Path]:
            tables = (folder / SETTINGS for folder in path.parents)
            found = {*path.parent.glob(f"{path.stem.removesuffix('_cuda')}*_cuda.py"), *tables}
            return {*filter(Path.is_file, found)} - self._entries.keys()

        await self._read(near)

    async def update(self, paths: set[Path]) -> None:
        """These files have changed on disk."""

        def touched() -> set[Path]:
            return {path for path in paths if is_manifest(path.name)} | {
                manifest
                for manifest, (units, problems) in self._entries.items()
                # A new file may match a declared pair's sources, or be the one that was missing.
                if problems or any(u.declared or not u.files.isdisjoint(paths) for u in units)
            }

        await self._read(touched)
