"""The whole verification, from the build to the verdict."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch

from stitch_agents.jobs import Finding, JobError, Result, Run, Status, Target, Verify
from stitch_agents.models.context import Context
from stitch_agents.models.errors import as_job_error
from stitch_agents.models.submodules import Part
from stitch_agents.models.under_test import ModelUnderTest
from stitch_agents.verifier import gpu_lock
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.evidence import Evidence
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.inputs import Inputs
from stitch_agents.verifier.judge import Judge
from stitch_agents.verifier.oracle import Oracle
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.sanitizer import sanitize
from stitch_agents.verifier.schedule import Schedule, first_seed
from stitch_agents.verifier.startup import load_candidate, start_candidate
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

        context.report("Constructing the original", user_code=True)
        self.reference = reference = Reference(model, captured, evidence.precision, context.device)
        reference.simulates_tf32 = bool(
            generated and "tf32" in generated.record.needs and not context.on_gpu
        )
        example = reference.example.tensors
        seed = first_seed(context)
        self.inputs = inputs = Inputs(example, reference.draw, reference.axes, seed, context.device)
        torch.cuda.empty_cache()
        self.oracle = Oracle(reference, inputs)
        self.judge = Judge(context, reference, self.oracle, evidence)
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

    def _run_original(self) -> None:
        inputs, reference = self.inputs, self.reference
        if inputs.batch != inputs.full_batch:
            with suppress(JobError):
                return reference.take_survey(inputs.make(EXAMPLE))
            inputs.batch = inputs.full_batch  # it takes no smaller batch
            reference.rebuild()
        try:
            return reference.take_survey(inputs.make(EXAMPLE))
        except JobError as failure:
            first = failure.findings[0]
            if first.code != "bad-module" or not reference.works_as_written():
                raise
        place = ", with all its tensors on the GPU" if self.context.on_gpu else ""
        message = (
            f"{self.model.name} works as written, but Stitch must call it many times, without "
            f"gradients{place}. {first.message}"
        )
        raise JobError.of(Status.UNDECIDED, "cannot-judge", message, first.file, first.line)

    def _survey(self) -> None:
        if self.context.on_gpu:  # a wait for another job must not count against the module's time
            self.context.report("Waiting for the GPU")
        with gpu_lock.using(self.context.device):
            self.context.report("Running the original", user_code=True)
            self._run_original()
            self.context.report("Running the original in float64")
            self.oracle.settle_casts()
        if not self.context.on_gpu:
            self.candidate.allowance += self.reference.survey.work / 1e8

    def _await_build(self, generated: GeneratedModule) -> None:
        """Meanwhile, the kernels that the float64 reference needs are loaded onto the GPU."""
        if self.context.on_gpu:
            with gpu_lock.using(self.context.device):
                self.oracle.attempt(EXAMPLE)
        self.evidence.findings += generated.build(self.context)

    def _tune(self) -> None:
        if self.generated and self.is_tuned and self.generated.calls_libraries:
            self.context.report("Choosing library algorithms")
            shapes = {name: list(t.shape) for name, t in self.reference.example.tensors.items()}
            example = self.inputs.make(EXAMPLE)
            with gpu_lock.using(self.context.device, alone=True):
                self.candidate.ask("tune", "while choosing algorithms", example, shapes=shapes)

    def check(self) -> None:
        self._survey()
        load_candidate(self.context, self.candidate, self.reference, self.judge)
        if self.generated:
            self._await_build(self.generated)
        self._tune()
        parts = (self.reference, self.inputs, self.oracle, self.judge, self.candidate)
        Schedule(self.context, *parts, self.stack).hold(self.is_timed)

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
