"""Finds out whether another program is using the GPU, by the time that it takes from us.

A GPU runs one process at a time, in slices of a millisecond or two. So in a queue of short, equal
kernels, another program's slice shows as a gap. NVML could not tell: in a container it does not
say whose a process is, and its utilisation still counts the work that we have just finished.
"""

import itertools
import statistics

import torch

KERNELS = 80
CYCLES = 200_000
"""About 0.1 ms."""
GAP_MS = 0.3
TOLERATED = 0.05


class Contention:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._gaps: list[float] = []
        self._total_ms = 0.0

    def probe(self) -> None:
        """Takes about 10 ms, during which none of our own processes may use the GPU."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(KERNELS)]
        torch.cuda._sleep(20 * CYCLES)  # the CPU gets ahead, so that no gap is its own
        for event in events:
            torch.cuda._sleep(CYCLES)
            event.record()
        torch.cuda.synchronize(self._device)
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        usual = statistics.median(times)
        self._gaps += [ms - usual for ms in times if ms - usual > GAP_MS]
        self._total_ms += sum(times)

    @property
    def share(self) -> float:
        return sum(self._gaps) / self._total_ms if self._gaps else 0

    @property
    def is_busy(self) -> bool:
        return len(self._gaps) > 1 and self.share > TOLERATED
