"""The whole verification, from the build to the verdict."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from stitch_agents.jobs import Finding, JobError, Result, Run, Severity, Status, Target, Verify
from stitch_agents.models.context import Context
from stitch_agents.models.errors import as_job_error
from stitch_agents.models.submodules import Part
from stitch_agents.models.under_test import ModelUnderTest
from stitch_agents.verifier import controls, gpu_lock, trials
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.conditioning import LEVELS
from stitch_agents.verifier.coverage import report_coverage
from stitch_agents.verifier.evidence import Evidence
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.inputs import Inputs
from stitch_agents.verifier.judge import Expectation, Judge
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.sanitizer import sanitize
from stitch_agents.verifier.startup import load_candidate, start_candidate
from stitch_agents.verifier.steps import StepCheck
from stitch_agents.verifier.timing import time_calls
from stitch_agents.verifier.trials import EXAMPLE, Trial
from stitch_compiler.frontends.export import Captured

CPU_WORK = 5e9
"""The most arithmetic that one call on the CPU is given, where there is a choice."""
LARGE_BYTES = 4e9
"""The GPU memory for one trial from which a job queues for it."""
LOOSE = 1e-2
"""A `match` tolerance above this proves too little, unless each step is checked too."""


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
        self.is_swapped, self.is_large = is_swapped, False
        generated = GeneratedModule.at(target.path)
        self.generated = None if self.is_swapped else generated
        if self.generated:
            self._adopt(self.generated)
        self.candidate = self.start()

        context.report("Constructing the original", user_code=True)
        self.reference = reference = Reference(context, model, captured, evidence.precision)
        reference.simulates_tf32 = bool(
            generated and "tf32" in generated.record.needs and not context.on_gpu
        )
        example = reference.example.tensors
        self.inputs = Inputs(example, reference.draw, reference.axes, context.seed, context.device)
        torch.cuda.empty_cache()
        self.judge = Judge(context, reference, self.inputs, evidence)
        if self.generated and captured:
            self.judge.step_check = StepCheck(reference, captured, self.candidate, self.generated)

    def note(self, code: str, severity: Severity, message: str, where: tuple[str, int]) -> None:
        self.evidence.findings.append(Finding(code, severity, message, *where))

    @property
    def source(self) -> tuple[str, int]:
        return self.model.target.file, self.model.line

    def _adopt(self, generated: GeneratedModule) -> None:
        if self.context.job.precision is None and generated.record.precision == "fast":
            self.evidence.precision = "fast"
        for file in generated.record.changed_sources(generated.wrapper.parent):
            message = (
                f"{Path(file).name} changed after it was stitched, so outside this check "
                f"{generated.wrapper.name} runs the original. Stitch it again."
            )
            self.note("stale-pair", "warning", message, self.source)

    def start(
        self, under: Sequence[str] = (), environment: dict[str, str] | None = None
    ) -> Candidate:
        candidate = start_candidate(
            self.context, self.target, self.generated, self.stack, under, environment
        )
        candidate.is_swapped = self.is_swapped
        return candidate

    def _survey(self) -> None:
        inputs, reference = self.inputs, self.reference
        if self.context.on_gpu:  # a wait for another job must not count against the module's time
            self.context.report("Waiting for the GPU")
        with gpu_lock.using(self.context.device):
            self.context.report("Running the original", user_code=True)
            try:
                reference.take_survey(inputs.make(EXAMPLE))
            except JobError:
                if inputs.batch == inputs.full_batch:
                    raise
                inputs.batch = inputs.full_batch  # the reference takes no smaller batch
                reference.rebuild()
                reference.take_survey(inputs.make(EXAMPLE))
        self.bytes_per_sample = reference.survey.trial_bytes / (inputs.batch or 1)
        self.work_per_sample = reference.survey.work / (inputs.batch or 1)
        if not self.context.on_gpu:
            self.candidate.allowance += reference.survey.work / 1e8

    def _affordable(self, batch: int | None, calls: int = 1) -> bool:
        return self.context.on_gpu or self.work_per_sample * (batch or 1) * calls <= CPU_WORK

    def _make_room(self, batch: int | None) -> None:
        """From its first large call to its end, a job holds the memory for its full size."""
        needed = self.bytes_per_sample * (batch or self.inputs.batch or 1)
        if needed > LARGE_BYTES and not self.is_large:
            self.context.report("Waiting for the GPU's memory")
            needed = max(needed, self.bytes_per_sample * (self.inputs.full_batch or 1))
            self.stack.enter_context(gpu_lock.reserving(self.context.device, needed))
            self.stack.callback(self.candidate.stop)
            self.is_large = True

    def _try(self, trial: Trial) -> Expectation | None:
        """The trial's expectation, if it could be held and the candidate passed it."""
        self._make_room(trial.batch)
        self.context.report(f"Checking: {trial.name}")
        with gpu_lock.using(self.context.device):
            expected = self.judge.expect(trial)
            if self.is_large:
                torch.cuda.empty_cache()  # for the candidate's process
            return expected if expected and self.judge.run(self.candidate, expected) else None

    def _await_build(self, generated: GeneratedModule) -> None:
        """Meanwhile, the kernels that the float64 reference needs are loaded onto the GPU."""
        if self.context.on_gpu:
            with gpu_lock.using(self.context.device):
                self.judge.expect(EXAMPLE)
        self.evidence.findings += generated.build(self.context)

    def _tune(self) -> None:
        if self.generated and self.is_tuned and self.generated.calls_libraries:
            self.context.report("Choosing library algorithms")
            shapes = {name: list(t.shape) for name, t in self.reference.example.tensors.items()}
            example = self.inputs.make(EXAMPLE)
            with gpu_lock.using(self.context.device, alone=True):
                self.candidate.ask("tune", "while choosing algorithms", example, shapes=shapes)

    def _first_trial(self) -> None:
        """With the module's own weights. It also settles the batch size of the other trials."""
        inputs = self.inputs
        is_reduced = inputs.batch != inputs.full_batch
        if not self._try(replace(EXAMPLE, may_refuse=is_reduced)) and is_reduced:
            inputs.batch = inputs.full_batch
            self._try(EXAMPLE)

    def _condition(self) -> controls.Power:
        """Change the reference's weights until the controls are rejected, and pass them on."""
        reference, judge, inputs = self.reference, self.judge, self.inputs
        self.context.report("Conditioning the weights")
        reference.restart()
        has_weights = any(tensor.is_floating_point() for tensor in reference.weights().values())
        with gpu_lock.using(self.context.device):
            if not (judge.shares_weights and has_weights):
                return controls.assess(judge, reference, inputs, None)
            judge.check_weights(self.candidate)
            before = judge.expect(EXAMPLE)
            typical = inputs.make(
                trials.MIXED_SIGNS if judge.is_finite(trials.MIXED_SIGNS) else EXAMPLE
            )
            for level in (*LEVELS, None):
                if level != LEVELS[0]:
                    reference.rebuild()
                if level:
                    reference.condition(level, typical)
                power = controls.assess(
                    judge, reference, inputs, before.pytorch if before else None
                )
                if power.proof:
                    break
            judge.weights = f"{level} weights, reloaded" if level else judge.weights
            judge.send_weights(self.candidate)
        return power

    def _other_batches(self, proof: Trial) -> None:
        inputs = self.inputs
        if inputs.full_batch is None:
            return
        usual = {inputs.batch, inputs.full_batch}
        for batch in sorted({1, 3, 7, inputs.full_batch + 1} - usual):
            # One more than the example's exposes a fixed grid or buffer, if that is not too dear.
            is_small = batch <= 3 or self.work_per_sample * batch <= CPU_WORK * (
                20 if self.context.on_gpu else 1
            )
            if is_small:
                self._try(trials.at_batch(batch, proof.change))

    def _full_size(self, proof: Expectation) -> Expectation | None:
        batch = self.inputs.full_batch
        if batch == self.inputs.batch:
            return proof
        if not self._affordable(batch):
            message = f"The example's batch of {batch} is too slow for the CPU, and was not run."
            self.note("reduced-batch", "info", message, self.source)
            return None
        return self._try(Trial("the example's full size", proof.trial.change, batch))

    def _time(self, expected: Expectation) -> None:
        batch = expected.trial.batch or self.inputs.batch
        expected = replace(expected, truth=[])  # which can be the largest tensors of all
        if self.is_large:
            torch.cuda.empty_cache()
        if self._affordable(batch, calls=100):
            self.context.report("Timing" if self.is_timed else "Checking repeated calls")
            with gpu_lock.using(self.context.device, alone=self.is_timed):
                self.judge.restart(self.candidate)
                timing, share = time_calls(
                    self.context,
                    self.reference,
                    self.candidate,
                    expected,
                    self.inputs.free,
                    self.is_timed,
                )
            self.evidence.timing = timing
            if timing and not timing.reliable:
                message = (
                    f"Another program held the GPU for {share:.0%} of the time, "
                    "so these timings are unreliable."
                )
                self.note("gpu-busy", "warning", message, self.candidate.where)

    def check(self) -> None:
        self._survey()
        load_candidate(self.context, self.candidate, self.reference, self.judge)
        if self.generated:
            self._await_build(self.generated)
        self._tune()
        try:
            self._first_trial()
            power = self._condition()
            for name in power.ignored:
                message = f"The output does not depend on {name}. Is that intended?"
                self.note("ignored-input", "warning", message, self.source)
            passed = {trial: self._try(trial) is not None for trial in (EXAMPLE, *trials.VARIED)}
            telling = power.proof.trial if power.proof else EXAMPLE
            self._other_batches(telling)
            for trial in self.inputs.other_sizes(telling.change):
                self._try(trial)
        finally:
            if self.evidence.trials:
                counts = self.reference.survey.operators, self.judge.operators
                is_generated = self.generated or self.is_swapped
                report_coverage(
                    self.evidence, None if is_generated else self.candidate.where, *counts
                )
        if power.proof is None or not passed[power.proof.trial]:
            reason = power.reason or "PyTorch itself is unstable on them"
            message = f"No trial failed, but the trials cannot tell right from wrong: {reason}."
            raise JobError.of(Status.UNDECIDED, "cannot-judge", message, *self.source)

        self._time(self._full_size(power.proof) or power.proof)
        self.judge.check_weights(self.candidate)
        steps = self.judge.steps
        has_steps = self.is_swapped or (steps.checked > 0 and 2 * steps.checked >= steps.total)
        if self.evidence.precision == "match" and power.proof.loosest > LOOSE and not has_steps:
            message = (
                "No trial failed, but PyTorch's own error makes the tolerance "
                f"{power.proof.loosest:.1e}, which can hide a wrong layer, and this candidate's "
                "steps cannot be checked alone."
            )
            raise JobError.of(Status.UNDECIDED, "loose-bound", message, *self.candidate.where)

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
    return replace(own, timing=whole.timing).noting(*whole.findings, verified)
