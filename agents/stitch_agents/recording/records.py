"""What passes between Stitch and the recorder in a user's program. Free of torch."""

from dataclasses import dataclass, field

VARIABLE = "STITCH_RECORD_REQUEST"


@dataclass(frozen=True)
class Request:
    file: str
    name: str
    """Of the class."""
    module: str
    """What imports that file, if the program runs it as `__main__`."""
    folder: str
    """For the recordings."""


@dataclass(frozen=True)
class Site:
    """A line that ran the model, and the variable that held it there."""

    file: str
    line: int
    variable: str


@dataclass(frozen=True)
class Recording:
    text: str = ""
    """A Python file with the inputs function. Empty if no call could be recorded."""
    training: bool = False
    autocast: str | None = None
    wants_gradients: bool = False
    other_forms: int = 0
    """Of calls that differ from the recorded ones in more than sizes."""
    sites: list[Site] = field(default_factory=list)
    problem: str = ""
