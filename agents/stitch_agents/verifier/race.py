"""In the candidate's process: calls the candidate and its rival in turns, and times each call."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stitch_agents.verifier.paired import Mode, Pair
from stitch_agents.verifier.reference import load_weights
from stitch_agents.verifier.timer import RepeatedCalls, events, joined
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_runtime import abi, dropin
from stitch_runtime.engine import Frame
from stitch_runtime.subclasses import plain_tensors

Span = tuple[str | None, str | None]
"""From the end of one step to the end of another. None is the start of the call."""


def changed_spans(
    one: Sequence[str], other: Sequence[str], changed: Collection[str]
) -> tuple[list[Span], list[Span]] | None:
    """Where two programs differ, given their steps in order. None if everywhere, or nowhere.

    Both get as many spans, even empty ones, since the events around a span take time themselves.
    """
    same = {*one} & {*other} - {*changed}
    order = [step for step in one if step in same]
    if not same or order != [step for step in other if step in same]:
        return None

    def gaps(steps: Sequence[str]) -> list[Span]:
        before: list[str | None] = [None, *steps]
        ends = [*(before[n] for n, step in enumerate(steps) if step in same), before[-1]]
        return [*zip([None, *order], ends, strict=True)]

    both = zip(gaps(one), gaps(other), strict=True)
    differing = [gap for gap in both if any(start != end for start, end in gap)]
    return ([gap[0] for gap in differing], [gap[1] for gap in differing]) if differing else None


def in_turns(
    call: Callable[[int, Mode, int], tuple[float, Tensors]], mode: Mode, seeds: Sequence[int]
) -> tuple[list[Pair], Tensors]:
    """A pair of times for each seed, and the samples of side 0, which is the candidate.

    The two get different inputs, so that neither finds its answer left behind by the other.
    """
    pairs, samples = [], []
    for seed, order in zip(seeds, itertools.cycle([(0, 1), (1, 0)])):
        done = {side: call(side, mode, seed + side) for side in order}
        pairs.append((done[0][0], done[1][0]))
        samples.append(done[0][1])
    return pairs, joined(samples)


def share_weights(
    candidate: torch.nn.Module, rival: torch.nn.Module, state: Collection[str], device: torch.device
) -> None:
    """The rival reads the candidate's own parameters, so that their place in memory favours
    neither. It gets a copy of the rest, since each must advance its own state."""
    own = plain_tensors(candidate.named_parameters()).items()
    shared = {name: p for name, p in own if name not in state}
    for name, parameter in plain_tensors(rival.named_parameters()).items():
        if name in shared:
            parameter.data = shared[name].data
    everywhere = {id(parameter) for parameter in shared.values()}
    entries = plain_tensors(candidate.state_dict(keep_vars=True)).items()
    load_weights(rival.to(device), {k: v for k, v in entries if id(v) not in everywhere})


@dataclass(frozen=True)
class Entrant:
    module: torch.nn.Module
    call: Callable[[Callable[..., object], Tensors], object]
    """Calls a function as the module is called, with these tensors among its arguments."""

    def whole(self, tensors: Tensors) -> object:
        return self.call(self.module, tensors)

    def stepwise(self, tensors: Tensors, after: Callable[[str], None]) -> object:
        def observe(_: Frame, step: abi.StepInfo) -> None:
            after(step.id)

        def forward(*args: Any, **kwargs: Any) -> object:
            return dropin.binding_of(self.module).call(self.module, args, kwargs, observe)

        return self.call(forward, tensors)

    def steps(self, device: torch.device) -> list[str]:
        library = dropin.binding_of(self.module).generated.library(device)
        return [step.id for step in abi.Context(library).describe().steps]


class Race:
    def __init__(
        self,
        entrants: tuple[Entrant, Entrant],
        calls: RepeatedCalls,
        changed: Collection[str],
        device: torch.device,
    ) -> None:
        """The candidate is the first entrant. `changed` are the steps whose code differs."""
        self._entrants, self._calls = entrants, calls
        self._spans = changed_spans(entrants[0].steps(device), entrants[1].steps(device), changed)

    @property
    def has_region(self) -> bool:
        return self._spans is not None

    def _region(self, entrant: Entrant, spans: Sequence[Span], seed: int) -> tuple[float, Tensors]:
        marks: dict[str | None, list[torch.cuda.Event]] = {}
        clocks = [events() for _ in spans if self._calls.is_timed]
        for span, both in zip(spans, clocks, strict=False):
            for step, event in zip(span, both, strict=True):
                marks.setdefault(step, []).append(event)

        def mark(step: str | None) -> None:
            for event in marks.pop(step, ()):
                event.record()

        def call(tensors: Tensors) -> object:
            mark(None)
            returned = entrant.stepwise(tensors, mark)
            for step in [*marks]:  # which these sizes do not have
                mark(step)
            return returned

        _, samples = self._calls.one(seed, call, is_queued=True)
        return sum(max(start.elapsed_time(end), 0) for start, end in clocks), samples

    def _one(self, side: int, mode: Mode, seed: int) -> tuple[float, Tensors]:
        entrant = self._entrants[side]
        if mode == "region" and self._spans:
            return self._region(entrant, self._spans[side], seed)
        return self._calls.one(seed, entrant.whole, is_queued=mode != "latency")

    def run(self, mode: Mode, seeds: Sequence[int]) -> tuple[list[Pair], Tensors]:
        return in_turns(self._one, mode, seeds)
