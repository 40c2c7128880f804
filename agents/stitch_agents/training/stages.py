"""The warm start and GRPO, as the client sees them: rewards, progress, curves and a clean stop."""

import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from stitch_agents.jobs import Finding, JobError, Status
from stitch_agents.jobs.runners.local import visible_gpus
from stitch_agents.jobs.workers.pool import Progress
from stitch_agents.llm.messages import Reply
from stitch_agents.training.curves import draw_curves
from stitch_agents.training.data.splits import some_graphs
from stitch_agents.training.folder import Example, Folder, Stage, bad_folder, write_lines
from stitch_agents.training.launch import Handlers, launch
from stitch_agents.training.reward.grader import Grade, Grader, totals


def share_gpus(folder: Folder, on_ray: bool) -> tuple[list[str], list[str]]:
    """The model's and the Verifier's. They overlap only if there is just one."""
    gpus = visible_gpus()
    kept = min(folder.recipe.reward.gpus, len(gpus) - 1)
    return (gpus, gpus) if on_ray or kept < 1 else (gpus[:-kept], gpus[-kept:])


def examples_for(folder: Folder, stage: Stage) -> list[Example]:
    """The warm start needs a known reply, and GRPO a way to check a new one.

    Rollouts agree on a reply that the model has learnt by heart, and then teach nothing.
    """
    everything, share = folder.examples("train"), folder.recipe.sft.share
    chosen = some_graphs((e.graph for e in everything), share, f"sft {folder.recipe.seed}")

    def is_taught(example: Example) -> bool:
        return bool(example.reply and (example.graph in chosen or not example.problem))

    if stage == "sft":
        examples = [*filter(is_taught, everything)]
    else:
        examples = [e for e in everything if e.problem and (share == 1 or not is_taught(e))]
    if not examples:
        need = "has a known reply" if stage == "sft" else "can be checked"
        raise bad_folder(f"No training example {need}, so {stage} has nothing to learn from.")
    return examples


def words_for(metrics: dict[str, Any]) -> str:
    if "reward" not in metrics:
        return f"loss {metrics['loss']:.4f}"
    return "reward {reward:.2f}; of {samples}, {passed} pass and {cheated} cheat".format(**metrics)


def _share_alike(rollouts: Sequence[tuple[int, Reply, Grade]]) -> float:
    """Of the prompts. TRL's figure is of the whole batch where that scales the rewards."""
    earned: dict[int, set[float]] = {}
    for number, _, grade in rollouts:
        earned.setdefault(number, set()).add(grade.reward)
    return sum(len(rewards) == 1 for rewards in earned.values()) / len(earned)


class Training:
    """One stage, from its last checkpoint to the recipe's number of steps."""

    def __init__(
        self,
        folder: Folder,
        stage: Stage,
        grader: Grader | None = None,
        progress: Progress = lambda _: None,
        gpus: Sequence[str] = (),
    ) -> None:
        self._gpus = gpus
        self._folder, self._stage, self._grader, self._progress = folder, stage, grader, progress
        self._steps: int = getattr(folder.recipe, stage).steps
        self._examples = examples_for(folder, stage)
        self._rollouts: list[tuple[int, Reply, Grade]] = []
        self._grading_seconds = self._graded_until = 0.0
        self._stops: dict[int, bool] = {}
        self._is_stopping, self._lock, self._since = False, threading.Lock(), time.monotonic()

    def stop(self) -> None:
        """From any thread. The step under way is finished and saved."""
        self._is_stopping = True

    def _reward(self, replies: list[tuple[int, str, bool]]) -> list[float]:
        assert self._grader is not None
        given = [(self._examples[n], Reply(text, is_cut)) for n, text, is_cut in replies]
        began = time.monotonic()
        grades = self._grader.grade_all(given)
        with self._lock:
            ended = time.monotonic()
            self._grading_seconds += ended - max(began, self._graded_until)
            self._graded_until = ended
            self._rollouts += [
                (number, reply, grade)
                for (number, *_), (_, reply), grade in zip(replies, given, grades, strict=True)
            ]
        return [grade.reward for grade in grades]

    def _may_go_on(self, step: int) -> bool:
        """Every rank gets the same answer."""
        return not self._stops.setdefault(step, self._is_stopping)

    def _report(self, step: int, figures: dict[str, float]) -> None:
        with self._lock:
            rollouts, self._rollouts = self._rollouts, []
            grading, self._grading_seconds = self._grading_seconds, 0.0
        began, self._since = self._since, time.monotonic()
        metrics = {"step": step, "seconds": round(self._since - began, 1), **figures}
        if rollouts:
            metrics |= totals([grade for *_, grade in rollouts])
            metrics["frac_reward_zero_std"] = _share_alike(rollouts)
            metrics["grading_seconds"] = round(grading, 1)
            kept = (
                {"problem": self._examples[number].problem, "reply": reply.text, **asdict(grade)}
                for number, reply, grade in rollouts
            )
            write_lines(self._folder.path / self._stage / "rollouts" / f"{step}.jsonl", kept)
        self._folder.add_metrics(self._stage, metrics)
        draw_curves(self._folder)
        self._progress(f"{self._stage} step {step} of {self._steps}, {words_for(metrics)}")

    def _done(self) -> int:
        return (self._folder.checkpoint(self._stage) or (0,))[0]

    def run(self) -> None:
        """Raises `JobError` if it ends before the last step."""
        with self._folder.held():
            self._run()
        if (done := self._done()) < self._steps:
            message = (
                f"Stopped at step {done} of {self._steps}. The same command goes on from there."
            )
            raise JobError.of(Status.UNDECIDED, "cancelled", message)

    def _run(self) -> None:
        folder, stage, first = self._folder, self._stage, self._done()
        warm = (folder.checkpoint("sft") or (0,))[0]
        if stage == "grpo" and not first and warm < folder.recipe.sft.steps:
            raise bad_folder(
                f"The warm start is at step {warm} of {folder.recipe.sft.steps}. "
                "Run `stitch train sft`, or lower sft.steps."
            )
        if first < self._steps:
            if self._grader:
                self._grader.prepare(self._examples[0])
                for finding in self._grader.findings:
                    self._progress(finding.message.rstrip("."))
            self._progress(f"Loading the model for {stage}, from step {first}")
            handlers: Handlers = {
                "reward": self._reward,
                "go_on": self._may_go_on,
                "report": self._report,
            }
            launch(folder, {"do": stage}, handlers, self._gpus, distributed=True)
        metrics = [m for m in folder.metrics(stage) if m["step"] > first]
        if self._grader and metrics and not any(m.get("grad_norm") for m in metrics):
            message = (
                "Within each group all rollouts earned the same, so GRPO learnt nothing. If none "
                "passed, lengthen the warm start or set grpo.head-start."
            )
            self._grader.note(Finding("no-signal", "warning", message))
