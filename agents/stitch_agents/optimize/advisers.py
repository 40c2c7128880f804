"""The Planner and the Verifier, with what they look up. Rules stand in for a useless answer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

from stitch_agents.coder.edits.program import Unit
from stitch_agents.jobs import Finding, JobError
from stitch_agents.llm.messages import Prompt
from stitch_agents.llm.retrieval.library import Library
from stitch_agents.llm.retrieval.passages import Passage
from stitch_agents.optimize import evidence, prompts, replies
from stitch_agents.optimize.asking import Asker
from stitch_agents.optimize.evaluation import Evaluator
from stitch_agents.optimize.memory import Lesson, Memory
from stitch_agents.optimize.prompts import Problem
from stitch_agents.optimize.records import Advice, Attempt, Candidate, Route, Task
from stitch_agents.optimize.selection import Entry
from stitch_agents.optimize.session import Session

_AFTER_FAILURE: tuple[Route, ...] = ("retry", "next", "replan")
_AFTER_SUCCESS: tuple[Route, ...] = ("optimize", "next", "replan", "final")
_HOTSPOTS = (12, 6, 3)


def _names(operators: Iterable[str]) -> list[str]:
    found = (re.search(r"= (\w+)\(", line) for line in operators)
    return list(dict.fromkeys(name[1] for name in found if name))


def task_by_rule(unit: Unit) -> Task:
    if unit.in_pytorch:
        return Task(f"Move {unit.id} out of PyTorch", (unit.id,), technique="A kernel of its own")
    return Task(f"Make {unit.id} faster", (unit.id,))


class Advisers:
    def __init__(self, session: Session, problem: Problem, asker: Asker, evaluator: Evaluator):
        self._session, self._problem = session, problem
        self._asker, self._evaluator = asker, evaluator
        self._library = Library(embed=asker.client.embed)
        self._memory = Memory() if session.options.memory else None

    @contextmanager
    def _optional(self) -> Iterator[None]:
        """The run goes on without a damaged index or memory."""
        try:
            yield
        except JobError as error:
            self._session.note(Finding(error.findings[0].code, "warning", str(error)))

    def _passages(self, *about: str) -> list[Passage]:
        passages, problems = self._library.search(" ".join([self._problem.graph.card, *about]))
        self._session.note(*problems)
        return passages

    def plan(
        self,
        name: str,
        base: Candidate,
        units: Sequence[Unit],
        history: Sequence[Attempt],
        why: str,
    ) -> list[Task]:
        """For these units. Each that still runs in PyTorch has a task, whatever the model says."""
        profile = self._evaluator.profile(base)
        spots = run.hotspots if (run := evidence.run_of(profile)) else ()
        costs = {u.id: sum(s.ms for s in spots if evidence.is_about(s, [u.id])) for u in units}
        dearest = sorted(units, key=lambda unit: -costs[unit.id])

        @cache
        def look_up() -> tuple[list[str], list[Passage]]:
            shown = (base.program.excerpt([u.id], self._problem.graph) for u in dearest[:5])
            operators = _names(line for excerpt in shown for line in excerpt.operators)
            bounds = {spot.counters.bound for spot in spots if spot.counters}
            lessons: list[str] = []
            with self._optional():
                if self._memory:
                    lessons = self._memory.recall(base.result.gpu or "the host", bounds, operators)
            return lessons, self._passages(*operators, *bounds, *(s.cause for s in spots[:3]))

        def prompt(brevity: int) -> Prompt:
            lessons, passages = look_up()
            return prompts.planner(
                self._problem,
                units,
                costs=costs,
                profile=evidence.hotspots(profile, base.program.files, _HOTSPOTS[brevity]),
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
        tasks = replies.read_plan(reply.answer, resolve) if reply else None
        if tasks is None:
            message = "The Planner's reply held no usable plan, so rules ordered the tasks."
            self._session.note(Finding("plan-by-rule", "info", message))
            one_of_each = {unit.kind: unit for unit in reversed(dearest)}.values()
            tasks = [task_by_rule(unit) for unit in dearest if unit in one_of_each]
        planned = {step for task in tasks for step in task.steps}
        planned |= {step for attempt in history for step in attempt.steps}
        return tasks + [task_by_rule(u) for u in units if u.in_pytorch and u.id not in planned]

    def review(self, task: Task, entry: Entry, waiting: int) -> Advice:
        measured = entry.evidence
        routes = _AFTER_SUCCESS if entry.is_correct else _AFTER_FAILURE
        if entry.candidate is None:  # the refusal says all that there is to say
            return Advice("retry", measured=measured)
        if entry.is_correct:
            profile = self._evaluator.profile(entry.candidate)
            figures = evidence.hotspots(profile, entry.candidate.program.files, 2, entry.steps)
            measured = f"{measured}\n{figures}".strip()
        prompt = partial(
            prompts.verifier,
            self._problem,
            task,
            entry.lead,
            code=entry.code,
            evidence=measured,
            routes=routes,
            waiting=waiting,
        )
        passages = cache(lambda: self._passages(task.technique, measured))
        reply = self._asker.ask(
            "verifier", entry.id, lambda brevity: prompt(passages=passages(), brevity=brevity)
        )
        advice = replies.read_advice(reply.answer, routes) if reply else None
        advice = advice or Advice("next" if entry.is_correct else "retry")
        return replace(advice, measured=measured)

    def remember(self, task: Task, entry: Entry) -> None:
        lead = entry.lead
        if self._memory is None or entry.candidate is None:
            return
        before = lead.parent.result.timing
        is_timed = evidence.are_comparable(entry.candidate.result, lead.parent.result)
        technique = lead.technique or task.technique or task.title
        lesson = Lesson(
            lead.parent.result.gpu or "the host",
            evidence.bottleneck(self._evaluator.profiles.get(lead.parent.id), lead.steps),
            " ".join(
                _names(lead.parent.program.excerpt(lead.steps, self._problem.graph).operators)[:8]
            ),
            technique[:200].rstrip("."),
            entry.verdict,
            before.ms / entry.ms if is_timed and before and entry.ms else None,
        )
        run = self._session.log.of("run")[0]["id"]
        with self._optional():
            self._memory.remember(f"{run} {entry.id}", lesson)
