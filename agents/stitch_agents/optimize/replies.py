"""Reads what the three roles answer. Models wrap, repeat and garble, and servers ignore schemas."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.optimize.records import Advice, Route, Task

MAX_TASKS = 20
MAX_STEPS = 12
_FIELD = 600
_FENCE = re.compile(r"^[ \t]*```+[ \t]*([\w+]*)[^\n]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_CUDA = re.compile(r"__global__|__device__|stitch::define|<<<")
_DETAILS = ("shapes", "constraints", "technique", "expected_gain")


def object_schema(**properties: Any) -> dict[str, Any]:
    wanted = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "object", **wanted}


_TEXT = {"type": "string"}
_TASK = object_schema(
    title=_TEXT, steps={"type": "array", "items": _TEXT}, **dict.fromkeys(_DETAILS, _TEXT)
)
PLAN_SCHEMA = object_schema(tasks={"type": "array", "items": _TASK})


def advice_schema(routes: Sequence[Route]) -> dict[str, Any]:
    return object_schema(diagnosis=_TEXT, advice=_TEXT, route={"type": "string", "enum": [*routes]})


def objects_in(answer: str) -> Iterator[dict[str, Any]]:
    """The JSON objects in it, last first."""
    for start in reversed([found.start() for found in re.finditer(r'\{\s*"', answer)][-500:]):
        try:
            yield json.JSONDecoder(strict=False).raw_decode(answer, start)[0]
        except (ValueError, RecursionError):
            continue


def _line(value: object) -> str:
    return " ".join(str(value or "").split())[:_FIELD]


def read_plan(answer: str, resolve: Callable[[str], list[str]]) -> list[Task] | None:
    """None if there is no plan in it. An empty list is a plan: that nothing is worth doing."""
    given = next((o["tasks"] for o in objects_in(answer) if isinstance(o.get("tasks"), list)), None)
    tasks = []
    for item in (item for item in given or () if isinstance(item, dict)):
        names = item.get("steps")
        names = names if isinstance(names, list) else [names]
        steps = dict.fromkeys(step for name in names for step in resolve(str(name))[:1])
        if steps:
            title = _line(item.get("title")) or f"Improve {next(iter(steps))}"
            details = (_line(item.get(field)) for field in _DETAILS)
            tasks.append(Task(title, tuple(steps)[:MAX_STEPS], *details))
    return tasks[:MAX_TASKS] if tasks or given == [] else None


def read_advice(answer: str, routes: Collection[Route]) -> Advice | None:
    for given in objects_in(answer):
        named = _line(given.get("route")).lower().replace("optimise", "optimize")
        for route in (route for route in routes if named.startswith(route)):
            return Advice(route, _line(given.get("advice")), _line(given.get("diagnosis")))
    return None


def read_code(answer: str, is_cut_short: bool = False) -> str:
    """The last block of CUDA. One that holds only `stitch::define` goes with the one before it."""
    fenced = _FENCE.findall(answer)
    if is_cut_short and (not fenced or answer.count("```") % 2):
        raise RefusedError("The reply was cut short at its token limit. Write less, and no prose.")
    blocks: list[str] = [
        text for kind, text in fenced if kind.lower() not in ("python", "py") and _CUDA.search(text)
    ]
    if not blocks:
        raise RefusedError("The reply has no ```cuda block with a kernel, a launcher or a step.")
    return "\n".join(blocks[-1 if "__global__" in blocks[-1] else -2 :])
