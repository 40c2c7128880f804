"""Reads any record back from the JSON that `dataclasses.asdict` made of it."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

Parsed = TypeVar("Parsed")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def parse(kind: type[Parsed], data: object) -> Parsed:
    """Raises pydantic's `ValidationError`, which is a `ValueError`."""
    parsed: Parsed = _adapter(kind).validate_python(data)  # type: ignore[arg-type]
    return parsed
