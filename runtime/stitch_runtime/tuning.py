"""Keeps the library algorithms that timing chose, per GPU and library versions."""

from pathlib import Path

import torch
from filelock import FileLock

from stitch_runtime import cache
from stitch_runtime.support import write_atomically

MAX_CHOICES = 20_000


def _file(device: torch.device) -> Path:
    gpu = torch.cuda.get_device_properties(device)
    versions = (torch.__version__, torch.version.cuda, torch.backends.cudnn.version())
    key = cache.digest(gpu.name, str(gpu.multi_processor_count), str(versions))
    return cache.folder("tuning") / f"{key}.txt"


def recall(device: torch.device) -> str:
    """One "problem=algorithm" a line. A problem names its operator, shapes, layouts and types."""
    try:
        return _file(device).read_text("ascii", "replace")
    except FileNotFoundError:
        return ""


def remember(device: torch.device, choices: str) -> None:
    path = _file(device)
    with FileLock(path.with_suffix(".lock")):
        lines = {line.partition("=")[0]: line for line in (recall(device) + choices).splitlines()}
        kept = list(lines.values())[-MAX_CHOICES:]
        write_atomically({path: "".join(f"{line}\n" for line in kept).encode()})
