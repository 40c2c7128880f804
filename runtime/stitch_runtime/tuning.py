"""Keeps what timing chose, per GPU and library versions: by default, the libraries' algorithms."""

from pathlib import Path

import torch
from filelock import FileLock

from stitch_runtime import cache
from stitch_runtime.support import write_atomically

MAX_CHOICES = 20_000


def _file(device: torch.device, kind: str) -> Path:
    gpu = torch.cuda.get_device_properties(device)
    versions = (torch.__version__, torch.version.cuda, torch.backends.cudnn.version())
    key = cache.digest(gpu.name, str(gpu.multi_processor_count), str(versions))
    return cache.folder("tuning") / f"{key}{kind}.txt"


def recall(device: torch.device, kind: str = "") -> str:
    """One "problem=algorithm" a line. A problem names its operator, shapes, layouts and types."""
    try:
        return _file(device, kind).read_text("ascii", "replace")
    except FileNotFoundError:
        return ""


def remember(device: torch.device, choices: str, kind: str = "") -> None:
    path = _file(device, kind)
    with FileLock(path.with_suffix(".lock")):
        known = (recall(device, kind) + choices).splitlines()
        lines = {line.partition("=")[0]: line for line in known}
        kept = list(lines.values())[-MAX_CHOICES:]
        write_atomically({path: "".join(f"{line}\n" for line in kept).encode()})
