"""Times one step of `field/decode_1b_bf16.py` and of its variants, beside stock PyTorch.

    python benchmarks/decoding.py                  # all of them
    python benchmarks/decoding.py batch-8 --against compile_frozen_replay

Calls are queued back to back, and take turns. The program is compared with eager once, and not
verified: `stitch run` does that, with several times the memory of the weights.
"""

import argparse
import contextlib
import copy
import importlib
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from calls import Call, microseconds

from stitch_agents.bench.graphed import Graphed, twin
from stitch_agents.bench.job import FROZEN
from stitch_agents.planner.devices import for_device
from stitch_compiler.emit.generated_module import emit
from stitch_compiler.frontends import export
from stitch_compiler.frontends.capture import capture
from stitch_compiler.options import Options
from stitch_compiler.plan import plan
from stitch_profiles.gpus import Device
from stitch_profiles.sinks import device_facts
from stitch_runtime import support
from stitch_runtime.importing import forget, import_file

PROBLEM = Path(__file__).resolve().parent / "field" / "decode_1b_bf16.py"
CASES: dict[str, dict[str, int]] = {
    "1b": {},
    "batch-8": {"BATCH": 8},
    "context-8192": {"LENGTH": 8192, "FILLED": 8144},
    "8b": {"WIDTH": 4096, "HEAD": 128, "HIDDEN": 14_336, "LAYERS": 32},
}
PEERS = ("eager_graph", "compile_frozen_replay", "max_autotune_replay")
ROUNDS, CALLS = 5, 20


def stitched(model: torch.nn.Module, inputs: list[torch.Tensor], folder: Path) -> torch.nn.Module:
    """With the same weights."""
    captured = capture(model, export.Call.of(model, tuple(inputs), {}), None)
    made = plan(captured, for_device(Options(), Device(**device_facts())))
    text = emit(made, PROBLEM, "Model", wrapper := folder / "step_cuda.py")
    support.install(folder)
    wrapper.write_text(text.module)
    wrapper.with_suffix(".cu").write_text(text.cuda)
    module = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    module.__class__ = import_file(wrapper).Model
    return module


def peer(name: str, model: torch.nn.Module, inputs: list[torch.Tensor]) -> Call:
    torch.compiler.reset()
    call: Callable[..., object] = (module := twin(model))
    if name in FROZEN:
        call = torch.compile(module, options=FROZEN[name], dynamic=False)
    with torch._inductor.config.patch(freezing=name in FROZEN):
        return Graphed(partial(call, *inputs), module, is_eager=name not in FROZEN)


def race(calls: dict[str, Call], around: Callable[[], Any]) -> dict[str, float]:
    """Median milliseconds."""
    for call in calls.values():
        microseconds(call, CALLS)
    with around():
        samples = [[microseconds(call, CALLS) for call in calls.values()] for _ in range(ROUNDS)]
    medians = (round(statistics.median(us) / 1e3, 3) for us in zip(*samples, strict=True))
    return dict(zip(calls, medians, strict=True))


@torch.no_grad()
def measure(case: str, peers: list[str], around: Callable[[], Any], folder: Path) -> None:
    forget(PROBLEM)
    vars(problem := import_file(PROBLEM)).update(CASES[case])
    with torch.device("cuda"):
        model, inputs = problem.Model().eval(), problem.get_inputs()
    ours = partial(stitched(model, inputs, folder), *inputs)
    got, want = ours().float(), model(*inputs).float()
    found = {"case": case, "gpu": torch.cuda.get_device_name()}
    found["from_eager"] = f"{(got - want).norm() / want.norm():.2g}"
    for name in peers:  # one at a time, since freezing copies weights
        times = race({"stitch": ours, name: peer(name, model, inputs)}, around)
        print(json.dumps(found | times), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (all)")
    parser.add_argument("--against", action="append", choices=PEERS, help="repeatable (all)")
    parser.add_argument(
        "--around",
        default=f"{contextlib.__name__}:nullcontext",
        help="MODULE:NAME of a context manager to time in, such as one that quiets the machine",
    )
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    os.environ["STITCH_STRICT"] = "1"
    module, _, name = given.around.partition(":")
    around = getattr(importlib.import_module(module), name)
    for case in given.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(case, given.against or [*PEERS], around, Path(scratch))
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
