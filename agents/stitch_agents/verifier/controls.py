"""Proves that the test can fail: answers that are known to be wrong must be rejected by it."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from stitch_agents.verifier.compare import measure
from stitch_agents.verifier.expectation import Expectation
from stitch_agents.verifier.inputs import Inputs
from stitch_agents.verifier.oracle import LeftOutError, Oracle
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_agents.verifier.trials import EXAMPLE, LARGE, MIXED_SIGNS, like_example

UNCHANGED = 1e-12
"""A relative change of the float64 output that only rounding explains."""


@dataclass(frozen=True)
class Power:
    """What the trials under one set of weights can show."""

    proof: Expectation | None
    """A trial that rejects both controls."""
    ignored: list[str]
    """Inputs whose values make no difference, if they were looked for."""
    reason: str = ""
    """Why there is no proof."""
    control: list[Tensors] | None = None
    """The wrong answer that the proof rejects."""

    def holds_for(self, passed: Expectation | None) -> bool:
        """Whether the proof, with the tolerances that it was passed under, still rejects that."""
        if passed and passed.whole:
            return False
        return bool(passed and not (self.control and _outputs_only(passed).admits(self.control)))


def _outputs(results: list[Tensors]) -> list[tuple[int, str]]:
    return [
        (call, name)
        for call, seen in enumerate(results)
        for name in seen
        if name.startswith("output")
    ]


def _same(a: list[Tensors], b: list[Tensors]) -> bool:
    return all(
        a[call][name].shape == b[call][name].shape
        and measure(a[call][name], b[call][name], b[call][name]).error <= UNCHANGED
        for call, name in _outputs(b)
    )


def _outputs_only(expected: Expectation) -> Expectation:
    """A changed argument or buffer must not vouch for an output that says nothing."""
    outputs = {item: t for item, t in expected.tolerances.items() if item.name.startswith("output")}
    return replace(expected, tolerances=outputs or expected.tolerances)


class Controls:
    def __init__(
        self,
        reference: Reference,
        inputs: Inputs,
        oracle: Oracle,
        *,
        checks_steps: bool,
        finds_ignored: bool,
    ) -> None:
        """To find the inputs that are ignored takes a float64 run for each."""
        self._checks_steps, self._finds_ignored = checks_steps, finds_ignored
        self._reference, self._inputs, self._oracle = reference, inputs, oracle
        self.other_weights: list[Tensors] | None = None
        """The answer to the example trial under other weights, if there are any."""

    def _is_unchanged(self, base: Expectation, calls: list[Tensors]) -> bool:
        return _same(self._oracle.truth(base, calls, base.seed), base.truth)

    def _ignored(self, base: Expectation) -> list[str]:
        if self._reference.survey.is_stateful or not self._finds_ignored:
            return []
        other = self._inputs.make(MIXED_SIGNS, len(base.calls))
        if len(other) < 2:
            return []
        return [
            name
            for name in self._inputs.free
            if other[name].numel() > 1
            and self._is_unchanged(base, [{**base.calls[0], name: other[name]}])
        ]

    def assess(self, draw: int = 1) -> Power:
        """Under the reference's present weights. Each `draw` tries other inputs."""
        name = ("power", draw, self.other_weights is None, self._checks_steps)
        return self._oracle.remembered(name, partial(self._assess, draw))

    def _against_noise(self, example: Expectation) -> Power | None:
        """For an example that is one real call, of a model that noise makes unstable.

        A candidate could hold that call's values, so this needs one whose steps are checked alone.
        """
        if not self._checks_steps or example.trial.change is not like_example:
            return None
        try:
            control = self._reference.pytorch(self._oracle.calls(MIXED_SIGNS), example.seed)
        except Exception:  # noise is outside its domain
            return None
        is_finite = all(t.isfinite().all() for seen in control for t in seen.values())
        power = Power(example, [], control=control)
        return power if is_finite and power.holds_for(example) else None

    def _assess(self, draw: int) -> Power:
        reasons = []
        deaf: list[Expectation] = []  # trials whose output does not change at all with the input
        for usual in (EXAMPLE, MIXED_SIGNS, LARGE):  # after a wide average, only the last may show
            trial = usual if draw == 1 else replace(usual, name=f"{usual.name}, draw {draw}")
            try:
                expected = self._oracle.expect(trial)
            except LeftOutError as cause:
                reasons.append(str(cause))
                continue
            if expected.whole:  # a proof must speak for every result
                reasons.append(str(expected.whole.instability))
                continue
            judged, others = _outputs_only(expected), self._oracle.calls(trial, 1)
            zeros = [{k: torch.zeros_like(t) for k, t in seen.items()} for seen in judged.pytorch]
            if judged.admits(zeros):
                reasons.insert(0, "an output of all zeros would pass")
            elif not judged.admits(control := self._reference.pytorch(others, judged.seed)):
                return Power(expected, self._ignored(expected), control=control)
            else:
                reasons.insert(0, "the answer to another input would pass")
                deaf += [expected] * self._is_unchanged(judged, others)
        # Where the output ignores the input altogether, the control changes weights instead.
        if len(deaf) >= 2:
            power = Power(deaf[0], list(self._inputs.free), control=self.other_weights)
            if power.holds_for(deaf[0]):
                return power
        last = self._against_noise(deaf[0]) if deaf else None
        return last or Power(None, [], reasons[0])
