"""A language model as the Coder: it rewrites the steps of a task, and answers with CUDA."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.tasks import Assignment, Lead, Submission
from stitch_agents.llm import building_blocks
from stitch_agents.llm.asking import Asker
from stitch_agents.llm.messages import Prompt, Reply
from stitch_agents.llm.prompts import BRIEFEST, OPERATORS, Problem, render
from stitch_agents.llm.records import Task
from stitch_agents.llm.retrieval.passages import Passage
from stitch_agents.llm.session import side_by_side
from stitch_runtime.source.definitions import Piece

_BASIC = {"base.cuh", "kernel.cuh", "launch.cuh", "program.cuh", "stitch.cuh"}
"""The headers that the Coder's instructions sum up."""
_FENCE = re.compile(r"^[ \t]*```+[ \t]*([\w+]*)[^\n]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_CUDA = re.compile(r"__global__|__device__|stitch::define|\(Program p\b|<<<")


def _examples(
    operators: Sequence[str], headers: Container[str], words: Container[str]
) -> Iterator[Passage]:
    """Of the building blocks that suit these operators, unless the code shows their use already."""
    for name, note in building_blocks.on_offer(operators).items():
        (header,) = re.findall(r'#include "(.+)"', note.text)
        if header in headers and name not in words:
            yield note


def coder_prompt(problem: Problem, task: Task, lead: Lead, brevity: int = 0) -> Prompt:
    program = lead.parent.program
    excerpt = program.excerpt(lead.steps, problem.graph, lead.is_blank)
    words, others = Piece(excerpt.code).words, problem.headers.keys() - _BASIC
    libraries, used = dict[str, str](), dict[str, str]()
    is_pointwise = problem.graph.are_pointwise(excerpt.operators)
    for name, text in sorted((name, problem.headers[name]) for name in others):
        is_used = not words.isdisjoint(building_blocks.names_in(text))
        usage = building_blocks.usage(text)
        if "p.step(" in usage:  # a library step, on offer wherever it could be of use
            is_offered = brevity == 0 and not is_pointwise
            libraries |= {name: usage} if is_used or is_offered else {}
        elif is_used:
            used[name] = text.strip() if brevity == 0 else f"/* {usage} */"
    return render(
        "coder",
        problem,
        None,
        is_stitched=isinstance(program, Stitched),
        is_pointwise=is_pointwise,
        libraries=libraries,
        used=used,
        examples=[] if brevity else [*_examples(excerpt.operators, problem.headers, words)],
        task=task,
        steps=lead.steps,
        operators=problem.graph.shortened(excerpt.operators, OPERATORS[brevity]),
        excerpt=excerpt,
        is_blank=lead.is_blank,
        failed_code=lead.failed_code.strip() * (brevity < BRIEFEST),
        feedback=lead.feedback,
        is_repair=lead.skill == "repair",
    )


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


@dataclass(frozen=True)
class LanguageModelCoder:
    problem: Problem
    asker: Asker

    def write(self, assignment: Assignment) -> Submission:
        def ask(name: str) -> Reply | None:
            prompt = partial(coder_prompt, self.problem, assignment.task, assignment.leads[name])
            return self.asker.ask("coder", name, prompt)

        replies = zip(assignment.leads, side_by_side(ask, assignment.leads), strict=True)
        return Submission(assignment, {name: reply for name, reply in replies if reply})
