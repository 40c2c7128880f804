"""In the candidate's process: the time that each step of a generated module takes on the GPU."""

import itertools

import torch

from stitch_agents.verifier.race import Entrant
from stitch_agents.verifier.timer import RepeatedCalls
from stitch_agents.verifier.transport.tensors import Tensors


def step_times(entrant: Entrant, calls: RepeatedCalls, seed: int) -> dict[str, float]:
    """Microseconds between the events around each step, in one call that is queued in advance."""
    marks: list[tuple[str, torch.cuda.Event]] = []

    def mark(step: str) -> None:
        marks.append((step, event := torch.cuda.Event(enable_timing=True)))
        event.record()

    def call(tensors: Tensors) -> object:
        mark("")
        return entrant.stepwise(tensors, mark)

    calls.one(seed, call, is_queued=True)
    spans = itertools.pairwise(marks)
    return {step: start.elapsed_time(end) * 1e3 for (_, start), (step, end) in spans}
