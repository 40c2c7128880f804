"""What Stitch tells the user, and the error that ends a job."""

import errno
import traceback
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

Severity = Literal["error", "warning", "info"]

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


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

    @property
    def is_shortage(self) -> bool:
        """The same job may succeed with none beside it."""
        return self.code == "out-of-memory"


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
