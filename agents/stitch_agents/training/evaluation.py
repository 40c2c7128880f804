"""Build, pass and cheating rates on the held-out split, of any model."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from stitch_agents.jobs import Finding, JobError, Status
from stitch_agents.jobs.workers.pool import Progress
from stitch_agents.llm.messages import ContextOverflowError, EndpointError, Prompt, Reply
from stitch_agents.training.folder import Example, Folder, bad_folder, read_lines, write_lines
from stitch_agents.training.launch import launch
from stitch_agents.training.reward.grader import Grader, totals


def held_out(folder: Folder) -> list[Example]:
    """Each as often as it is to be sampled."""
    examples = [example for example in folder.examples("held-out") if example.problem]
    if not examples:
        raise bad_folder("No held-out example can be checked. The data needs more problems.")
    return [example for example in examples for _ in range(folder.recipe.eval.samples)]


def evaluations(folder: Folder) -> list[dict[str, Any]]:
    """The latest of each model, oldest first."""
    paths = sorted(folder.path.glob("eval/*/totals.json"), key=lambda path: path.stat().st_mtime_ns)
    return [summary for path in paths for summary in read_lines(path)]


class Evaluation:
    def __init__(self, grader: Grader, progress: Progress = lambda _: None) -> None:
        self._grader, self._progress, self._folder = grader, progress, grader.checker.folder
        self._examples = held_out(self._folder)
        grader.prepare(self._examples[0])
        self._written = 0

    def _count(self, replies: int) -> None:
        self._written += replies
        self._progress(f"Sampled {self._written} of {len(self._examples)} replies")

    def of_weights(self, name: str, weights: str, gpus: Sequence[str] = ()) -> dict[str, Any]:
        """`weights` is a model or an adapter, in a folder or on the Hub."""
        replies: list[Reply] = []

        def take(texts: list[tuple[str, bool]]) -> None:
            replies.extend(Reply(*text) for text in texts)
            self._count(len(texts))

        self._progress(f"Loading {weights}")
        launch(self._folder, {"do": "sample", "weights": weights}, {"replies": take}, gpus)
        return self._graded(name, weights, replies)

    def of_endpoint(self, model: str, ask: Callable[[Prompt], Reply]) -> dict[str, Any]:
        def sample(example: Example) -> Reply:
            try:
                reply = ask(example.prompt)
            except ContextOverflowError as error:
                message = f"A prompt that is too long counts as a failure. {error}."
                self._grader.note(Finding("context-overflow", "warning", message))
                reply = Reply("")
            except EndpointError as error:
                message = f"The model gave no reply. {str(error).rstrip('.')}."
                raise JobError.of(Status.UNDECIDED, "endpoint", message) from error
            self._count(1)
            return reply

        replies = self._grader.checker.side_by_side(sample, self._examples)
        return self._graded(f"served {model}", model, replies)

    def _graded(self, name: str, model: str, replies: Sequence[Reply]) -> dict[str, Any]:
        self._progress(f"Checking {len(replies)} replies")
        pairs = list(zip(self._examples, replies, strict=True))
        graded = list(zip(pairs, self._grader.grade_all(pairs), strict=True))
        summary = {
            "name": name,
            "model": model,
            "gpu": self._grader.gpu or None,
            "problems": len({example.graph for example in self._examples}),
            **totals([grade for _, grade in graded]),
            "skills": {
                skill: totals([grade for (example, _), grade in graded if example.skill == skill])
                for skill in dict.fromkeys(example.skill for example in self._examples)
            },
        }
        out = self._folder.path / "eval" / re.sub(r"\W+", "-", name).strip("-")[-100:]
        samples = (
            {"problem": example.problem, "skill": example.skill, "reply": reply.text, **asdict(g)}
            for (example, reply), g in graded
        )
        write_lines(out / "samples.jsonl", samples)
        write_lines(out / "totals.json", [summary])
        return summary
