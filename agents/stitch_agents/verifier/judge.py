"""Runs one trial on the reference and on the candidate, and compares all that they did."""

import itertools
from dataclasses import dataclass

import torch

from stitch_agents.jobs import Finding, JobError, Status
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import is_out_of_memory
from stitch_agents.verifier.candidate import Candidate, RefusalError
from stitch_agents.verifier.compare import (
    Distance,
    Tolerance,
    explain,
    is_identical,
    measure,
    overflowed,
)
from stitch_agents.verifier.evidence import Evidence
from stitch_agents.verifier.inputs import Inputs
from stitch_agents.verifier.observation import KEPT_ELEMENTS, sample
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.steps import StepCheck, StepReport
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_agents.verifier.trials import SEQUENCE, Trial

UNSTABLE = 0.1
"""PyTorch's own error beyond which a trial says nothing."""
RERUNS = 6
WEIGHT_SAMPLE = 1 << 20


@dataclass(frozen=True)
class Expectation:
    """What the reference does in a trial, call by call."""

    trial: Trial
    calls: list[Tensors]
    truth: list[Tensors]
    pytorch: list[Tensors]
    tolerances: list[dict[str, Tolerance]]

    def distance(self, call: int, name: str, result: torch.Tensor) -> Distance:
        known = (self.truth[call][name], self.pytorch[call][name])
        return measure(result, *known, spreads=self.trial.spreads)

    def admits(self, results: list[Tensors]) -> bool:
        return all(
            results[call][name].shape == self.truth[call][name].shape
            and tolerance.admits(self.distance(call, name, results[call][name]))
            for call, tolerances in enumerate(self.tolerances)
            for name, tolerance in tolerances.items()
        )

    @property
    def loosest(self) -> float:
        return max(
            (b.error for tolerances in self.tolerances for b in tolerances.values()), default=0
        )


