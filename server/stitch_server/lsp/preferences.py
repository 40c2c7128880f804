"""The editor's `stitch` settings. None chooses a language model, since a workspace can set them."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from stitch_agents.jobs import Precision
from stitch_agents.jobs.tables import SettingError, check

Depth = Literal["off", "build", "verify", "profile"]
"""How far a check goes. Each includes those before it."""
DEPTHS: tuple[Depth, ...] = get_args(Depth)


@dataclass(frozen=True)
class Preferences:
    __pydantic_config__: ClassVar = ConfigDict(alias_generator=to_camel)

    on_save: Depth = "profile"
    on_auto_save: Depth = "profile"
    quiet_seconds: Annotated[float, Field(ge=0, le=1000)] = 2.0
    keep_seconds: Annotated[float, Field(ge=0, le=86400)] = 120
    hotspots: Annotated[int, Field(ge=0, le=1000)] = 5
    code_lens: bool = True
    inlay_hints: bool = True
    precision: Precision = "match"
    optimize_after_stitching: bool = True


def read_preferences(given: object) -> tuple[Preferences, list[str]]:
    """A bad value is named, and its default is used."""
    table = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    problems: list[str] = []
    while True:
        try:
            return check(Preferences, table, "stitch"), problems
        except SettingError as error:
            problems.append(str(error))
            del table[error.key]
