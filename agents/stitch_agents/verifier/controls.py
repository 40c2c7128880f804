"""Proves that the test can fail: answers that are known to be wrong must be rejected by it."""

from dataclasses import dataclass, replace

import torch

from stitch_agents.verifier.compare import measure
from stitch_agents.verifier.inputs import Inputs
from stitch_agents.verifier.judge import Expectation, Judge
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_agents.verifier.trials import EXAMPLE, LARGE, MIXED_SIGNS

UNCHANGED = 1e-12
"""A relative change of the float64 output that only rounding explains."""


@dataclass(frozen=True)
class Power:
    """What the trials under one set of weights can show."""

    proof: Expectation | None
    """A trial that rejects both controls."""
    ignored: list[str]
    """Inputs whose values make no difference."""
    reason: str = ""
    """Why there is no proof."""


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


def _ignored(reference: Reference, inputs: Inputs, base: Expectation) -> list[str]:
    seed = inputs.seed_of(base.trial)
    other = inputs.make(MIXED_SIGNS, len(base.calls))
    return [
        name
        for name in inputs.free
        if not reference.survey.is_stateful
        and other[name].numel() > 1
        and _same(reference.exact([{**base.calls[0], name: other[name]}], seed), base.truth)
    ]


def _outputs_only(expected: Expectation) -> Expectation:
    """A changed argument or buffer must not vouch for an output that says nothing."""
    names = {name for _, name in _outputs(expected.truth)}
    tolerances = [
        {k: b for k, b in each.items() if k in names or not names} for each in expected.tolerances
    ]
    return replace(expected, tolerances=tolerances)


def assess(
    judge: Judge, reference: Reference, inputs: Inputs, other_weights: list[Tensors] | None
) -> Power:
    """`other_weights` is the answer to the example trial under other weights, if there are any."""
    reason = "PyTorch itself is unstable or not finite on them"
    deaf: list[Expectation] = []  # trials whose output does not change at all with the input
    for trial in (EXAMPLE, MIXED_SIGNS, LARGE):  # after a wide average, only the last may show
        expected = judge.expect(trial)
        if expected is None:
            continue
        judged, seed = _outputs_only(expected), inputs.seed_of(trial)
        zeros = [{name: torch.zeros_like(t) for name, t in seen.items()} for seen in judged.pytorch]
        others = [inputs.make(trial, number + 1) for number in range(len(judged.calls))]
        if judged.admits(zeros):
            reason = "an output of all zeros would pass"
        elif not judged.admits(reference.pytorch(others, seed)):
            return Power(
                expected, _ignored(reference, inputs, expected) if len(others[0]) > 1 else []
            )
        else:
            reason = "the answer to another input would pass"
            deaf += [judged] * _same(reference.exact(others, seed), judged.truth)
    # Where the output ignores the input altogether, the control changes weights instead.
    if len(deaf) >= 2 and (other_weights is None or not deaf[0].admits(other_weights)):
        return Power(deaf[0], list(inputs.free))
    return Power(None, [], reason)
