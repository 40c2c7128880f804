"""A language model as the Planner: its tasks in order, each pursued as the Verifier advises."""

from collections.abc import Collection
from dataclasses import asdict, replace

from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.tasks import Assignment, Candidate, Lead
from stitch_agents.jobs.graph import Graph
from stitch_agents.llm.records import ITERATIONS, Advice, Stop, Task
from stitch_agents.llm.session import Session
from stitch_agents.planner.task_list import TaskLister, task_by_rule
from stitch_agents.verifier.language_model import Review
from stitch_agents.verifier.selection import Entry

PATIENCE = 3
"""Correct candidates in a row that gain nothing, after which a task is left."""


class LanguageModelPlanner:
    def __init__(
        self,
        session: Session,
        graph: Graph,
        lister: TaskLister,
        base: Candidate,
        excluded: Collection[str],
    ) -> None:
        """`excluded` are the steps that the user left out."""
        self._session, self._graph, self._lister = session, graph, lister
        self._base, self._excluded = base, excluded
        self._iteration = self._fruitless = 0
        self._waiting: list[Task] | None = None
        """None when a plan is due."""
        self._replan_reason = ""
        self._task = Task("", ())
        self._leads: list[Lead] = []
        self.stopped: Stop = "finished"

    def plan(self, review: Review | None) -> Assignment | None:
        if review and not self._follow(review):
            return None
        iterations = self._session.options.iterations or ITERATIONS
        if self._iteration == iterations:
            self.stopped = "iterations" if self._leads or self._waiting != [] else "finished"
            return None
        self._iteration += 1
        self._session.stage = f"Iteration {self._iteration} of {iterations}"
        if not (self._leads or self._begin_task()):
            return None
        leads = {f"{self._iteration}.{n}": lead for n, lead in enumerate(self._leads, 1)}
        return Assignment(self._task, leads, len(self._waiting or ()))

    def _begin_task(self) -> bool:
        base, log, name = self._base, self._session.log, str(self._iteration)
        units = [unit for unit in base.program.units(self._graph) if unit.id not in self._excluded]
        if self._waiting is None:
            history = [a for a in log.attempts if int(a.id.partition(".")[0]) < self._iteration]
            tasks = self._lister.tasks(name, base, units, history, self._replan_reason)
            log.once("plan", name, lambda: {"tasks": [*map(asdict, tasks)]})
            left = base.unwritten - {step for task in tasks for step in task.steps}
            self._waiting = tasks + [task_by_rule(unit) for unit in units if unit.id in left]
        while self._waiting:
            task = self._waiting.pop(0)
            # An earlier task may have fused some of its steps away.
            steps = tuple(unit.id for unit in units if unit.id in task.steps)
            if isinstance(base.program, Stitched) and not base.unwritten.isdisjoint(steps):
                steps = base.program.whole(steps, self._graph)
            if steps:
                self._task, self._fruitless = task, 0
                self._leads = [Lead(base, steps)] * self._session.options.candidates
                return True
        return False

    def _further(self, entry: Entry, advice: Advice) -> list[Lead]:
        """One lead goes on from this candidate, and the others from the best so far."""
        assert entry.candidate is not None
        base = self._base
        own = Lead(entry.candidate, entry.steps, "optimize", advice.feedback, technique=advice.text)
        steps = tuple(step for step in self._task.steps if base.program.resolve(step) == [step])
        other = own if base.id == entry.id or not steps else replace(own, parent=base, steps=steps)
        return [own, *[other] * (self._session.options.candidates - 1)]

    def _follow(self, review: Review) -> bool:
        """Sets the leads of the next iteration. Without any, the next task begins.

        False if it is time for the final test.
        """
        self._base, advised = review.base, review.advised
        if review.has_gained is not None:
            self._fruitless = 0 if review.has_gained else self._fruitless + 1
        self._leads = [
            entry.lead.to_repair(entry.code, advice)
            for entry, advice in advised
            if advice.route == "retry"
        ]
        routes = [advice.route for _, advice in advised]
        if "optimize" in routes and self._fruitless < PATIENCE:
            room = self._session.options.candidates - len(self._leads)
            self._leads += self._further(*advised[0])[:room]
        elif "final" in routes and not (self._base.unwritten and self._waiting):
            return False
        elif "replan" in routes and not self._leads:
            self._waiting, self._replan_reason = None, advised[routes.index("replan")][1].feedback
        return True
