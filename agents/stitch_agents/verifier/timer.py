"""Times whole calls on ever new inputs, and keeps a sample of every result.

The reference and the candidate both go through this, each in its own process.
"""

import time
from collections.abc import Callable, Sequence

import torch

from stitch_agents.models.under_test import seed_everything
from stitch_agents.verifier.observation import outputs_of, sample
from stitch_agents.verifier.transport.tensors import Tensors

FLUSH_BYTES = 256 << 20
STRAY_WORK_MS = 0.05
"""A device-wide wait that takes longer than this was waiting for work on another stream."""


class Stopwatch:
    def __init__(
        self,
        call: Callable[[Tensors], object],
        inputs: Tensors,
        free: Sequence[str],
        is_timed: bool,
    ) -> None:
        """Unless `is_timed`, which needs a GPU, it only makes the calls and takes the samples."""
        self._call, self._inputs, self._free = call, inputs, free
        self._buffers = {name: tensor.contiguous().clone() for name, tensor in inputs.items()}
        self._flush = (
            torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda") if is_timed else None
        )

    def _refill(self, seed: int) -> None:
        """The same values in other places, at the same addresses."""
        for name, tensor in self._inputs.items():
            shift = seed % max(tensor.numel(), 1) if name in self._free else 0
            source, target = tensor.reshape(-1), self._buffers[name].view(-1)
            target[shift:].copy_(source[: len(source) - shift])
            target[:shift].copy_(source[len(source) - shift :])

    def _time(self, seed: int) -> tuple[float, Tensors]:
        def sampled(returned: object) -> Tensors:
            return {name: sample(out, seed, 4096) for name, out in outputs_of(returned).items()}

        if self._flush is None:
            return 0, sampled(self._call(self._buffers))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream = torch.cuda.current_stream()
        self._flush.zero_()
        torch.cuda.synchronize()  # so that the call's own time on the CPU counts
        start.record(stream)
        returned = self._call(self._buffers)
        end.record(stream)
        samples = sampled(returned)
        stream.synchronize()
        began = time.perf_counter()
        torch.cuda.synchronize()
        stray = (time.perf_counter() - began) * 1e3
        return start.elapsed_time(end) + (stray if stray > STRAY_WORK_MS else 0), samples

    def run(self, seeds: Sequence[int]) -> tuple[list[float], Tensors]:
        """Milliseconds for each call, which are 0 if untimed, and the samples of all calls."""
        times, samples = [], []
        for seed in seeds:
            self._refill(seed)
            seed_everything(seed)
            milliseconds, taken = self._time(seed)
            times.append(milliseconds)
            samples.append(taken)
        return times, {name: torch.cat([taken[name] for taken in samples]) for name in samples[0]}
