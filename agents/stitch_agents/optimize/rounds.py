"""The loop: in each iteration the Coder writes, measurement judges, and the Verifier routes."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.optimize import evidence, prompts
from stitch_agents.optimize.advisers import Advisers, task_by_rule
from stitch_agents.optimize.asking import Asker
from stitch_agents.optimize.prompts import Problem
from stitch_agents.optimize.records import ITERATIONS, Advice, Candidate, Lead, Stop, Task
from stitch_agents.optimize.selection import Contest, Entry, by_speed
from stitch_agents.optimize.session import Session, side_by_side

PATIENCE = 3
"""Correct candidates in a row that gain nothing, after which a task is left."""


@dataclass
class LoopState:
    base: Candidate
    """What new tasks start from: the best, or from scratch the Coder's own draft."""
    excluded: Collection[str]
    """The units that the user left out."""
    tasks: list[Task] | None = None
    """Those still to begin. None when a plan is due."""
    replan_reason: str = ""
    task: Task | None = None
    leads: list[Lead] = field(default_factory=list)
    fruitless: int = 0


class Rounds:
    def __init__(
        self,
        session: Session,
        problem: Problem,
        contest: Contest,
        asker: Asker,
        advisers: Advisers,
        state: LoopState,
    ) -> None:
        self._session, self._problem, self._contest = session, problem, contest
        self._asker, self._advisers, self.state = asker, advisers, state
        self._options = session.options

    def _begin_task(self, iteration: int) -> bool:
        state, graph, log = self.state, self._problem.graph, self._session.log
        base = state.base
        units = [unit for unit in base.program.units(graph) if unit.id not in state.excluded]
        if state.tasks is None:
            history = [a for a in log.attempts if int(a.id.partition(".")[0]) < iteration]
            tasks = self._advisers.plan(str(iteration), base, units, history, state.replan_reason)
            log.once("plan", str(iteration), lambda: {"tasks": [*map(asdict, tasks)]})
            planned = {step for task in tasks for step in task.steps}
            state.tasks = tasks + [
                task_by_rule(u) for u in units if u.id in base.unwritten - planned
            ]
        while state.tasks:
            task = state.tasks.pop(0)
            # An earlier task may have fused some of its steps away.
            steps = tuple(unit.id for unit in units if unit.id in task.steps)
            if isinstance(base.program, Stitched) and not base.unwritten.isdisjoint(steps):
                steps = base.program.whole(steps, graph)
            if steps:
                state.task, state.fruitless = task, 0
                state.leads = [Lead(base, steps)] * self._options.candidates
                return True
        return False

    def _write(self, task: Task, named: tuple[str, Lead]) -> Entry | None:
        name, lead = named
        reply = self._asker.ask("coder", name, partial(prompts.coder, self._problem, task, lead))
        return self._contest.enter(name, lead, reply) if reply else None

    def _advance(self, entry: Entry) -> None:
        """From scratch, a correct candidate joins the draft however slow it is."""
        state, new = self.state, entry.candidate
        assert new is not None
        is_better_draft = self._options.from_scratch and (
            len(new.unwritten) < len(state.base.unwritten)
            or evidence.is_faster(new.result, state.base.result)
        )
        has_gained = entry.verdict == "kept" or is_better_draft
        state.base = new if has_gained else state.base
        state.fruitless = 0 if has_gained else state.fruitless + 1

    def _further(self, entry: Entry, advice: Advice) -> list[Lead]:
        """One lead goes on from this candidate, and the others from the best so far."""
        base = self.state.base
        assert entry.candidate is not None and self.state.task is not None
        own = Lead(entry.candidate, entry.steps, "optimize", advice.feedback, technique=advice.text)
        steps = tuple(s for s in self.state.task.steps if base.program.resolve(s) == [s])
        other = own if base.id == entry.id or not steps else replace(own, parent=base, steps=steps)
        return [own, *[other] * (self._options.candidates - 1)]

    def _route(self, task: Task, entries: Sequence[Entry]) -> bool:
        """Sets the leads of the next iteration. Without any, the next task begins.

        False if it is time for the final test.
        """
        state = self.state
        kept = [entry for entry in entries if entry.id == self._contest.best.id]
        passed = (kept or by_speed(entries))[:1]
        if passed:
            self._advance(passed[0])
        # Once the base has moved on, a repair would be of an older program.
        is_open = not passed or state.base.id != passed[0].id
        failed = [
            entry
            for entry in entries
            if is_open and not entry.is_correct and entry.lead.repairs < self._options.repairs
        ]
        review = partial(self._advisers.review, task, waiting=len(state.tasks or ()))
        advised = [*zip(passed + failed, side_by_side(review, passed + failed), strict=True)]
        for entry, advice in advised:
            self._session.log.once("advice", entry.id, partial(_advice_event, entry.id, advice))
        state.leads = [
            entry.lead.to_repair(entry.code, advice)
            for entry, advice in advised
            if advice.route == "retry"
        ]
        routes = [advice.route for _, advice in advised]
        if "optimize" in routes and state.fruitless < PATIENCE:
            state.leads += self._further(*advised[0])[: self._options.candidates - len(state.leads)]
        elif "final" in routes and not (state.base.unwritten and state.tasks):
            return False
        elif "replan" in routes and not state.leads:
            state.tasks, state.replan_reason = None, advised[routes.index("replan")][1].feedback
        return True

    def run(self) -> Stop:
        state, iterations = self.state, self._options.iterations or ITERATIONS
        for iteration in range(1, iterations + 1):
            self._session.stage = f"Iteration {iteration} of {iterations}"
            if not (state.leads or self._begin_task(iteration)):
                return "finished"
            task = state.task
            assert task is not None
            named = [(f"{iteration}.{n}", lead) for n, lead in enumerate(state.leads, 1)]
            written = side_by_side(partial(self._write, task), named)
            entries = self._contest.settle(task.title, [entry for entry in written if entry])
            for entry in entries:
                self._advisers.remember(task, entry)
            if not self._route(task, entries):
                return "finished"
        return "iterations" if state.leads or state.tasks != [] else "finished"


def _advice_event(candidate: str, advice: Advice) -> dict[str, object]:
    return {"candidate": candidate, "route": advice.route, "feedback": advice.feedback}
