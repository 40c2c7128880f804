"""What `stitch train` can do in one folder, with the workers and the models that it needs."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from stitch_agents.jobs import Finding, Target
from stitch_agents.jobs.runners import open_runner
from stitch_agents.jobs.workers.pool import Progress
from stitch_agents.llm.choice import Endpoint, choose_endpoint
from stitch_agents.llm.messages import Prompt, Reply
from stitch_agents.training.comparison import gains
from stitch_agents.training.data.making import DataMaker
from stitch_agents.training.evaluation import Evaluation, evaluations
from stitch_agents.training.folder import STAGES, Folder, Stage, bad_folder
from stitch_agents.training.launch import check_installed, launch
from stitch_agents.training.reward.checker import Checker
from stitch_agents.training.reward.grader import Grader
from stitch_agents.training.reward.judge import Judge
from stitch_agents.training.stages import Training, share_gpus

_MOST_JOBS = 12
"""On one GPU. Each holds three CUDA contexts at most."""


def _jobs_per_gpu(gpus: int) -> int:
    """A check is mostly nvcc's time, so there is one for each core, and timings take turns."""
    return max(min(len(os.sched_getaffinity(0)) // max(gpus, 1), _MOST_JOBS), 1)


class Pipeline(ExitStack):
    """`ray` is a cluster's address. The `judge` and any served model are asked at `base_url`."""

    def __init__(
        self,
        path: Path,
        progress: Progress = lambda _: None,
        ray: str | None = None,
        judge: str | None = None,
        base_url: str | None = None,
    ) -> None:
        super().__init__()
        self.folder, self._progress = Folder(path.resolve()), progress
        self._ray, self._judge, self._base_url = ray, judge, base_url
        self._model_gpus, self._verifier_gpus = share_gpus(self.folder, ray is not None)
        self._judge_endpoint = choose_endpoint(base_url) if judge else None
        self._sources: list[DataMaker | Grader] = []

    @property
    def findings(self) -> list[Finding]:
        return [finding for source in self._sources for finding in source.findings]

    @property
    def gpu(self) -> str | None:
        """The GPU that replies were checked on."""
        return next((s.gpu for s in self._sources if isinstance(s, Grader)), None) or None

    @cached_property
    def checker(self) -> Checker:
        jobs = self.folder.recipe.reward.jobs or _jobs_per_gpu(len(self._verifier_gpus))
        runner = self.enter_context(open_runner(self._ray, self._verifier_gpus, jobs))
        return Checker(self.folder, runner)

    def _asker(self, model: str, endpoint: Endpoint) -> Callable[[Prompt], Reply]:
        from stitch_agents.llm.client import Client  # openai takes seconds to import

        client = Client(endpoint, self.checker.cancelled, self._progress)
        return partial(self.enter_context(closing(client)).complete, model)

    @cached_property
    def grader(self) -> Grader:
        judge = None
        if self._judge and (endpoint := self._judge_endpoint):
            name = f"{self._judge} at {endpoint.address}"
            judge = Judge(name, self._asker(self._judge, endpoint), self.checker)
        self._sources.append(grader := Grader(self.checker, judge))
        return grader

    def check_fit(self) -> None:
        if gpus := self._model_gpus:
            self._progress("Estimating the memory that the recipe needs")
            launch(self.folder, {"do": "fit", "ranks": len(gpus)}, {}, gpus)

    def make_data(self, targets: Sequence[Target] = (), logs: Sequence[Path] = ()) -> None:
        self._sources.append(maker := DataMaker(self.checker, self._progress))
        with self.folder.held():
            maker.make(targets, logs)

    def training(self, stage: Stage) -> Training:
        grader = self.grader if stage == "grpo" else None
        return Training(self.folder, stage, grader, self._progress, self._model_gpus)

    def _latest(self) -> Stage:
        return "grpo" if self.folder.checkpoint("grpo") else "sft"

    def evaluate_stage(self, stage: str | None = None, again: bool = True) -> dict[str, Any]:
        """Of "base", or of a stage's weights: by default the latest."""
        check_installed()
        trained = next((s for s in STAGES if s == stage), None) if stage else self._latest()
        weights = str(self.folder.adapter(trained)) if trained else self.folder.recipe.model.name
        known = (e for e in evaluations(self.folder) if e["model"] == weights and not again)
        return next(known, None) or Evaluation(self.grader, self._progress).of_weights(
            trained or "base", weights, self._model_gpus
        )

    def evaluate_weights(self, weights: str) -> dict[str, Any]:
        check_installed()
        weights = os.path.abspath(weights) if os.path.exists(weights) else weights
        evaluation = Evaluation(self.grader, self._progress)
        return evaluation.of_weights(f"weights {weights}", weights, self._model_gpus)

    def evaluate_served(self, model: str) -> dict[str, Any]:
        endpoint = choose_endpoint(self._base_url, None, self.folder.recipe.model.reply_tokens)
        evaluation = Evaluation(self.grader, self._progress)
        return evaluation.of_endpoint(model, self._asker(model, endpoint))

    def merge(self, out: Path) -> None:
        adapter = self.folder.adapter(self._latest())
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise bad_folder(f"{out} exists already. Name a new folder for the merged model.")
        self._progress(f"Merging {adapter}")
        launch(self.folder, {"do": "merge", "adapter": str(adapter), "out": str(out.resolve())}, {})

    def status(self) -> dict[str, Any]:
        folder = self.folder

        def stage_of(stage: Stage) -> dict[str, Any]:
            step, adapter = folder.checkpoint(stage) or (0, None)
            steps = getattr(folder.recipe, stage).steps
            figures = {"adapter": adapter and str(adapter), "metrics": folder.metrics(stage)}
            return {"step": step, "steps": steps, **figures}

        curves = folder.path / "curves.svg"
        return {
            "folder": str(folder.path),
            "data": folder.data(),
            "stages": {stage: stage_of(stage) for stage in STAGES},
            "evaluations": evaluations(folder),
            "gains": gains(folder, "sft", "grpo"),
            "curves": str(curves) if curves.exists() else None,
        }
