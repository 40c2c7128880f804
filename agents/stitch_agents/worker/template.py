"""The warm template's entry point: pay for the imports once, and then fork on request."""

import gc
import importlib
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from stitch_agents.jobs.workers.forking import serve

_NEEDED = ("stitch_agents.worker.main", "stitch_agents.verifier.harness", "torch._dynamo")
_USEFUL = ("torch.export._trace", "torch._inductor.sizevars", "sympy.tensor.tensor")
"""A capture spends half of its time on these. They are private, and any torch may change them."""


def _has_used_cuda() -> bool:
    return any(path.resolve().name == "nvidia-uvm" for path in Path("/proc/self/fd").iterdir())


def _import_useful() -> None:
    was_clean = not _has_used_cuda()
    for name in _USEFUL:
        with suppress(ImportError):
            importlib.import_module(name)
    if was_clean and _has_used_cuda():
        os.execv(sys.executable, [*sys.orig_argv, "plain"])


if __name__ == "__main__":
    gc.disable()  # imports make no garbage, and a sixth of their time would go on looking for it
    # A process that has initialised CUDA cannot be forked, and this keeps imports from doing so.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for name in _NEEDED:
        importlib.import_module(name)
    if "plain" not in sys.argv:
        _import_useful()
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    gc.freeze()  # or each worker's collections would walk, and so copy, all that was imported
    gc.enable()
    serve(socket.socket(fileno=int(sys.argv[1])))
