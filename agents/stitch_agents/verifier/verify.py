"""The whole verification, from the build to the verdict."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from stitch_agents.jobs import Finding, JobError, Result, Run, Status, Target, Verify
from stitch_agents.models.context import Context
from stitch_agents.models.errors import as_job_error
from stitch_agents.models.submodules import Part
from stitch_agents.models.under_test import ModelUnderTest
from stitch_agents.verifier import gpu_lock
from stitch_agents.verifier.baseline import Baseline
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.edited_steps import EditCheck
from stitch_agents.verifier.evidence import Evidence
from stitch_agents.verifier.generated import Building, GeneratedModule
from stitch_agents.verifier.judge import Judge
from stitch_agents.verifier.sanitizer import sanitize
from stitch_agents.verifier.schedule import Schedule
from stitch_agents.verifier.startup import load_candidate, start_candidate, start_rival
from stitch_agents.verifier.steps import StepCheck
from stitch_agents.verifier.trials import EXAMPLE
from stitch_compiler.frontends.export import Captured


class _Verification:
    def __init__(
        self,
        context: Context,
        model: ModelUnderTest,
        captured: Captured | None,
        target: Target,
        stack: ExitStack,
        evidence: Evidence,
        is_swapped: bool,
    ) -> None:
        self.context, self.model, self.target, self.stack = context, model, target, stack
        self.evidence, request = evidence, context.job.request
        self.is_timed = context.on_gpu and (not isinstance(request, Run) or request.timed)
        self.is_tuned = context.on_gpu and (not isinstance(request, Run) or request.tuned)
        self.is_sanitized = isinstance(request, Verify) and request.sanitize
        self.is_swapped = is_swapped
        generated = GeneratedModule.at(target.path)
        self.generated = None if self.is_swapped else generated
        if self.generated:
            self._adopt(self.generated)
        self.candidate = self.start()
        self.rival = None if is_swapped else start_rival(context, stack)
        self.cuda = generated.cuda if generated else None

        tf32 = frozenset(generated.record.needs if generated and not context.on_gpu else ())
        left = self.generated.chosen_in_pytorch if self.generated else None
        baseline = context.kept.once(
            "parent's baseline" if is_swapped else "baseline",
            (model.mode, context.job.settings.dynamic, evidence.precision, tf32, left),
            partial(Baseline, context, model, captured, evidence.precision, tf32, left),
        )
        baseline.restart(context)
        self.reference, self.inputs = reference, inputs = baseline.reference, baseline.inputs
        self.oracle = baseline.oracle
        self.judge = Judge(context, reference, self.oracle, evidence)
        if not context.on_gpu:
            self.candidate.allowance += reference.survey.work / 1e8
        if self.generated and captured:
            self.judge.step_check = StepCheck(
                reference, captured, self.candidate, self.generated, inputs.free
            )

    def _adopt(self, generated: GeneratedModule) -> None:
        if self.context.job.precision is None and generated.record.precision == "fast":
            self.evidence.precision = "fast"

    def start(
        self, under: Sequence[str] = (), environment: dict[str, str] | None = None
    ) -> Candidate:
        candidate = start_candidate(
            self.context, self.target, self.generated, self.stack, under, environment
        )
        candidate.is_swapped = self.is_swapped
        return candidate

    def _provide(self, libraries: dict[Path, Path | None]) -> None:
        named = {str(source): library and str(library) for source, library in libraries.items()}
        self.candidate.ask("provide", "while being loaded", libraries=named)

    def _start_building(self) -> dict[Path, Building]:
        rival = self.context.job.rival if self.generated else None
        raced = GeneratedModule.at(rival.target.path) if rival else None
        sources = filter(None, (self.cuda, raced.cuda if raced else None))
        return {source: Building(source, self.context) for source in sources}

    def _rehearse(self, generated: GeneratedModule) -> None:
        """What need not wait for the build: the runtime's trace, and the first reference."""
        self._provide({generated.cuda: None})
        with gpu_lock.using(self.context.device):
            self.candidate.ask("rehearse", "while being traced", self.inputs.make(EXAMPLE))
            if self.context.on_gpu:
                self.oracle.attempt(EXAMPLE)

    def _tune(self) -> None:
        if self.generated and self.is_tuned and self.generated.calls_libraries:
            self.context.report("Choosing library algorithms")
            shapes = {name: list(t.shape) for name, t in self.reference.example.tensors.items()}
            example = self.inputs.make(EXAMPLE)
            with gpu_lock.using(self.context.device, alone=True):
                self.candidate.ask("tune", "while choosing algorithms", example, shapes=shapes)

    def check(self) -> None:
        builds = self._start_building()
        context, generated, request = self.context, self.generated, self.context.job.request
        load_candidate(context, self.candidate, self.reference, self.judge)
        for building in builds.values():
            building.use_spare_cores()
        parts = (self.reference, self.inputs, self.oracle, self.judge, self.candidate)
        switches_at = generated.record.switches_at if generated else ()
        schedule, edits = Schedule(context, *parts, self.rival, self.stack, switches_at), None
        if generated:
            self._rehearse(generated)
            if isinstance(request, Verify) and request.edits_first:
                edits = EditCheck(schedule, generated)
        self._provide({source: building.library() for source, building in builds.items()})
        self._tune()
        if edits:
            edits.run()

        def start_proofs() -> None:
            for building in builds.values():
                building.start_proof()

        try:
            schedule.hold(self.is_timed, start_proofs)
        except JobError as failure:
            if failure.findings[0].code in ("cannot-judge", "loose-bound"):
                self._finish(builds)
            raise
        self._finish(builds)
        if edits:
            edits.note()

    def _finish(self, builds: dict[Path, Building]) -> None:
        self.evidence.findings += (note for each in builds.values() for note in each.finish())

    def run(self) -> None:
        try:
            self.check()
        except JobError as failure:
            has_crashed = failure.findings[0].code == "crash"
            wanted = has_crashed or (self.is_sanitized and failure.status == Status.WRONG)
            found = self._sanitize() if wanted and self.context.on_gpu and self.judge.last else []
            raise JobError(failure.status, *failure.findings, *found) from None
        if self.is_sanitized:
            found = self._sanitize()
            if found[0].severity == "error":
                raise JobError(Status.WRONG, *found)
            self.evidence.findings += found

    def _sanitize(self) -> list[Finding]:
        if not self.context.on_gpu:
            message = "compute-sanitizer needs a GPU, and there is none here."
            return [Finding("not-sanitized", "warning", message, *self.candidate.where)]
        self.context.report("Running compute-sanitizer")
        self.candidate.stop()
        with gpu_lock.using(self.context.device):
            return sanitize(self.start, self.judge, self.candidate)


