"""Checks a table of settings against a dataclass, and says in a sentence what is wrong."""

import difflib
import json
import re
import tomllib
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from stitch_agents.jobs.findings import JobError, Status


def _key(name: str) -> str:
    return name.replace("_", "-")


class Table:
    """The base of a dataclass whose fields are TOML keys, with dashes for underscores."""

    __pydantic_config__: ClassVar = ConfigDict(alias_generator=_key, extra="forbid")


Checked = TypeVar("Checked")


class SettingError(ValueError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def read_toml(path: Path, code: str) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        message = f"{path.name} is not UTF-8, as TOML must be. Save it as UTF-8."
        line = error.object.count(b"\n", 0, error.start) + 1
    except (OSError, ValueError) as error:
        message = f"{path.name} cannot be read: {error}."
        line = int(found[1]) if (found := re.search(r"at line (\d+)", str(error))) else 1
    raise JobError.of(Status.BAD_INPUT, code, message, path, line)


def _nearest(kind: Any, keys: list[str]) -> str:
    """The known key most like the last of these, which lead down through tables."""
    for key in keys[:-1]:
        hint = get_type_hints(kind)[key.replace("-", "_")]
        kind = next(filter(is_dataclass, (hint, *get_args(hint))))
    known = [_key(field.name) for field in fields(kind)]
    return difflib.get_close_matches(keys[-1], known, n=1, cutoff=0)[0]


def check(kind: type[Checked], table: object, name: str = "") -> Checked:
    """Raises `SettingError` for the first fault. `name` is the table's own, for messages."""
    try:
        # As JSON, a strict check still takes a list for a tuple, and a table for a dataclass.
        return TypeAdapter(kind).validate_json(json.dumps(table, default=str), strict=True)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] == "missing")
    keys = [part for part in fault["loc"] if isinstance(part, str)]
    path = ".".join(filter(None, [name, *keys]))
    if fault["type"] == "unexpected_keyword_argument":
        message = f"There is no setting {path}. Did you mean {_nearest(kind, keys)!r}?"
    elif fault["type"] == "missing":
        message = f"{path} is missing."
    elif fault["type"] == "tuple_type" and isinstance(fault["input"], dict):
        message = f"{path} should be a list. For one of tables, write [[{path}]]."
    else:
        wanted = fault["msg"].removeprefix("Input ").replace("an object", "a table")
        message = f"{path} {wanted.replace('valid array', 'list')}, not {fault['input']!r}."
    raise SettingError(keys[-1] if keys else name, message)
