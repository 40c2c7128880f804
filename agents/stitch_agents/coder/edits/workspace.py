"""The user's files, and the copies of them that candidates are tried in."""

import ast
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from stitch_agents.coder.edits import python_text
from stitch_agents.coder.edits.handwritten import Handwritten
from stitch_agents.coder.edits.program import Files, Program
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.jobs import DeclaredPair, Job, JobError, Rival, Status, Target
from stitch_agents.jobs.files import fingerprint, keep_copy
from stitch_agents.jobs.runners.dependencies import CUDA_SUFFIXES, LARGE, closure, project_of
from stitch_agents.jobs.runners.relocation import moved_job
from stitch_runtime.record import read_record, text_hash
from stitch_runtime.support import write_atomically

_CODE = (".py", *CUDA_SUFFIXES)
_MARK = "\ufeff"


def _read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")


def _plain(text: str) -> str:
    return text.removeprefix(_MARK).replace("\r\n", "\n")


def _like(old: str, text: str) -> bytes:
    """With the byte-order mark and the line endings that the file has."""
    text = text.replace("\n", "\r\n") if "\r\n" in old else text
    return (_MARK * old.startswith(_MARK) + text).encode(errors="surrogateescape")


def declared_pair(job: Job) -> DeclaredPair | None:
    """The one that a "verify" job like this would check."""
    named = job.candidate
    return next(
        (p for p in job.settings.pairs if not named or named.file == p.candidate.file), None
    )


