"""The three roles' prompts, from `templates/`. Each is a function of its arguments alone.

`brevity` goes from 0 to `BRIEFEST`, for a model whose context the full prompt overflows.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from stitch_agents.coder.edits.program import Unit
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.jobs.graph import Graph
from stitch_agents.llm.messages import Prompt
from stitch_agents.llm.retrieval.passages import Passage
from stitch_agents.optimize import replies
from stitch_agents.optimize.records import Attempt, Lead, Route, Task
from stitch_runtime.source.definitions import Piece, definitions

BRIEFEST = 2
_UNITS = (60, 20, 8)
_OPERATORS = (80, 30, 10)
_SOURCE = (8000, 2000, 0)
_PASSAGES = (3, 1, 0)
_HISTORY = (20, 8, 3)
_BASIC = {"base.cuh", "kernel.cuh", "program.cuh", "stitch.cuh"}
"""The headers that the Coder's instructions sum up."""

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
    """The text of a stitched pair's support headers, by name."""


def _render(role: str, problem: Problem, schema: dict[str, Any] | None, **values: object) -> Prompt:
    template = _TEMPLATES.get_template(f"{role}.jinja")
    values |= {"card": problem.graph.card, "precision": problem.precision}
    system, user = (
        "".join(template.blocks[name](template.new_context(values))).strip()
        for name in ("system", "user")
    )
    return Prompt(system, user.encode(errors="replace").decode(), schema)


def planner(
    problem: Problem,
    units: Sequence[Unit],
    *,
    costs: Mapping[str, float],
    profile: str = "",
    history: Sequence[Attempt] = (),
    reason: str = "",
    lessons: Sequence[str] = (),
    passages: Sequence[Passage] = (),
    from_scratch: bool = False,
    brevity: int = 0,
) -> Prompt:
    """Units that share their code are listed once. If there are too many, the dearest are."""
    kinds: dict[str, list[Unit]] = {}
    for unit in units:
        kinds.setdefault(unit.kind, []).append(unit)

    def rank(kind: str) -> tuple[bool, float]:
        return not kinds[kind][0].in_pytorch, -sum(costs.get(unit.id, 0) for unit in kinds[kind])

    listed = set(sorted(kinds, key=rank)[: _UNITS[brevity]])
    return _render(
        "planner",
        problem,
        replies.PLAN_SCHEMA,
        max_steps=replies.MAX_STEPS,
        source=problem.source[: _SOURCE[brevity]].strip(),
        units=[(same[0], len(same) - 1) for kind, same in kinds.items() if kind in listed],
        left_out=len(kinds) - len(listed),
        operators=_OPERATORS[brevity] // 10,
        profile=profile,
        history=history[-_HISTORY[brevity] :],
        reason=reason,
        lessons=lessons[: _HISTORY[brevity]],
        passages=passages[: _PASSAGES[brevity]],
        from_scratch=from_scratch,
    )


def _usage(header: str) -> str:
    """Its opening comment."""
    opening = re.match(r"(?://.*\n)*", header)
    return re.sub(r"(?m)^// ?", "", opening[0] if opening else "").strip()


def coder(problem: Problem, task: Task, lead: Lead, brevity: int = 0) -> Prompt:
    program = lead.parent.program
    excerpt = program.excerpt(lead.steps, problem.graph, lead.is_blank)
    words, others = Piece(excerpt.code).words, problem.headers.keys() - _BASIC
    libraries, used = dict[str, str](), dict[str, str]()
    is_pointwise = problem.graph.are_pointwise(excerpt.operators)
    for name, text in sorted((name, problem.headers[name]) for name in others):
        is_used = any(definition.name in words for definition in definitions(text))
        if "p.step(" in _usage(text):  # a library step, on offer wherever it could be of use
            is_offered = brevity == 0 and not is_pointwise
            libraries |= {name: _usage(text)} if is_used or is_offered else {}
        elif is_used:
            used[name] = text.strip() if brevity == 0 else f"/* {_usage(text)} */"
    return _render(
        "coder",
        problem,
        None,
        is_stitched=isinstance(program, Stitched),
        is_pointwise=is_pointwise,
        libraries=libraries,
        used=used,
        task=task,
        steps=lead.steps,
        operators=excerpt.operators[: _OPERATORS[brevity]],
        excerpt=excerpt,
        is_blank=lead.is_blank,
        failed_code=lead.failed_code.strip() * (brevity < BRIEFEST),
        feedback=lead.feedback,
        is_repair=lead.skill == "repair",
    )


def verifier(
    problem: Problem,
    task: Task,
    lead: Lead,
    *,
    code: str,
    evidence: str,
    routes: Sequence[Route],
    waiting: int = 0,
    passages: Sequence[Passage] = (),
    brevity: int = 0,
) -> Prompt:
    operators = lead.parent.program.excerpt(lead.steps, problem.graph).operators
    return _render(
        "verifier",
        problem,
        replies.advice_schema(routes),
        task=task,
        steps=lead.steps,
        waiting=waiting,
        operators=operators[: _OPERATORS[brevity]],
        code=code.strip() * (brevity < BRIEFEST),
        evidence=evidence,
        routes=routes,
        passages=passages[: _PASSAGES[brevity]],
    )
