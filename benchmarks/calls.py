"""What a call of a generated module costs beyond its kernels: time on the host, checks, and memory.

usage: python benchmarks/calls.py PROBLEM.py...     after `stitch run PROBLEM.py`, on a GPU
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import stitch_runtime
from stitch_runtime.dropin import binding_of
from stitch_runtime.importing import import_file

Call = Callable[[], object]


def microseconds(call: Call, count: int, *, waits: bool = True) -> float:
    """For each of `count` calls that begin on an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    if waits:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count * 1e6


def graphed(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def variants(module: torch.nn.Module, inputs: Sequence[Any]) -> dict[str, Call]:
    """The plain call, one without guards or watching, and the same kernels with no Python."""
    unchecked = copy.copy(module)
    binding_of(unchecked).trust()
    stitch_runtime.freeze(unchecked)
    calls: dict[str, Call] = {
        "plain": lambda: module(*inputs),
        "unchecked": lambda: unchecked(*inputs),
    }
    for call in [*calls.values()] * 5:
        call()
    return calls | {"replayed": graphed(calls["unchecked"])}


def times(calls: dict[str, Call], rounds: int = 15) -> dict[str, dict[str, float]]:
    """Medians, with the variants taking turns."""
    ways = {"from idle": (1, True, 5), "queued": (20, True, 1), "host": (10, False, 1)}
    found = {}
    for way, (count, waits, repeats) in ways.items():
        samples = [
            [microseconds(call, count, waits=waits) for call in calls.values()]
            for _ in range(rounds * repeats)
        ]
        medians = (round(statistics.median(column), 1) for column in zip(*samples, strict=True))
        found[way] = dict(zip(calls, medians, strict=True))
    return found


def peak_megabytes(call: Call) -> float:
    """Of all that PyTorch's allocator holds, so measure the original first."""
    call()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() / 2**20


def main(file: Path) -> None:
    problem = import_file(file)
    module = problem.Model(*problem.get_init_inputs()).cuda().eval()
    inputs = [x.cuda() if torch.is_tensor(x) else x for x in problem.get_inputs()]
    eager = peak_megabytes(lambda: module(*inputs))
    torch._C._cuda_clearCublasWorkspaces()
    import_file(file.with_name(f"{file.stem}_cuda.py")).swap(module)
    stitched = peak_megabytes(lambda: module(*inputs))
    print(f"{file.stem}: peak {stitched:.0f} MB, and eager's {eager:.0f}")
    calls = variants(module, inputs)
    replayed = times({"replayed": calls.pop("replayed")})  # apart, since a replay may write weights
    for way, found in times(calls).items():
        each = (f"{name} {us} us" for name, us in (found | replayed[way]).items())
        print(f"  {way:10}", *each, sep="   ")


if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[1:]:
            main(Path(name).resolve())
