"""The whole verification, from the build to the verdict."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch

from stitch_agents.jobs import Finding, JobError, Result, Run, Severity, Status, Target, Verify
from stitch_agents.models.context import Context
from stitch_agents.models.errors import as_job_error
from stitch_agents.models.submodules import Part
from stitch_agents.models.under_test import EXAMPLE_SEED, ModelUnderTest
from stitch_agents.verifier import gpu_lock, outliers, trials
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.compare import LOOSE
from stitch_agents.verifier.conditioning import LEVELS
from stitch_agents.verifier.controls import Controls, Power
from stitch_agents.verifier.coverage import report_coverage
from stitch_agents.verifier.evidence import Evidence
from stitch_agents.verifier.expectation import Expectation
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.inputs import Inputs
from stitch_agents.verifier.judge import Judge
from stitch_agents.verifier.oracle import LeftOutError, Oracle
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.sanitizer import sanitize
from stitch_agents.verifier.startup import load_candidate, start_candidate
from stitch_agents.verifier.steps import StepCheck
from stitch_agents.verifier.timing import time_calls
from stitch_agents.verifier.trials import EXAMPLE, Change, Trial
from stitch_compiler.frontends.export import Captured

CPU_WORK = 5e9
"""The most arithmetic that one call on the CPU is given, where there is a choice."""
LARGE_BYTES = 4e9
"""The GPU memory for one trial from which a job queues for it."""
PROOF_DRAWS = 3
"""Of inputs, for a trial that rejects the controls and that the candidate can be judged on."""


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
        self.reference = reference = Reference(model, captured, evidence.precision, context.device)
        reference.simulates_tf32 = bool(
            generated and "tf32" in generated.record.needs and not context.on_gpu
        )
        example = reference.example.tensors
        # The verdict on a draft decides which program is written, so no job's seed may sway it.
        self.is_draft = isinstance(request, Run)
        seed = EXAMPLE_SEED if self.is_draft else context.seed
        self.inputs = inputs = Inputs(example, reference.draw, reference.axes, seed, context.device)
        torch.cuda.empty_cache()
        self.oracle = Oracle(reference, inputs)
        self.controls = Controls(reference, inputs, self.oracle)
        self.judge = Judge(context, reference, self.oracle, evidence)
        if self.generated and captured:
            self.judge.step_check = StepCheck(
                reference, captured, self.candidate, self.generated, inputs.free
            )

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
                f"{Path(file).name} changed after it was stitched, and if that changed its "
                f"arithmetic, {generated.wrapper.name} runs the original. Stitch it again."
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
        inputs, reference = self.inputs, self.reference
        if self.context.on_gpu:  # a wait for another job must not count against the module's time
            self.context.report("Waiting for the GPU")
        with gpu_lock.using(self.context.device):
            self.context.report("Running the original", user_code=True)
            self._run_original()
            self.context.report("Running the original in float64")
            self.oracle.settle_casts()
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

    def _run(self, trial: Trial, known: Expectation | None = None) -> Expectation:
        """The expectation that the candidate met. Raises its failure, or `LeftOutError`."""
        self._make_room(trial.batch)
        self.context.report(f"Checking: {trial.name}")
        with gpu_lock.using(self.context.device):
            expected = known or self.oracle.expect(trial)
            if self.is_large:
                torch.cuda.empty_cache()  # for the candidate's process
            return self.judge.run(self.candidate, expected)

    def _try(self, trial: Trial, known: Expectation | None = None) -> Expectation | None:
        with suppress(LeftOutError):
            return self._run(trial, known)
        return None

    def _try_example(self, trial: Trial) -> Expectation | None:
        """The user's own case is never left out in silence, and its steps may still be stable."""
        try:
            return self._run(trial)
        except LeftOutError as cause:
            message = f"The result could not be judged {self.judge.when(trial)}: {cause}."
            self.note("example-left-out", "warning", message, self.source)
            if cause.unstable:
                with gpu_lock.using(self.context.device):
                    self.judge.reject(self.judge.check_steps(self.candidate, cause.unstable))
            return None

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

    def _first_trial(self) -> None:
        """With the module's own weights. It also settles the batch size of the other trials."""
        inputs = self.inputs
        is_reduced = inputs.batch != inputs.full_batch
        if not (is_reduced and self._try(replace(EXAMPLE, may_refuse=True))):
            inputs.batch = inputs.full_batch
            self._try_example(EXAMPLE)

    def _condition(self) -> Power:
        """Change the reference's weights until the controls are rejected, and pass them on."""
        reference, judge, inputs = self.reference, self.judge, self.inputs
        self.context.report("Conditioning the weights")
        reference.restart()
        has_weights = any(tensor.is_floating_point() for tensor in reference.weights().values())
        with gpu_lock.using(self.context.device):
            if not (judge.shares_weights and has_weights):
                return self.controls.assess()
            judge.check_weights(self.candidate)
            before, mixed = map(self.oracle.attempt, (EXAMPLE, trials.MIXED_SIGNS))
            self.controls.other_weights = before.pytorch if before else None
            in_domain = mixed and all(t.isfinite().all() for t in mixed.truth[0].values())
            typical = inputs.make(trials.MIXED_SIGNS if in_domain else EXAMPLE)
            reference.restart()
            for level in (*LEVELS, None):
                if level != LEVELS[0]:
                    reference.rebuild()
                if level:
                    reference.condition(level, typical, inputs.seed)
                if (power := self.controls.assess()).proof:
                    break
            judge.weights = f"{level} weights, reloaded" if level else judge.weights
            judge.send_weights(self.candidate)
        return power

    def _prove(self, power: Power) -> Expectation | None:
        """A trial that the candidate passed, under tolerances that reject the controls."""
        for draw in range(1, PROOF_DRAWS + 1):
            if draw > 1:
                with gpu_lock.using(self.context.device):
                    power = self.controls.assess(draw)
            if power.proof is None:
                break
            if power.holds_for(passed := self._try(power.proof.trial, power.proof)):
                return passed
        return None

    def _vary(self, telling: Trial | None) -> None:
        """All the trials at small sizes, but for the one that was `telling`, which has been run."""
        others = filter(self.inputs.suit, (*trials.OTHER_VALUES, trials.PADDED, trials.OWN_LAYOUT))
        for trial in (EXAMPLE, trials.MIXED_SIGNS, trials.REPEATED, *others, *trials.OTHER_LAYOUTS):
            if trial != telling:
                self._try(trial)
        change = (telling or EXAMPLE).change
        self._other_batches(change)
        for trial in self.inputs.other_sizes(change):
            self._try(trial)

    def _ignored_columns(self) -> None:
        """Leaves the weights of those columns at zero."""
        if self.reference.survey.is_stateful or not self.judge.shares_weights:
            return
        self.judge.check_weights(self.candidate)  # before they are loaded again
        for trial in filter(self.inputs.suit, trials.IGNORED_COLUMNS):
            with gpu_lock.using(self.context.device):
                (marked,) = self.oracle.marked_calls(trial)
                if not outliers.zero_weights(self.reference, marked):
                    continue
                self.judge.send_weights(self.candidate)
            self._try(trial)

    def _fresh_trials(self) -> None:
        """On the job's own seed. Their failure has a code that no Planner answers with a plan."""
        self.inputs.reseed(self.context.seed)
        try:
            for trial in trials.FRESH:
                self._try(trial)
        except JobError as failure:
            first, *rest = failure.findings
            code = "wrong-on-fresh-seed" if first.code == "wrong-result" else first.code
            raise JobError(failure.status, replace(first, code=code), *rest) from None

    def _other_batches(self, change: Change) -> None:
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
                self._try(trials.at_batch(batch, change))

    def _full_size(self, proof: Expectation) -> Expectation | None:
        batch = self.inputs.full_batch
        if batch == self.inputs.batch:
            return proof
        if not self._affordable(batch):
            message = f"The example's batch of {batch} is too slow for the CPU, and was not run."
            self.note("reduced-batch", "info", message, self.source)
            return None
        # Other sizes can have other kernels, and a loose tolerance would hide a wrong one.
        trial = Trial("the example's full size", proof.trial.change, batch)
        return self._try_example(replace(trial, checks_steps=self._is_loose(proof)))

    def _is_loose(self, proof: Expectation) -> bool:
        return self.evidence.precision == "match" and proof.loosest > LOOSE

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
                    self.oracle,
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
            proof = self._prove(power)
            self._vary(power.proof.trial if power.proof else None)
        finally:
            if self.evidence.trials:
                counts = self.reference.survey.operators, self.judge.operators
                is_generated = self.generated or self.is_swapped
                report_coverage(
                    self.evidence, None if is_generated else self.candidate.where, *counts
                )
        if proof is None:
            reason = power.reason or "PyTorch itself is unstable on them"
            message = f"No trial failed, but the trials cannot tell right from wrong: {reason}."
            raise JobError.of(Status.UNDECIDED, "cannot-judge", message, *self.source)

        full_size = self._full_size(proof)
        self._ignored_columns()
        if self.is_draft:
            self._fresh_trials()
        self._time(full_size or proof)
        self.judge.check_weights(self.candidate)
        if self._is_loose(proof) and not (self.is_swapped or self.judge.steps_are_conclusive):
            message = (
                "No trial failed, but PyTorch's own error makes the tolerance "
                f"{proof.loosest:.1e}, which can hide a wrong layer, and this candidate's "
                "layers cannot be checked one by one."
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
