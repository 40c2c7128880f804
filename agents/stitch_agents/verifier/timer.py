"""The one timer, and repeated calls on ever new inputs whose results are sampled."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from stitch_agents.models.under_test import seed_everything
from stitch_agents.verifier.observation import outputs_of, sample
from stitch_agents.verifier.transport.tensors import Tensors

FLUSH_BYTES = 256 << 20
STRAY_WORK_MS = 0.05
"""A device-wide wait that takes longer than this was waiting for work on another stream."""
SAMPLED_ELEMENTS = 4096
MAX_LEAD_MS = 20
"""The longest that a queued call is held back. One that waits for the GPU would ask ever more."""
CYCLES_PER_MS = 2e6
"""About: the lead has a margin of two."""


def events() -> tuple[torch.cuda.Event, torch.cuda.Event]:
    return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)


class Timer:
    """Each call starts with a cold L2, and on an idle GPU, so that its time on the CPU counts."""

    def __init__(self) -> None:
        self._flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
        self._enqueuing_ms = deque([0.2] * 8, maxlen=8)
        self._busy_since = 0.0

    def keep_busy(self) -> None:
        """For twice as long as the last calls took to enqueue, their two slowest aside."""
        lead_ms = min(2 * sorted(self._enqueuing_ms)[-3], MAX_LEAD_MS)
        self._busy_since = time.perf_counter()
        torch.cuda._sleep(int(lead_ms * CYCLES_PER_MS))

    def time(
        self,
        call: Callable[[], object],
        keep: Callable[[object], Any] = lambda _: None,
        is_queued: bool = False,
    ) -> tuple[float, Any]:
        """Milliseconds, and what `keep` takes from the result before any other stream is done.

        A call that `is_queued` waits behind `keep_busy` instead, so only the GPU's time counts.
        """
        start, end = events()
        stream = torch.cuda.current_stream()
        self._flush.zero_()
        if not is_queued:
            torch.cuda.synchronize()
        start.record(stream)
        returned = call()
        end.record(stream)
        if is_queued:
            self._enqueuing_ms.append((time.perf_counter() - self._busy_since) * 1e3)
        kept = keep(returned)
        stream.synchronize()
        began = time.perf_counter()
        torch.cuda.synchronize()
        stray = (time.perf_counter() - began) * 1e3
        return start.elapsed_time(end) + (stray if stray > STRAY_WORK_MS else 0), kept


def sampled(outputs: Tensors, seed: int) -> Tensors:
    return {name: sample(output, seed, SAMPLED_ELEMENTS) for name, output in outputs.items()}


def joined(samples: Sequence[Tensors]) -> Tensors:
    return {name: torch.cat([taken[name] for taken in samples]) for name in samples[0]}


class RepeatedCalls:
    """The reference and the candidate both go through this, each in its own process."""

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
        self._timer = Timer() if is_timed else None

    def inputs(self, seed: int) -> Tensors:
        """The same values in other places, at the same addresses."""
        for name, tensor in self._inputs.items():
            shift = seed % max(tensor.numel(), 1) if name in self._free else 0
            source, target = tensor.reshape(-1), self._buffers[name].view(-1)
            target[shift:].copy_(source[: len(source) - shift])
            target[:shift].copy_(source[len(source) - shift :])
        # As new objects, since a call may change its arguments' shapes in place.
        return {name: buffer.detach() for name, buffer in self._buffers.items()}

    @property
    def is_timed(self) -> bool:
        return self._timer is not None

    def one(
        self, seed: int, call: Callable[[Tensors], object] | None = None, is_queued: bool = False
    ) -> tuple[float, Tensors]:
        def keep(returned: object) -> Tensors:
            return sampled(outputs_of(returned), seed)

        if is_queued and self._timer:
            # The inputs arrive after the wait. Work that skips it, on another stream, reads zeros.
            for buffer in self._buffers.values():
                buffer.zero_()
            self._timer.keep_busy()
        bound = partial(call or self._call, self.inputs(seed))
        seed_everything(seed)
        return self._timer.time(bound, keep, is_queued) if self._timer else (0, keep(bound()))

    def run(self, seeds: Sequence[int], is_queued: bool = False) -> tuple[list[float], Tensors]:
        """Milliseconds for each call, which are 0 if untimed, and the samples of all calls."""
        times, samples = [], []
        for seed in seeds:
            milliseconds, taken = self.one(seed, is_queued=is_queued)
            times.append(milliseconds)
            samples.append(taken)
        return times, joined(samples)
