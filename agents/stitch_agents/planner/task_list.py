"""Asks a language model which tasks are worth doing. Rules stand in for a useless answer."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from stitch_agents.coder.edits.program import Unit
from stitch_agents.coder.tasks import Candidate
from stitch_agents.jobs import Finding
from stitch_agents.jobs.graph import operator_names
from stitch_agents.llm import building_blocks
from stitch_agents.llm.asking import Asker
from stitch_agents.llm.lookup import Lookup
from stitch_agents.llm.messages import Prompt
from stitch_agents.llm.prompts import OPERATORS, PASSAGES, Problem, render
from stitch_agents.llm.records import Attempt, Task
from stitch_agents.llm.replies import TEXT, object_schema, objects_in, one_line
from stitch_agents.llm.retrieval.passages import Passage
from stitch_agents.llm.session import Session
from stitch_agents.verifier import feedback
from stitch_agents.verifier.evaluation import Evaluator

MAX_TASKS = 20
MAX_STEPS = 12
_UNITS = (60, 20, 8)
_SOURCE = (8000, 2000, 0)
_HISTORY = (20, 8, 3)
_HOTSPOTS = (12, 6, 3)
"""How much of each a prompt holds, by brevity."""
_DETAILS = ("shapes", "constraints", "technique", "expected_gain")
_TASK = object_schema(
    title=TEXT, steps={"type": "array", "items": TEXT}, **dict.fromkeys(_DETAILS, TEXT)
)
PLAN_SCHEMA = object_schema(tasks={"type": "array", "items": _TASK})


def planner_prompt(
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
    tilings = [kinds[kind][0].tiling for kind in listed]
    operators = [line for kind in listed for line in kinds[kind][0].operators]
    notes = building_blocks.on_offer(operators if problem.headers and not brevity else ())
    offered = {name: note.source.rpartition(": ")[2] for name, note in notes.items()}
    return render(
        "planner",
        problem,
        PLAN_SCHEMA,
        max_steps=MAX_STEPS,
        is_stitched=bool(problem.headers),
        source=problem.source[: _SOURCE[brevity]].strip(),
        units=[
            (
                same[0],
                problem.graph.shortened(same[0].operators, OPERATORS[brevity] // 10),
                sum(1 + len(unit.repeats) for unit in same) - 1,
                [unit.id for unit in same[1:4]],
            )
            for kind, same in kinds.items()
            if kind in listed
        ],
        left_out=len(kinds) - len(listed),
        blocks=offered
        | ({} if from_scratch else building_blocks.explained(tilings, problem.headers)),
        profile=profile,
        history=history[-_HISTORY[brevity] :],
        reason=reason,
        lessons=lessons[: _HISTORY[brevity]],
        passages=passages[: PASSAGES[brevity]],
        from_scratch=from_scratch,
    )


def read_plan(answer: str, resolve: Callable[[str], list[str]]) -> list[Task] | None:
    """None if there is no plan in it. An empty list is a plan: that nothing is worth doing."""
    given = next((o["tasks"] for o in objects_in(answer) if isinstance(o.get("tasks"), list)), None)
    tasks = []
    for item in (item for item in given or () if isinstance(item, dict)):
        names = item.get("steps")
        names = names if isinstance(names, list) else [names]
        steps = dict.fromkeys(step for name in names for step in resolve(str(name))[:1])
        if steps:
            title = one_line(item.get("title")) or f"Improve {next(iter(steps))}"
            details = (one_line(item.get(field)) for field in _DETAILS)
            tasks.append(Task(title, tuple(steps)[:MAX_STEPS], *details))
    return tasks[:MAX_TASKS] if tasks or given == [] else None


def task_by_rule(unit: Unit) -> Task:
    if unit.in_pytorch:
        return Task(f"Move {unit.id} out of PyTorch", (unit.id,), technique="A kernel of its own")
    return Task(f"Make {unit.id} faster", (unit.id,))


class TaskLister:
    def __init__(
        self, session: Session, problem: Problem, asker: Asker, lookup: Lookup, evaluator: Evaluator
    ) -> None:
        self._session, self._problem, self._asker = session, problem, asker
        self._lookup, self._evaluator = lookup, evaluator

    def tasks(
        self,
        name: str,
        base: Candidate,
        units: Sequence[Unit],
        history: Sequence[Attempt],
        why: str,
    ) -> list[Task]:
        """For these units. Each that still runs in PyTorch has a task, whatever the model says."""
        profile = self._evaluator.profile(base)
        spots = run.hotspots if (run := feedback.run_of(profile)) else ()
        steps = {unit.id: {unit.id, *unit.repeats} for unit in units}
        costs = {u: sum(s.ms for s in spots if feedback.is_about(s, steps[u])) for u in steps}
        dearest = sorted(units, key=lambda unit: -costs[unit.id])

        @cache
        def look_up() -> tuple[list[str], list[Passage]]:
            lines = [line for unit in dearest[:5] for line in unit.operators]
            operators = operator_names(lines)
            bottlenecks = {spot.counters.bound for spot in spots if spot.counters}
            lessons = self._lookup.recall(base.result.gpu, bottlenecks, operators)
            return lessons, self._lookup.passages(
                lines, *operators, *bottlenecks, *(s.cause for s in spots[:3])
            )

        def prompt(brevity: int) -> Prompt:
            lessons, passages = look_up()
            return planner_prompt(
                self._problem,
                units,
                costs=costs,
                profile=feedback.hotspots(profile, base.program.files, _HOTSPOTS[brevity]),
                history=history,
                reason=why,
                lessons=lessons,
                passages=passages,
                from_scratch=bool(base.unwritten),
                brevity=brevity,
            )

        def resolve(name: str) -> list[str]:
            return [step for step in base.program.resolve(name) if step in costs]

        reply = self._asker.ask("planner", name, prompt)
        tasks = read_plan(reply.answer, resolve) if reply else None
        if tasks is None:
            message = "The Planner's reply held no usable plan, so rules ordered the tasks."
            self._session.note(Finding("plan-by-rule", "info", message))
            one_of_each = {unit.kind: unit for unit in reversed(dearest)}.values()
            tasks = [task_by_rule(unit) for unit in dearest if unit in one_of_each]
        planned = {step for task in tasks for step in task.steps}
        planned |= {step for attempt in history for step in attempt.steps}
        return tasks + [task_by_rule(u) for u in units if u.in_pytorch and u.id not in planned]
