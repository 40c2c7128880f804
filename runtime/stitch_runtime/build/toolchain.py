"""Finds nvcc, the host compiler and NVIDIA's libraries, in a toolkit or in NVIDIA's wheels."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from stitch_runtime.errors import MissingToolError

DEFAULT_CUDA = (13, 0)
"""The release to suggest when torch is a CPU build, which works beside any."""


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str


@dataclass(frozen=True)
class Library:
    include: Path
    binary: Path


@cache
def torch_cuda() -> tuple[int, int] | None:
    """The CUDA release that the installed torch was built for, read without importing it."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    text = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    found = re.search(r"^cuda\b.*= *['\"](\d+)\.(\d+)", text, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def output_of(*command: str | Path) -> str:
    """What a short command prints, or nothing if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout


def pip_command(*requirements: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])


def _wheel_folders(*names: str) -> Iterator[Path]:
    for entry in sys.path:
        for name in names:
            yield from sorted(Path(entry or ".", "nvidia").absolute().glob(name), reverse=True)


def toolkit_folders() -> Iterator[Path]:
    """Where toolkits may be, most deliberate choice first."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if folder := os.environ.get(variable):
            yield Path(folder)
    yield from _wheel_folders("cu[0-9]*")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path).resolve().parent.parent
    yield Path(sys.prefix)
    yield from sorted(Path("/usr/local").glob("cuda*"), reverse=True)


@cache
def find_nvcc() -> Compiler:
    wanted = torch_cuda()
    rejected = ""
    for folder in toolkit_folders():
        path = folder / "bin" / "nvcc"
        found = re.search(r"release (\d+)\.\d+, V(\S+)", output_of(path, "--version"))
        if found and (wanted is None or int(found[1]) == wanted[0]):
            return Compiler(path, found[2])
        if found:
            rejected = f" ({path} is {found[2]})"
    major, minor = wanted or DEFAULT_CUDA
    # So that one command is enough. A CUDA build of torch has brought both libraries already.
    parts, more = ("", []) if wanted else (",cublas", [f"nvidia-cudnn-cu{major}==9.*"])
    mend = (
        pip_command(f"cuda-toolkit[nvcc,cccl,cudart{parts}]=={major}.{minor}.*", *more)
        if major >= 13  # the CUDA 12 wheels hold no nvcc
        else f"conda install -c conda-forge cuda-nvcc={major}.{minor}"
    )
    raise MissingToolError(f"No nvcc for CUDA {major} was found{rejected}. Run: {mend}")


@cache
def find_host_compiler() -> Compiler:
    for name in (os.environ.get("CXX"), "g++", "c++"):
        if name and (path := shutil.which(name)) and (version := output_of(path, "--version")):
            return Compiler(Path(path), version.splitlines()[0])
    raise MissingToolError("No C++ compiler was found. Run: sudo apt-get install g++")


def _cuda_major() -> int:
    if wanted := torch_cuda():
        return wanted[0]
    try:
        return int(find_nvcc().version.split(".")[0])
    except MissingToolError:
        return DEFAULT_CUDA[0]


def _find_library(header: str, binary: str, wheels: tuple[str, ...]) -> Library | None:
    # Wheels come first: torch loads its libraries from there, and a process gets only one of each.
    for folder in (*_wheel_folders(*wheels), *toolkit_folders(), Path("/usr")):
        headers = [folder / "include" / header, *folder.glob(f"include/*-linux-gnu/{header}")]
        binaries = [*folder.glob(f"lib*/{binary}"), *folder.glob(f"lib/*-linux-gnu/{binary}")]
        if binaries and (found := next(filter(Path.is_file, headers), None)):
            return Library(found.parent, binaries[0])
    return None


@cache
def find_cublas() -> Library:
    major = _cuda_major()
    if library := _find_library("cublasLt.h", f"libcublasLt.so.{major}", (f"cu{major}", "cublas")):
        return library
    wheel = f"nvidia-cublas=={major}.*" if major >= 13 else f"nvidia-cublas-cu{major}"
    raise MissingToolError(f"The cuBLAS headers were not found. Run: {pip_command(wheel)}")


@cache
def find_cudnn() -> Library:
    if library := _find_library("cudnn.h", "libcudnn.so.9", ("cudnn",)):
        return library
    mend = pip_command(f"nvidia-cudnn-cu{_cuda_major()}==9.*")
    raise MissingToolError(f"The cuDNN 9 headers were not found. Run: {mend}")