def verify_candidate(
    context: Context,
    model: ModelUnderTest,
    captured: Captured | None,
    target: Target,
    is_swapped: bool = False,
) -> Result:
    """The verdict. With `is_swapped`, `target` replaces submodules of the model, not the whole."""
    evidence = Evidence(context.job.precision or "match")
    try:
        with ExitStack() as stack, torch.no_grad():
            _Verification(context, model, captured, target, stack, evidence, is_swapped).run()
    except BaseException as error:
        failure = as_job_error(error, context.job)
        return evidence.result(failure.status, failure.findings)
    return evidence.result(Status.CORRECT)


def verify_with_parent(
    context: Context, model: ModelUnderTest, captured: Captured | None, target: Target
) -> Result:
    """A submodule's program is verified alone, and then in every instance in its parent."""
    own = verify_candidate(context, model, captured, target)
    if not (own.correct and isinstance(model, Part) and GeneratedModule.at(target.path)):
        return own
    parent, serving = model.parent, replace(context.job.serving, submodule=None)
    job = replace(context.job, serving=serving, precision=own.precision)
    whole = verify_candidate(replace(context, job=job), parent, None, target, is_swapped=True)
    if not whole.correct:
        return whole.noting(*own.findings)
    message = (
        f"{parent.name} is correct with them swapped in, on {whole.trials} trials, "
        f"and {whole.coverage or 0:.0%} of its operators are then outside PyTorch."
    )
    verified = Finding("parent-verified", "info", message, parent.target.file, parent.line)
    own = replace(own, timing=whole.timing, parent_coverage=whole.coverage)
    return own.noting(*whole.findings, verified)
