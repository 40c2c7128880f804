"""Examples from the built-in Coder's verified steps, with faults and slowdowns seeded in them."""

import random
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.language_model import coder_prompt
from stitch_agents.coder.tasks import Candidate, Lead
from stitch_agents.llm import prompts
from stitch_agents.llm.messages import Reply
from stitch_agents.llm.records import Advice, Task
from stitch_agents.planner.task_list import task_by_rule
from stitch_agents.training.data.faults import slowed_down, with_a_fault
from stitch_agents.training.data.splits import graph_key, work_key
from stitch_agents.training.folder import Example
from stitch_agents.training.problems import Problem
from stitch_agents.training.reward.checker import Checker
from stitch_agents.verifier import feedback, paired
from stitch_runtime.source.definitions import definitions, masked
from stitch_runtime.source.statements import body_of, states_steps

_TRIES = 2
"""Faults that may prove harmless, for each that is wanted."""


def _fenced(code: str) -> str:
    return f"```cuda\n{code}\n```"


def _unwrapped(code: str) -> str:
    """Where the compiler breaks a long line is nothing that a model should have to learn."""
    for found in reversed(list(re.finditer(r"(?<=,)\n +", masked(code)))):
        if found[0] == code[found.start() : found.end()]:
            code = f"{code[: found.start()]} {code[found.end() :]}"
    return code


def _parts(program: Stitched) -> set[str]:
    pieces = definitions(program.files[program.cuda])
    statements = (s for piece in pieces if states_steps(piece) for s in body_of(piece)[1])
    return {part.bare for part in (*statements, *(p for p in pieces if not states_steps(p)))} - {""}


def own_code(program: Stitched, steps: tuple[str, ...]) -> str | None:
    """None unless, as a reply, it gives the very program that the Verifier passed."""
    code = _unwrapped(program.as_reply(steps))
    try:
        return code if _parts(program.rewritten(steps, code, True)[0]) == _parts(program) else None
    except RefusedError:
        return None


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
        for slow, advice in slowed_down(code, self._draw):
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
