"""Fills in the roles' `templates/`. A prompt is a function of its arguments alone.

`brevity` goes from 0 to `BRIEFEST`, for a model whose context the full prompt overflows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from stitch_agents.jobs.graph import Graph
from stitch_agents.llm.messages import Prompt

BRIEFEST = 2
OPERATORS = (80, 30, 10)
PASSAGES = (3, 1, 0)
"""How many a prompt lists, by brevity."""

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True)
class Problem:
    """What stays the same throughout a run."""

    source: str
    graph: Graph
    precision: str = "match"
    headers: Mapping[str, str] = field(default_factory=dict)
    """The text of a generated module's support headers, by name."""


def render(role: str, problem: Problem, schema: dict[str, Any] | None, **values: object) -> Prompt:
    template = _TEMPLATES.get_template(f"{role}.jinja")
    values |= {"graph": problem.graph, "precision": problem.precision}
    system, user = (
        "".join(template.blocks[name](template.new_context(values))).strip()
        for name in ("system", "user")
    )
    return Prompt(system, user.encode(errors="replace").decode(), schema)