class Judge:
    def __init__(
        self, context: Context, reference: Reference, inputs: Inputs, evidence: Evidence
    ) -> None:
        self.evidence = evidence
        self._context, self._reference, self._inputs = context, reference, inputs
        self.example = reference.example
        self.weights = "the module's own weights"
        self.shares_weights = True
        self.step_check: StepCheck | None = None
        self.steps = StepReport()
        self.operators = 0
        """The most that PyTorch ran in one call of the candidate."""
        self.last: tuple[Trial, Tensors] | None = None
        self._earlier: Tensors = {}
        self._watches = itertools.cycle(["count", "poison", "none"])

    def expect(self, trial: Trial, first: int = 0) -> Expectation | None:
        """None if the reference itself is not finite or not stable enough on this trial."""
        reference, seed = self._reference, self._inputs.seed_of(trial)
        if trial.spreads and reference.spreads_unlike_a_gpu:
            return None
        count = SEQUENCE if reference.survey.is_stateful else 1
        calls = [self._inputs.make(trial, first + number) for number in range(count)]
        try:
            pytorch = reference.pytorch(calls, seed, trial.layout)
            truth = reference.exact(calls, seed)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None
        tolerances = []
        for true, own in zip(truth, pytorch, strict=True):
            if true.keys() != own.keys() or any(true[k].shape != own[k].shape for k in true):
                return None
            if not trial.spreads and any(overflowed(true[name], own[name]) for name in true):
                return None
            errors = {k: measure(own[k], true[k], own[k], spreads=trial.spreads) for k in true}
            if any(distance.error > UNSTABLE for distance in errors.values()):
                return None
            tolerances.append(
                {k: Tolerance.around(d, reference.precision) for k, d in errors.items()}
            )
        return Expectation(trial, calls, truth, pytorch, tolerances)

    def is_finite(self, trial: Trial) -> bool:
        """Whether the trial lies in the reference's domain."""
        expected = self.expect(trial)
        self._reference.restart()
        return expected is not None and all(t.isfinite().all() for t in expected.truth[0].values())

    def construct(self, candidate: Candidate) -> dict[str, list[int]]:
        self._earlier = {}
        reply, _ = candidate.ask("construct", "while being constructed", seed=self._context.seed)
        return dict(reply["weights"])

    def send_weights(self, candidate: Candidate) -> None:
        self._reference.restart()
        if self.shares_weights:
            candidate.ask("set_weights", "while loading weights", self._reference.weights())

    def restart(self, candidate: Candidate) -> None:
        if self._reference.shows_state and candidate.is_generated and self.shares_weights:
            self._reference.restart()
            self._earlier = {}
            candidate.ask("set_weights", "while loading weights", self._reference.state())
        elif self._reference.survey.is_stateful:
            self.construct(candidate)
            self.send_weights(candidate)

    def check_weights(self, candidate: Candidate) -> None:
        """The candidate's calls must have left its weights alone."""
        if not self.shares_weights:
            return
        seed, state = self._context.seed, self._reference.survey.state
        _, theirs = candidate.ask("get_weights", "at the end", seed=seed, count=WEIGHT_SAMPLE)
        for name, weight in self._reference.weights().items():
            ours = sample(weight, seed, WEIGHT_SAMPLE)
            if name not in state and not (
                name in theirs and is_identical(theirs[name], ours.to(theirs[name].dtype))
            ):
                message = f"The candidate changes its weight {name}, and the reference does not."
                raise candidate.error(Status.WRONG, "changes-weights", message)

    def when(self, trial: Trial) -> str:
        return f'in trial "{trial.name}", with {self.weights}'

    def run(self, candidate: Candidate, expected: Expectation) -> bool:
        """Raises if the candidate fails. False if it refused, or the trial could not tell."""
        trial, evidence = expected.trial, self.evidence
        self.restart(candidate)
        self.last = (trial, expected.calls[0])
        results = []
        try:
            for number in range(len(expected.calls)):
                results.append(self._call(candidate, expected, number))
        except RefusalError as refusal:
            if not trial.may_refuse:
                raise
            first = refusal.findings[0]
            evidence.findings.append(
                Finding("refused", "warning", first.message, first.file, first.line)
            )
            return False

        measured = [
            (call, name, expected.distance(call, name, results[call][name]), tolerance)
            for call, tolerances in enumerate(expected.tolerances)
            for name, tolerance in tolerances.items()
            if name in results[call]
        ]
        failures = [entry for entry in measured if not entry[3].admits(entry[2])]
        if failures and all(self._is_unstable(expected, *failure) for failure in failures):
            return False
        evidence.trials += 1
        for _, _, distance, tolerance in failures[:1] or measured:
            worst = (evidence.error or 0) / (evidence.bound or 1)
            if failures or evidence.error is None or distance.error / tolerance.error > worst:
                evidence.error, evidence.bound = distance.error, tolerance.error

        steps = self._check_steps(candidate, expected) if failures or trial.checks_steps else ()
        repeat = f" Repeat it with --seed {self._context.seed}."
        if failures:
            call, name, distance, tolerance = failures[0]
            detail = explain(results[call][name], expected.truth[call][name], distance, tolerance)
            which = f", on call {call + 1} of {len(results)}" if len(results) > 1 else ""
            message = f"{name[0].upper()}{name[1:]} is wrong {self.when(trial)}{which}: {detail}."
            where = (steps[0].file, steps[0].line) if steps else candidate.where
            raise JobError(
                Status.WRONG, Finding("wrong-result", "error", message + repeat, *where), *steps
            )
        if steps:
            first = steps[0]
            lead = Finding(first.code, "error", first.message + repeat, first.file, first.line)
            raise JobError(Status.WRONG, lead, *steps[1:])
        return True

    def _check_steps(self, candidate: Candidate, expected: Expectation) -> tuple[Finding, ...]:
        if self.step_check is None:
            return ()
        trial = expected.trial
        self.restart(candidate)
        self._earlier = {}
        seed = self._inputs.seed_of(trial)
        report = self.step_check.run(
            expected.calls[0], seed, self.when(trial), spreads=trial.spreads
        )
        if report.checked > self.steps.checked:
            self.steps, self.evidence.steps_checked = report, report.checked
        return report.findings

    def _call(self, candidate: Candidate, expected: Expectation, number: int) -> Tensors:
        trial, given, survey = expected.trial, expected.calls[number], self._reference.survey
        when = self.when(trial)
        reply, seen = candidate.ask(
            "call",
            when,
            given,
            seed=self._inputs.seed_of(trial) + number,
            layout=trial.layout,
            watch=next(self._watches),
            state=survey.state,
        )
        self.operators = max(self.operators, int(reply["operators"]))

        def fail(code: str, message: str) -> JobError:
            return candidate.error(Status.WRONG, code, f"{message} {when}.")

        for name, tensor in given.items():
            key = f"the argument {name}"
            if name not in survey.changed_arguments and not (
                key in seen and is_identical(seen[key], tensor)
            ):
                raise fail("changes-input", f"The candidate changes its argument {name}")
        for name, kept in self._earlier.items():
            now = seen.get(f"the earlier {name}")
            if now is not None and not survey.returns_views and not is_identical(now, kept):
                raise fail(
                    "overwrites-result", f"A later call overwrites the {name} that its caller kept,"
                )
        outputs = {name: tensor for name, tensor in seen.items() if name.startswith("output")}
        self._earlier = {name: out for name, out in outputs.items() if out.numel() <= KEPT_ELEMENTS}

        wanted = [name for name in expected.truth[number] if name.startswith("output")]
        if sorted(outputs) != sorted(wanted):
            raise fail(
                "wrong-type", f"The candidate returns {[*outputs]}, and the reference {wanted},"
            )
        for name, truth in expected.truth[number].items():
            if name in seen and seen[name].shape != truth.shape:
                shapes = f"{list(seen[name].shape)}, and should have {list(truth.shape)},"
                raise fail("wrong-type", f"The candidate's {name} has the shape {shapes}")
        for name, output in outputs.items():
            allowed = (survey.dtypes.get(name), expected.pytorch[number][name].dtype)
            if output.dtype not in allowed:
                raise fail(
                    "wrong-type", f"The candidate's {name} is {output.dtype}, not {allowed[0]},"
                )
            if reply["devices"].get(name) not in (None, survey.devices.get(name)):
                raise fail("wrong-type", f"The candidate's {name} is on the wrong device")
        return seen

    def _is_unstable(
        self, expected: Expectation, call: int, name: str, distance: Distance, tolerance: Tolerance
    ) -> bool:
        """Whether PyTorch errs as much when its inputs move by one unit in the last place.

        That happens near a tie in a maximum, a threshold or a saturated softmax. PyTorch's first
        error was then luck, and the trial can neither pass nor fail anyone.
        """
        trial, seed = expected.trial, self._inputs.seed_of(expected.trial)
        for rerun in range(RERUNS if distance.error <= 10 * UNSTABLE else 0):
            calls = [self._inputs.jittered(given, seed + rerun) for given in expected.calls]
            result = self._reference.pytorch(calls, seed, trial.layout)[call].get(name)
            if result is None or result.shape != expected.truth[call][name].shape:
                return True
            own = expected.distance(call, name, result)
            wider = Tolerance.around(own, self._reference.precision)
            is_worse = own.error > tolerance.error * 2 / 3 or own.peak > tolerance.peak * 2 / 3
            if is_worse and wider.admits(distance):
                return True
        return False
