"""Jobs, findings and results: what crosses between the clients and the workers. Free of torch."""

import errno
import os
import stat
import traceback
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal

Command = Literal["run", "verify", "build", "profile", "optimize", "bench"]
Precision = Literal["match", "fast"]
Severity = Literal["error", "warning", "info"]

MAX_SOURCE_BYTES = 10**7
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
_NOT_SOURCES = {
    ".ipynb": "a notebook",
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".safetensors", ".onnx"), "a saved model"),
}


class Status(IntEnum):
    """The process's exit status."""

    CORRECT = 0
    WRONG = 1
    BAD_INPUT = 2
    UNDECIDED = 3


@dataclass(frozen=True)
class Finding:
    """One thing to tell the user, in the terminal, the JSON and the editor alike."""

    code: str
    severity: Severity
    message: str
    file: str | None = None
    line: int | None = None
    """Counted from 1."""


class JobError(Exception):
    """Ends a job with this status, for the reasons that its findings give."""

    def __init__(self, status: Status, *findings: Finding) -> None:
        super().__init__(findings[0].message)
        self.status, self.findings = status, findings

    @staticmethod
    def of(
        status: Status, code: str, message: str, file: object = None, line: int | None = None
    ) -> "JobError":
        severity: Severity = "warning" if status == Status.UNDECIDED else "error"
        where = (str(file), line or 1) if file else (None, None)
        return JobError(status, Finding(code, severity, message, *where))

    @staticmethod
    def unforeseen(error: BaseException, file: object = None) -> "JobError":
        """What to say of an exception that nothing was written for, in place of a traceback."""
        if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
            message = f"{error.filename or 'A file'} cannot be used: {error.strerror}."
            return JobError.of(Status.UNDECIDED, "cannot-write", message, file)
        place = traceback.extract_tb(error.__traceback__)[-1]
        summary = str(error).strip().partition("\n")[0]
        message = (
            f"Stitch itself failed, in {place.name} ({place.filename}:{place.lineno}): "
            f"{type(error).__name__}: {summary}"
        )
        return JobError.of(Status.UNDECIDED, "internal-error", message, file)


def _unfit(path: Path) -> str | None:
    """Why this cannot be a source file."""
    try:
        facts = path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return (
            "is a link to a file that does not exist" if os.path.islink(path) else "does not exist"
        )
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    if not stat.S_ISREG(facts.st_mode):
        return f"is {'a folder' if path.is_dir() else 'a device or a pipe'}, not a Python file"
    if path.suffix in _NOT_SOURCES:
        return f"is {_NOT_SOURCES[path.suffix]}. Stitch needs a .py file that defines the module"
    if facts.st_size > MAX_SOURCE_BYTES:
        return (
            f"has {facts.st_size / 1e6:.1f} MB, and a source file may have "
            f"{MAX_SOURCE_BYTES / 1e6:.0f}. Keep data in files that it loads"
        )
    return None


@dataclass(frozen=True)
class Target:
    """`FILE` or `FILE:NAME`, where the name is a class or a function."""

    file: str
    name: str | None = None

    @staticmethod
    def parse(text: str, base: Path | None = None) -> "Target":
        file, colon, name = text.rpartition(":")
        base = base or Path.cwd()
        if not (colon and name.isidentifier()) or os.path.exists(base / text):
            file, name = text, ""
        path = (base / file).absolute()
        if problem := _unfit(path):
            raise JobError.of(Status.BAD_INPUT, "no-such-file", f"{file} {problem}.")
        return Target(str(path.parent.resolve() / path.name), name or None)

    @property
    def path(self) -> Path:
        return Path(self.file)


@dataclass(frozen=True)
class DeclaredPair:
    """A hand-written candidate and its reference, as `[[tool.stitch.pairs]]` names them."""

    reference: Target
    candidate: Target
    file: str
    line: int
    """Where it is declared. Its build runs in that file's folder."""
    inputs: Target | None = None
    sources: list[str] = field(default_factory=list)
    build: str | None = None

    @staticmethod
    def from_json(data: dict[str, Any]) -> "DeclaredPair":
        return DeclaredPair(**data | _targets(data, "reference", "candidate", "inputs"))


def _targets(data: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: Target(**data[key]) if data[key] else None for key in keys}


@dataclass(frozen=True)
class Settings:
    """What `[tool.stitch]` can set, for one target."""

    inputs: Target | None = None
    timeout: float = 120
    """Seconds for one call of the candidate. Imports and builds get five times that."""
    memory_limit_gb: float | None = None
    """Host memory for one worker. By default, four fifths of the machine's."""
    environment: dict[str, str] = field(default_factory=dict)
    """Variables that workers get besides the usual ones."""
    dynamic: list[str] = field(default_factory=list)
    """Further sizes to set at run time, each as `ARGUMENT:AXIS`."""
    pairs: list[DeclaredPair] = field(default_factory=list)
    """Those whose reference is this target."""

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Settings":
        data = data | {"pairs": [DeclaredPair.from_json(pair) for pair in data["pairs"]]}
        return Settings(**data | _targets(data, "inputs"))


@dataclass(frozen=True)
class Job:
    command: Command
    target: Target
    folder: str
    """The working directory."""
    settings: Settings = field(default_factory=Settings)
    candidate: Target | None = None
    out: str | None = None
    precision: Precision | None = None
    """By default `match`, or for a stitched pair whatever it records."""
    seed: int | None = None
    force: bool = False
    sanitize: bool = False
    sandbox: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    """What only this command takes, as the JSON of that command's own record."""
    seen: dict[str, str | None] = field(default_factory=dict)
    """The `fingerprint` of files as the job began. It writes nothing once one has changed."""

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Job":
        data = data | {"settings": Settings.from_json(data["settings"])}
        return Job(**data | _targets(data, "target", "candidate"))


@dataclass(frozen=True)
class Timing:
    """Medians and interquartile ranges of whole calls, in milliseconds."""

    ms: float
    spread_ms: float
    reference_ms: float
    reference_spread_ms: float
    speedup: float
    change: Literal["faster", "slower", "no change"]
    reliable: bool = True
    """False if another program was using the GPU meanwhile."""


@dataclass(frozen=True)
class Result:
    status: Status
    findings: tuple[Finding, ...] = ()
    device: Literal["cuda", "host"] = "host"
    gpu: str | None = None
    precision: Precision | None = None
    error: float | None = None
    bound: float | None = None
    coverage: float | None = None
    trials: int = 0
    steps_checked: int = 0
    seed: int | None = None
    timing: Timing | None = None
    files: dict[str, str] | None = None
    plan: tuple[str, ...] = ()
    profile: dict[str, Any] | None = None
    """The JSON of a `stitch_profiles` record."""

    @property
    def correct(self) -> bool | None:
        return {Status.CORRECT: True, Status.WRONG: False}.get(self.status)

    def to_json(self) -> dict[str, Any]:
        return {"correct": self.correct, **asdict(self)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Result":
        typed = {
            "status": Status(data["status"]),
            "findings": tuple(Finding(**finding) for finding in data["findings"]),
            "timing": data["timing"] and Timing(**data["timing"]),
            "plan": tuple(data["plan"]),
        }
        return Result(**{key: typed.get(key, data[key]) for key in data if key != "correct"})
