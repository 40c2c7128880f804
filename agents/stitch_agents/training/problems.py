"""A problem: a module, its graph and the compiler's verified program, in a folder of its own."""

import json
import os
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from stitch_agents.coder.edits.python_text import without_fallbacks
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.edits.workspace import Workspace
from stitch_agents.jobs import Job, JobError, Result, Run, Settings, Status, Target, Verify, parse
from stitch_agents.jobs.graph import Graph
from stitch_agents.jobs.runners.dependencies import closure
from stitch_agents.training.folder import Folder, bad_folder
from stitch_runtime.cache import digest
from stitch_runtime.support import write_atomically

_RECORD = "problem.json"
_ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
"""CUDA starts in one process at a time: on an H100 in 0.1 s with one work queue, and 0.3 with 8."""


@dataclass(frozen=True)
class Source:
    """A module's file, and those that it imports, by relative path."""

    entry: str
    name: str | None
    files: dict[str, bytes]
    origin: str
    """For messages."""

    @staticmethod
    def of(target: Target) -> "Source":
        paths = closure([target.path])
        if not paths:
            raise JobError.of(Status.BAD_INPUT, "no-such-file", f"{target.file} does not exist.")
        root = Path(os.path.commonpath([path.parent for path in paths]))
        root = root.parent if (root / "__init__.py").exists() else root
        files = {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(paths)}
        return Source(target.path.relative_to(root).as_posix(), target.name, files, target.file)

    @property
    def id(self) -> str:
        parts = (part for file in self.files.items() for part in file)
        return digest(self.entry, self.name or "", *parts)[:16]


@dataclass(frozen=True)
class Problem:
    folder: Folder
    id: str
    entry: str
    name: str | None
    graph: Graph
    result: Result | None = None
    """Of the built-in Coder's generated module, once there is one."""

    @staticmethod
    def load(folder: Folder, id: str) -> "Problem | None":
        path = folder.problems / id / _RECORD
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            result = stored["result"] and parse(Result, stored["result"])
            graph = parse(Graph, stored["graph"])
            return Problem(folder, id, stored["entry"], stored["name"], graph, result)
        except (ValueError, LookupError, TypeError) as error:
            raise bad_folder(f"This is no record of a problem: {error!r}.", path) from error

    def save(self) -> None:
        result = self.result and replace(self.result, files=None).to_json()
        stored = {"entry": self.entry, "name": self.name, "graph": asdict(self.graph)}
        write_atomically({self.path / _RECORD: json.dumps(stored | {"result": result}).encode()})

    @property
    def path(self) -> Path:
        return self.folder.problems / self.id

    @property
    def job(self) -> Job:
        """The one that stitches it."""
        recipe = self.folder.recipe
        target = Target(str(self.path / self.entry), self.name)
        settings = Settings(timeout=recipe.reward.timeout, environment=_ONE_QUEUE)
        run, precision = Run(survey=False), recipe.data.precision
        return Job(run, target, str(self.path), settings, precision=precision, crowded=True)

    def workspace(self, copies: Path) -> Workspace:
        job = self.job
        wrapper = job.target.path.with_name(self.graph.wrapper)
        if not wrapper.is_file():
            raise bad_folder(f"{wrapper} is missing. Run `stitch train data` in a new folder.")
        candidate = Target(str(wrapper), self.graph.name)
        return Workspace(replace(job, request=Verify(), candidate=candidate), copies)

    @cached_property
    def program(self) -> Stitched:
        workspace = self.workspace(self.path)
        program = workspace.program(workspace.read())
        assert isinstance(program, Stitched)
        return program

    def program_with(self, cuda: str | None) -> Stitched:
        """Its program with another text, which may name another release's support folder."""
        own = self.program
        if cuda is None:
            return own
        new = replace(own, files={**own.files, own.cuda: cuda})
        cuda = cuda.replace(f'"{new.support}', f'"{own.support}') if new.support else cuda
        wrapper = without_fallbacks(own.files[own.wrapper], own.in_pytorch - new.in_pytorch)
        return replace(own, files={own.cuda: cuda, own.wrapper: wrapper})
