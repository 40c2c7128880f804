"""Runs one trial on the candidate, and compares all that it did with the expectation."""

import itertools
import math
from dataclasses import replace

from stitch_agents.jobs import Finding, JobError, Run, Status
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import EXAMPLE_SEED
from stitch_agents.verifier import room
from stitch_agents.verifier.candidate import Candidate, RefusalError
from stitch_agents.verifier.compare import first_changed
from stitch_agents.verifier.evidence import Evidence
from stitch_agents.verifier.expectation import Expectation, Item
from stitch_agents.verifier.observation import KEPT_ELEMENTS, sample
from stitch_agents.verifier.oracle import LeftOutError, Oracle
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.steps import StepCheck, StepReport
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_agents.verifier.trials import Trial

WEIGHT_SAMPLE = 1 << 20
_OWN_WEIGHTS = "the module's own weights"
_WATCHES = ("count", "poison", "none")


class Judge:
    def __init__(
        self, context: Context, reference: Reference, oracle: Oracle, evidence: Evidence
    ) -> None:
        self.evidence = evidence
        self._context, self._reference, self._oracle = context, reference, oracle
        self.example = reference.example
        self.weights = _OWN_WEIGHTS
        self.shares_weights = True
        self.step_check: StepCheck | None = None
        self.steps_are_conclusive = False
        self.operators = 0
        """The most that PyTorch ran in one call of the candidate."""
        self.last: tuple[Trial, Tensors] | None = None
        self._earlier: Tensors = {}
        self._watches = itertools.cycle(_WATCHES)
        self._last_steps: dict[object, StepReport] = {}
        self._ahead: dict[object, StepReport] = {}
        """The check of each step in a trial that was run ahead, which its turn need not repeat."""

    def begin_again(self, candidate: Candidate) -> None:
        """After a trial that was run ahead of its turn."""
        self.weights, self._watches = _OWN_WEIGHTS, itertools.cycle(_WATCHES)
        self.evidence.trials = 0
        # On the CPU each run has the next order of threads, which must be that of a fresh check.
        self._ahead = self._last_steps if self._context.on_gpu else {}
        self._reference.use_own_weights()
        self.send_weights(candidate)

    def construct(self, candidate: Candidate) -> dict[str, list[int]]:
        self._earlier = {}
        reply, _ = candidate.ask("construct", "while being constructed", seed=EXAMPLE_SEED)
        return dict(reply["weights"])

    def send_weights(self, candidate: Candidate) -> None:
        self._reference.restart()
        if not self.shares_weights:
            return
        # The user's own CUDA may join several weights as it loads them.
        limit = room.spare_bytes(self._reference.device) if candidate.is_generated else math.inf
        for batch in room.in_batches(self._reference.weights(), limit):
            candidate.ask("set_weights", "while loading weights", batch)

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
        ours = {
            name: sample(weight, seed, WEIGHT_SAMPLE).to(theirs.get(name, weight).dtype)
            for name, weight in self._reference.weights().items()
            if name not in state
        }
        if name := first_changed(theirs, ours):
            message = f"The candidate changes its weight {name}, and the reference does not."
            raise candidate.error(Status.WRONG, "changes-weights", message)

    def when(self, trial: Trial) -> str:
        return f'in trial "{trial.name}", with {self.weights}'

    def run(self, candidate: Candidate, expected: Expectation) -> Expectation:
        """Gives the expectation that the candidate met, or raises its failure.

        Raises `LeftOutError` if it refused the inputs and may, or if the trial cannot tell.
        """
        trial, results = expected.trial, self._results(candidate, expected)
        if expected.mismatch and isinstance(self._context.job.request, Run):
            raise self._mismatch(expected)
        steps = self.check_steps(candidate, expected) if trial.checks_steps else ()
        misses = expected.misses(results)
        if misses and not steps and self._reference.routing and expected.source == "graph":
            expected = self._on_its_routing(candidate, expected)
            misses = expected.misses(results)
        if misses and not steps:
            expected = self._oracle.resampled(expected, results)
            misses = expected.misses(results)
            if not misses and expected.instability:
                raise LeftOutError(expected.instability)
            if misses and all(self._oracle.is_near_tie(expected, m, results) for m in misses):
                raise LeftOutError("PyTorch itself is unstable, near a tie")
            if misses and not trial.checks_steps:
                steps = self.check_steps(candidate, expected)
        self._record(expected, results, misses)
        if misses:
            call, name, _ = misses[0]
            which = f", on call {call + 1} of {len(results)}" if len(results) > 1 else ""
            detail = expected.explain(misses[0], results)
            message = f"{name[0].upper()}{name[1:]} is wrong {self.when(trial)}{which}: {detail}."
            where = (steps[0].file, steps[0].line) if steps else candidate.where
            steps = (Finding("wrong-result", "error", message, *where), *steps)
        self.reject(steps)
        return expected

    def _on_its_routing(self, candidate: Candidate, expected: Expectation) -> Expectation:
        routing, when = self._reference.routing, self.when(expected.trial)
        assert routing is not None
        self.restart(candidate)
        self._earlier, calls = {}, enumerate(expected.calls, expected.seed)
        routes = [routing.taken_by(candidate, given, seed, when) for seed, given in calls]
        routed = self._oracle.routed(expected, routes)
        # Only the tensors that were to be judged, and no more tightly than they were.
        wider = {item: t.wider(routed.tolerances[item]) for item, t in expected.tolerances.items()}
        return replace(routed, tolerances=wider)

    def reject(self, findings: tuple[Finding, ...]) -> None:
        """Raises these, if there are any."""
        if findings:
            message = f"{findings[0].message} Repeat it with --seed {self._context.seed}."
            raise JobError(Status.WRONG, replace(findings[0], message=message), *findings[1:])

    def _results(self, candidate: Candidate, expected: Expectation) -> list[Tensors]:
        self.restart(candidate)
        self.last = (expected.trial, expected.calls[0])
        try:
            return [self._call(candidate, expected, n) for n in range(len(expected.calls))]
        except RefusalError as refusal:
            if not expected.trial.may_refuse:
                raise
            first = refusal.findings[0]
            self.evidence.findings.append(replace(first, code="refused", severity="warning"))
            raise LeftOutError("the candidate refused it") from None

    def _mismatch(self, expected: Expectation) -> JobError:
        model = self._reference.model
        message = (
            f"The graph that was captured from {model.name} differs from eager PyTorch in trial "
            f'"{expected.trial.name}": {expected.mismatch}. So forward depends on something that '
            "tracing does not see, such as Python state, a random generator of its own, the "
            "strides of a tensor, or a test of whether it is being traced."
        )
        where = (model.target.file, model.line)
        return JobError.of(Status.BAD_INPUT, "cannot-capture", message, *where)

    def _record(self, expected: Expectation, results: list[Tensors], misses: list[Item]) -> None:
        """Keep the error of the first miss, or else the one that is nearest to its tolerance."""
        evidence = self.evidence
        evidence.trials += 1
        items = misses[:1] or (i for i in expected.tolerances if i.name in results[i.call])
        for item, distance in expected.distances(items, results).items():
            error, allowed = distance.error, expected.tolerances[item].error
            worst = (evidence.error or 0) / (evidence.bound or 1)
            if misses or evidence.error is None or error / allowed > worst:
                evidence.error, evidence.bound = error, allowed

    def check_steps(self, candidate: Candidate, expected: Expectation) -> tuple[Finding, ...]:
        """Needs only the expectation's inputs."""
        if self.step_check is None or expected.source != "graph":
            return ()
        self.restart(candidate)
        self._earlier = {}
        trial, given = expected.trial, expected.calls[0]
        key = (self._reference.version, expected.seed, *(t.shape for t in given.values()))
        report = self._ahead.pop(key, None) or self.step_check.run(
            given, expected.seed, self.when(trial), spreads=trial.spreads
        )
        self._last_steps = {key: report}
        self.evidence.steps_checked = max(self.evidence.steps_checked, report.checked)
        self.steps_are_conclusive |= report.is_conclusive
        return report.findings

    def _call(self, candidate: Candidate, expected: Expectation, number: int) -> Tensors:
        trial, given, survey = expected.trial, expected.calls[number], self._reference.survey
        when = self.when(trial)
        reply, seen = candidate.ask(
            "call",
            when,
            given,
            seed=expected.seed + number,
            layout=trial.layout,
            watch=next(self._watches),
            state=survey.state,
        )
        self.operators = max(self.operators, int(reply["operators"]))

        def fail(code: str, message: str) -> JobError:
            return candidate.error(Status.WRONG, code, f"{message} {when}.")

        def changed(prefix: str, before: Tensors) -> str | None:
            return first_changed(
                {k: seen[prefix + k] for k in before if prefix + k in seen}, before
            )

        unwritten = {k: t for k, t in given.items() if k not in survey.changed_arguments}
        if name := changed("the argument ", unwritten):
            raise fail("changes-input", f"The candidate changes its argument {name}")
        kept = {k: t for k, t in self._earlier.items() if f"the earlier {k}" in seen}
        if not survey.returns_views and (name := changed("the earlier ", kept)):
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