class Workspace:
    def __init__(self, job: Job, copies: Path) -> None:
        assert job.candidate is not None
        self.job, self.candidate, self._copies = job, job.candidate, copies
        self._record, self._declared = read_record(self.candidate.path), declared_pair(job)
        self._has_written, self._rival_lock = False, threading.Lock()
        self._paths = self._find_paths()
        self.root = Path(os.path.commonpath([path.parent for path in self._paths]))

    def _find_paths(self) -> set[Path]:
        """What each copy holds."""
        if pair := self._declared:
            if re.search(r"\b(install|develop)\b", pair.build or ""):
                message = (
                    "This pair's build installs it, which would put unchecked candidates into your "
                    "environment. Build in place, as `python setup.py build_ext --inplace` does."
                )
                raise JobError.of(Status.BAD_INPUT, "build-installs", message, pair.file, pair.line)
            return {
                path for path in project_of(pair) if not path.is_relative_to(self._copies.parent)
            }
        entry = self.candidate.path
        if self._record:  # with the headers that a reply may come to include
            paths = closure([entry.parent / self._record.cuda]) | {entry}
            folders = [path.parent for path in paths if path.name == "stitch.cuh"]
            return paths | {path for folder in folders for path in folder.rglob("*.cu*")}
        roots = [Path(self.job.folder)]
        # The original is imported from where it is, so a copy of it would be another class.
        originals = {p for p in closure([self.job.target.path], roots) if p.suffix == ".py"}
        return closure([entry], roots, without=originals - {entry})

    def _name(self, path: Path) -> str:
        return Path(os.path.normpath(path)).relative_to(self.root).as_posix()

    def read(self, names: Iterable[str] | None = None) -> Files:
        """By default, the files that a reply can change."""
        if names is None and self._record:
            cuda = self.candidate.path.parent / self._record.cuda
            names = [self._name(cuda), self._name(self.candidate.path)]
        elif names is None:
            listed = closure(map(Path, self._declared.sources)) if self._declared else None
            code = sorted(p for p in listed or self._paths if p.suffix in _CODE)
            names = [self._name(path) for path in code if "__global__" in _read(path)]
        return {name: _plain(_read(self.root / name)) for name in names}

    def program(self, files: Files) -> Program:
        if self._record is None:
            return Handwritten.of(files)
        wrapper = self._name(self.candidate.path)
        return Stitched(files, wrapper, next(name for name in files if name != wrapper))

    def headers(self, program: Program) -> dict[str, str]:
        """The text of each support header of a generated module, by its name in an include."""
        if not isinstance(program, Stitched):
            return {}
        folder = (self.root / program.cuda).parent / program.support
        names = (path.relative_to(folder) for path in sorted(folder.rglob("*.cuh")))
        public = (name for name in names if not {"arch", "detail"} & {*name.parts})
        return {name.as_posix(): _plain(_read(folder / name)) for name in public}

    def _relocated(self, wrapper: str, folder: Path) -> str:
        def moved(file: str) -> str:
            path = (self.candidate.path.parent / file).resolve()
            is_installed = not path.is_file()  # and so named as a module
            return file if is_installed else os.path.relpath(path, folder.resolve())

        node = python_text.record_of(wrapper)
        record = ast.literal_eval(node)
        record["original"] = (moved(record["original"][0]), record["original"][1])
        record["sources"] = {moved(file): hashed for file, hashed in record["sources"].items()}
        return python_text.with_literal(wrapper, node, record)

    def folder_of(self, name: str) -> Path:
        return self._copies / name

    def lay_out(self, name: str, program: Program) -> Job:
        """Makes a copy with this program in it, and gives the job that verifies that copy."""
        folder, texts = self.folder_of(name), dict(program.files)

        def move(file: str) -> str:
            is_ours = Path(file).is_relative_to(self.root)
            return str(folder / self._name(Path(file))) if is_ours else file

        entry = Target(move(self.candidate.file), self.candidate.name)
        if isinstance(program, Stitched):
            texts[program.wrapper] = self._relocated(texts[program.wrapper], entry.path.parent)
        copies = {path: folder / self._name(path) for path in self._paths}
        data = {p for p in copies if p.suffix not in _CODE and p.stat().st_size > LARGE}
        files = {copy: path.read_bytes() for path, copy in copies.items() if path not in data}
        files |= {folder / file: _like("", text) for file, text in texts.items()}
        write_atomically({p: new for p, new in files.items() if fingerprint(p) != fingerprint(new)})
        for path, copy in copies.items():
            if path not in data:
                copy.chmod(path.stat().st_mode | stat.S_IWUSR)
            elif not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.symlink_to(path)
        return moved_job(self.job, move) if self._declared else replace(self.job, candidate=entry)

    def lay_out_rival(self, name: str, rival: Program, candidate: Program) -> Rival:
        with self._rival_lock:
            job = self.lay_out(name, rival)
        assert job.candidate is not None
        if isinstance(rival, Stitched) and isinstance(candidate, Stitched):
            return Rival(job.candidate, candidate.steps_unlike(rival))
        return Rival(job.candidate, job=job)

    def tidy(self, keep: str) -> None:
        """Copies of a whole project are too large to keep."""
        for folder in self._copies.glob("*") if self._declared else ():
            if folder.name != keep:
                shutil.rmtree(folder, ignore_errors=True)

    def _write(self, files: Files) -> list[Path]:
        """Returns the copies that it kept of what a person wrote."""
        paths = {self.root / name: text for name, text in files.items()}
        generated = set(self._record.generated.values()) if self._record else set()
        by_hand = [path for path in paths if text_hash(_read(path)) not in generated]
        copies = [] if self._has_written else [keep_copy(path) for path in by_hand]
        write_atomically({path: _like(_read(path), text) for path, text in paths.items()})
        self._has_written = self._has_written or bool(paths)
        return copies

    def publish(self, program: Program, ours: Iterable[Program]) -> list[Path]:
        """Write it over the user's files, if those still hold one of `ours`."""
        try:
            now = self.read(program.files)
            if any(now == known.files for known in (program, *ours)):
                return self._write({k: v for k, v in program.files.items() if v != now[k]})
            problem = "changed on disk during this run"
        except OSError as error:
            problem = f"cannot be written ({error.strerror})"
        first = self.root / next(iter(program.files))
        raise JobError.of(Status.UNDECIDED, "not-written", f"{first.name} {problem}.", first)

    def files_of(self, program: Program, copy: str | None = None) -> dict[str, str]:
        """As `Result.files` has them: the user's own, or those of a copy."""
        root = self.folder_of(copy) if copy else self.root
        names = {"module": self._name(self.candidate.path), "cuda": next(iter(program.files))}
        return {role: str(root / name) for role, name in names.items()}
