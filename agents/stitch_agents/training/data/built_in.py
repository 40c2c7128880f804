"""Examples from the built-in Coder's verified steps, with faults and slowdowns seeded in them."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from stitch_agents.coder.language_model import coder_prompt
from stitch_agents.coder.tasks import Candidate, Lead
from stitch_agents.llm import prompts
from stitch_agents.llm.messages import Reply
from stitch_agents.llm.records import Advice, Task
from stitch_agents.planner.task_list import task_by_rule
from stitch_agents.training.data.faults import with_a_fault
from stitch_agents.training.data.slowdowns import slowed_down
from stitch_agents.training.data.splits import graph_key, work_key
from stitch_agents.training.folder import Example
from stitch_agents.training.own_code import own_code
from stitch_agents.training.problems import Problem
from stitch_agents.training.reward.checker import Checker
from stitch_agents.verifier import feedback, paired

_TRIES = 2
"""Faults that may prove harmless, for each that is wanted."""


def _fenced(code: str) -> str:
    return f"```cuda\n{code}\n```"


class BuiltIn:
    def __init__(self, problem: Problem, checker: Checker) -> None:
        self._problem, self._checker = problem, checker
        self._settings = problem.folder.recipe.data
        self._draw = random.Random(f"{problem.folder.recipe.seed} {problem.id}")
        headers = problem.workspace(problem.path).headers(problem.program)
        self._setting = prompts.Problem("", problem.graph, self._settings.precision, headers)

    def _example(self, task: Task, lead: Lead, code: str | None = None) -> Example:
        problem, prompt = self._problem, coder_prompt(self._setting, task, lead)
        operators = problem.program.excerpt(lead.steps, problem.graph).operators
        return Example(
            graph_key(problem.graph),
            "seeded-fault" if lead.failed_code else "built-in",
            lead.skill,
            prompt.system,
            prompt.user,
            lead.steps,
            lead.is_blank,
            problem.id,
            failed_code=lead.failed_code,
            reply=code and _fenced(code),
            work=work_key(problem.graph, operators),
        )

    def _repairs(self, task: Task, lead: Lead, code: str) -> Iterator[Example]:
        wanted = self._wanted(self._settings.faults)
        for broken in islice(with_a_fault(code, self._draw), wanted * _TRIES):
            checked = self._checker.check(self._example(task, lead), Reply(_fenced(broken)))
            if checked.program and checked.result and checked.result.correct is False:
                measured = feedback.faults(checked.result, checked.program.files)
                repair = lead.to_repair(checked.code, Advice("retry", measured=measured))
                yield self._example(task, repair, code)
                if not (wanted := wanted - 1):
                    return

    def _speed_ups(self, task: Task, lead: Lead, code: str) -> Iterator[Example]:
        for slow, advice in slowed_down(code, self._settings.slowdown_kinds, self._draw):
            checked = self._checker.check(self._example(task, lead), Reply(_fenced(slow)))
            program, result, best = checked.program, checked.result, checked.parent_result
            if program and best and result and result.gain and paired.is_loss(result.gain):
                said = Advice("optimize", advice, measured=feedback.comparison(result, best))
                further = Lead(Candidate("slow", program, result), checked.steps, "optimize")
                example = self._example(task, replace(further, feedback=said.feedback), code)
                yield replace(example, origin="seeded-fault", cuda=program.files[program.cuda])

    def _wanted(self, average: float) -> int:
        return int(average + self._draw.random())

    def examples(self) -> Iterator[Example]:
        """Steps that share their code count once."""
        problem, program = self._problem, self._problem.program
        assert problem.result is not None
        start, done = Candidate("start", program, problem.result), set[str]()
        for unit in program.units(problem.graph):
            if done & {unit.kind, unit.id}:
                continue
            task, steps = task_by_rule(unit), program.whole([unit.id], problem.graph)
            done |= {unit.kind, *steps}
            if unit.in_pytorch or self._settings.improve:
                yield self._example(task, Lead(start, task.steps))
            lead = Lead(replace(start, unwritten=frozenset(steps)), steps)
            code = None if unit.in_pytorch else own_code(program, steps)
            yield self._example(task, lead, code)
            yield from self._repairs(task, lead, code) if code else ()
            if code and self._settings.slowdowns and self._checker.gpu(problem):
                wanted = self._wanted(self._settings.slowdowns)
                yield from islice(self._speed_ups(task, lead, code), wanted)
