"""Finds NVIDIA's profilers and its sanitizer. Free of torch."""

import shutil
from pathlib import Path

from stitch_runtime.toolchain import toolkit_folders

_INSTALLS = (
    "opt/nvidia/nsight-systems*/*/bin",
    "opt/nvidia/nsight-compute/*",
    "opt/nvidia/nsight-compute/*/host/target-linux-*",  # Nsight Compute ships an nsys of its own
    "usr/local/cuda*/nsight-compute*/host/target-linux-*",
)


def find_tool(name: str) -> Path | None:
    folders = [folder / "bin" for folder in toolkit_folders()]
    folders += [found for pattern in _INSTALLS for found in sorted(Path("/").glob(pattern))[::-1]]
    found = shutil.which(name) or shutil.which(name, path=":".join(map(str, folders)))
    return Path(found) if found else None
