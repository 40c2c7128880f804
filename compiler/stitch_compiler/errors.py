"""The compiler's exceptions."""


class CaptureError(Exception):
    """The module cannot be stitched as it is written. The cause, if any, has the user's line."""

    def __init__(self, message: str, file: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.file, self.line = file, line


class UnsupportedError(Exception):
    """A lowering rule does not cover this use of its operator."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)
