"""Finds NVIDIA's profilers and its sanitizer. Free of torch."""

import platform
import re
import shutil
from pathlib import Path

from stitch_runtime.build.toolchain import output_of, toolkit_folders

_SYSTEM = "linux-x64" if platform.machine() == "x86_64" else "linux-sbsa-armv8"
_BUNDLED = f"host/target-{_SYSTEM}/nsys"
_INSTALLS = (
    "opt/nvidia/nsight-systems*/*/bin",
    "opt/nvidia/nsight-compute/*",
    "opt/nvidia/nsight-compute/*/host/target-linux-*",  # Nsight Compute ships an nsys of its own
    "usr/local/cuda*/nsight-systems*/bin",
    "usr/local/cuda*/nsight-compute*/host/target-linux-*",
)


def _inside(folder: Path) -> Path | None:
    """The nsys of the Nsight Compute that is in this folder, or beside it as conda puts it."""
    homes = [folder, *sorted(folder.parent.glob("nsight-compute*"), reverse=True)]
    return next((found for home in homes for found in home.glob(_BUNDLED)), None)


def find_tool(name: str) -> Path | None:
    folders = [folder / "bin" for folder in toolkit_folders()]
    folders += [found for pattern in _INSTALLS for found in sorted(Path("/").glob(pattern))[::-1]]
    found = shutil.which(name) or shutil.which(name, path=":".join(map(str, folders)))
    if not found and name == "nsys" and (ncu := find_tool("ncu")):
        return _inside(ncu.resolve().parent)
    return Path(found) if found else None


def missing_library(nsys: Path) -> str | None:
    """Why this nsys would leave only a `.qdstrm` and no report, with the mend. None if it works."""
    ldd = shutil.which("ldd")
    importers = nsys.resolve().parent.parent.glob("*/QdstrmImporter")
    listed = "".join(output_of(ldd, importer) for importer in importers) if ldd else ""
    if not (missing := sorted(set(re.findall(r"(\S+) => not found", listed)))):
        return None
    problem = f"{nsys} writes no report without {', '.join(missing)}."
    if all(name.startswith(("libdw.", "libelf.")) for name in missing):
        return f"{problem} Run: sudo apt-get install libdw1 libelf1"
    return f"{problem} Install the packages that hold them."
