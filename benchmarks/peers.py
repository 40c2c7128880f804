"""Times one stitched pair beside every stock PyTorch setting. `kernelbench.py` drives this.

It prepares all settings, prints "ready", waits for a line on stdin so as to have the GPU alone, and
then prints the median milliseconds of each as JSON.
"""

import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config

from stitch_runtime.sources import import_file

ROUNDS, CALLS = 5, 12


def as_graph(call: Callable[[], object]) -> Callable[[], object]:
    """Replays in place, with no copy of the inputs or outputs: the least that a graph can cost."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def settings(problem: Path, wrapper: Path) -> dict[str, Callable[[], object]]:
    source = import_file(problem)
    inputs = [x.cuda() if torch.is_tensor(x) else x for x in source.get_inputs()]
    with torch.device("cuda"):
        stock = source.Model(*source.get_init_inputs()).cuda().eval()
        stitched = import_file(wrapper).Model(*source.get_init_inputs()).cuda().eval()
    stitched.load_state_dict(stock.state_dict())

    def compiled(**options: Any) -> Callable[[], object]:
        function = torch.compile(stock, options=options, dynamic=False)
        return lambda: function(*inputs)

    makers: dict[str, Callable[[], Callable[[], object]]] = {
        "stitch": lambda: lambda: stitched(*inputs),
        "eager": lambda: lambda: stock(*inputs),
        "eager_graph": lambda: as_graph(lambda: stock(*inputs)),
        "compile": compiled,
        "compile_frozen_graph": lambda: compiled(**{"freezing": True, "triton.cudagraphs": True}),
    }
    ready = {}
    for name, make in makers.items():
        try:
            with torch._inductor.config.patch(freezing="frozen" in name):
                call = make()
                for _ in range(4):
                    call()
            ready[name] = call
        except Exception as error:
            print(f"{problem.name}: {name} failed: {error}", file=sys.stderr)
    torch.cuda.synchronize()
    return ready


def measure(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.current_stream()
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            with torch._inductor.config.patch(freezing="frozen" in name):
                call()
                for _ in range(CALLS):
                    flush.zero_()
                    torch.cuda.synchronize()
                    start.record(stream)
                    call()
                    end.record(stream)
                    end.synchronize()
                    times[name].append(start.elapsed_time(end))
    return {name: statistics.median(taken) for name, taken in times.items()}


def main() -> None:
    os.environ["STITCH_STRICT"] = "1"
    with torch.no_grad():
        calls = settings(Path(sys.argv[1]), Path(sys.argv[2]))
        print("ready", flush=True)
        sys.stdin.readline()
        print(json.dumps(measure(calls)), flush=True)


if __name__ == "__main__":
    main()
