"""Runs a pair's own build command, and shows that the binary which ran came from the saved text.

Build tools go by timestamps, and many miss a changed header. So the artifacts that may depend on a
changed source are made to look old while the command runs, which has any of them rebuild. Then
only a binary that the command itself wrote counts as new.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from stitch_agents.jobs import DeclaredPair, Finding, JobError, Status
from stitch_agents.jobs.files import fingerprint, project_files
from stitch_agents.verifier.compiler_output import compiler_findings
from stitch_runtime import cache
from stitch_runtime.build import read_sources, toolchain
from stitch_runtime.errors import MissingToolError

_UNITS = (".c", ".cc", ".cpp", ".cxx", ".cu")

Stamps = dict[str, int]
"""When each file was last written."""


def _stamps(paths: Iterable[Path | str]) -> Stamps:
    stamps = {}
    for path in paths:
        with suppress(OSError):
            stamps[str(path)] = os.stat(path).st_mtime_ns
    return stamps


def _units(pair: DeclaredPair) -> list[Path]:
    return [Path(source) for source in pair.sources if source.endswith(_UNITS)]


def _texts(pair: DeclaredPair) -> dict[str, str | None]:
    included = (str(path) for unit in _units(pair) for path in read_sources(unit))
    return {file: fingerprint(Path(file)) for file in (*pair.sources, *included)}


def _artifacts(folder: Path) -> Stamps:
    return _stamps(project_files(folder, lambda name: name.endswith((".o", ".so"))))


def _outdated(pair: DeclaredPair, changed: set[str], artifacts: Stamps) -> Stamps:
    """Every library, and the objects that may hold code from the changed files."""
    units = _units(pair)
    if changed <= {*map(str, units)}:
        units = [unit for unit in units if not changed.isdisjoint(map(str, read_sources(unit)))]
    stems = {unit.name.partition(".")[0] for unit in units}
    return {
        file: stamp
        for file, stamp in artifacts.items()
        if changed and (file.endswith(".so") or Path(file).name.partition(".")[0] in stems)
    }


@contextmanager
def _aged(artifacts: Stamps) -> Iterator[None]:
    long_ago = 86400 * 10**9
    for file in artifacts:
        with suppress(OSError):
            os.utime(file, ns=(long_ago, long_ago))
    try:
        yield
    finally:
        for file, stamp in _stamps(artifacts).items():
            if stamp == long_ago:
                os.utime(file, ns=(artifacts[file], artifacts[file]))


def _now(folder: Path) -> int:
    """By the clock of the folder's own file system, which may be another machine's."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_mtime_ns


def _run(pair: DeclaredPair, command: str) -> None:
    declaration = Path(pair.file)
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    with suppress(MissingToolError):
        folders.append(str(toolchain.find_nvcc().path.parent))
    done = subprocess.run(
        command,
        shell=True,
        cwd=declaration.parent,
        env={**os.environ, "PATH": os.pathsep.join(folders), "LC_MESSAGES": "C"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode != 0:
        message = f"`{command}` exited with status {done.returncode}.\n{done.stdout[-1500:]}"
        whole = Finding("build-error", "error", message.strip(), pair.file, pair.line)
        found = compiler_findings(done.stdout, declaration, pair.line, declaration.parent)
        raise JobError(Status.WRONG, *(found or [whole]))


@dataclass(frozen=True)
class Build:
    pair: DeclaredPair
    texts: dict[str, str | None]
    written: Stamps
    """The project's libraries that the command has made from these texts."""
    during: range
    """When the command ran. It may have installed a library elsewhere."""

    def _is_new(self, file: str, stamp: int) -> bool:
        if self.pair.build:
            return self.written.get(file) == stamp or stamp in self.during
        return stamp >= max(os.stat(source).st_ctime_ns for source in self.texts)

    def _holds_sources(self, file: str) -> bool:
        """Whether it is the project's, and has one of the sources in its table of symbols."""
        if Path(file).name in {Path(written).name for written in self.written}:
            return True
        if not Path(file).is_relative_to(Path(self.pair.file).parent) or "-packages/" in file:
            return False
        content = Path(file).read_bytes()
        names = (name for u in _units(self.pair) for name in (u.name, f"{u.stem}.cudafe1"))
        return any(os.fsencode(name) in content for name in names)

    def check_unchanged(self) -> None:
        for file, was in self.texts.items():
            if fingerprint(Path(file)) != was:
                message = f"{Path(file).name} changed while it was being checked. Try again."
                raise JobError.of(Status.UNDECIDED, "changed-meanwhile", message, file)

    def check_ran(self, binaries: set[str]) -> None:
        """`binaries` are those that the candidate's process had loaded, beyond torch's own."""
        self.check_unchanged()
        if not _units(self.pair):
            return
        stamps = _stamps(binaries)
        new = {file for file, stamp in stamps.items() if self._is_new(file, stamp)}
        old = sorted(filter(self._holds_sources, stamps.keys() - new))
        if new and not old:
            return
        what = f"ran {old[0]}, which was not" if old else "loaded no binary that was"
        mend = (
            "The build command must write the very file that the candidate loads."
            if self.pair.build
            else "Give the pair a `build` command, or build it yourself."
        )
        message = f"The candidate {what} built from the saved sources. {mend}"
        raise JobError.of(Status.UNDECIDED, "stale-binary", message, self.pair.file, self.pair.line)


def build(pair: DeclaredPair) -> Build:
    """Runs the pair's command, if it has one."""
    if pair.build is None:
        return Build(pair, _texts(pair), {}, range(0))
    folder = Path(pair.file).parent
    ledger = cache.folder("declared") / cache.digest(pair.file, pair.build, *pair.sources)
    with FileLock(cache.folder("locks") / f"project-{cache.digest(str(folder))}"):
        texts, before = _texts(pair), _artifacts(folder)
        try:
            last = json.loads(ledger.read_bytes())
        except (OSError, ValueError):
            last = None
        ledger.unlink(missing_ok=True)  # a build that fails leaves the artifacts in doubt
        is_known = last is not None and last.get("artifacts") == before
        changed = {file for file in texts if not is_known or last["texts"].get(file) != texts[file]}
        began = _now(folder)
        with _aged(_outdated(pair, changed, before)):
            _run(pair, pair.build)
        after = _artifacts(folder)
        written = {} if changed or last is None else last["written"]
        written |= {f: t for f, t in after.items() if f.endswith(".so") and before.get(f) != t}
        done = Build(pair, texts, written, range(began, _now(folder) + 1))
        done.check_unchanged()
        ledger.write_text(json.dumps({"texts": texts, "artifacts": after, "written": written}))
    return done
