"""The runtime's exceptions and warnings."""


class StitchError(RuntimeError):
    """A generated module could not be loaded, built or run."""


class MissingToolError(StitchError):
    """A compiler or header that the build needs is not installed."""


class BuildError(StitchError):
    """The compiler rejected a file. `log` is all that it printed."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(f"{message}\n{log}")
        self.log = log


class NotCompiledError(StitchError):
    """A call lies outside what was compiled. The message completes "... because"."""


class FallbackWarning(UserWarning):
    """A generated module handed a call to the original."""


class AssignmentError(NotCompiledError):
    """`forward` keeps state in Python, which a program cannot do."""

    def __init__(self, message: str, place: tuple[str, int] | None = None) -> None:
        super().__init__(message)
        self.place = place
