"""Finds the JSON in a reply. Models wrap, repeat and garble, and servers ignore schemas."""

import json
import re
from collections.abc import Iterator
from typing import Any

_FIELD = 3000
"""Characters. A strong model's account of one fused kernel takes over a thousand."""
TEXT = {"type": "string"}


def object_schema(**properties: Any) -> dict[str, Any]:
    wanted = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "object", **wanted}


def objects_in(answer: str) -> Iterator[dict[str, Any]]:
    """The JSON objects in it, last first."""
    for start in reversed([found.start() for found in re.finditer(r'\{\s*"', answer)][-500:]):
        try:
            yield json.JSONDecoder(strict=False).raw_decode(answer, start)[0]
        except (ValueError, RecursionError):
            continue


def one_line(value: object) -> str:
    return " ".join(str(value or "").split())[:_FIELD]
