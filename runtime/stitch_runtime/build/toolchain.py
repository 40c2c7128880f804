"""Finds nvcc, the host compiler and NVIDIA's libraries, in a toolkit or in NVIDIA's wheels."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_data_path

from stitch_runtime.build.running import run_nvcc
from stitch_runtime.cache import digest, fetch
from stitch_runtime.errors import BuildError, MissingToolError

DEFAULT_CUDA = (13, 0)
"""The release to suggest when torch is a CPU build, which works beside any."""
LAST_CUDA_12 = "12.9"
"""It builds for every GPU that a CUDA 12 build of torch runs on, and runs on the same drivers."""
DEFAULT_ARCH = "sm_80"
"""What to build for where there is no GPU."""
UNSUPPORTED_ARCH = "Unsupported gpu architecture"
PROBE = Path(__file__).with_name("probe.cu")
_GLIBC_HEADERS = Path(__file__).with_name("glibc")
_NO_HOST_COMPILER = "No C++ compiler was found. Run: sudo apt-get install g++"


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str


@dataclass(frozen=True)
class Nvcc(Compiler):
    host: Compiler

    @property
    def command(self) -> list[str]:
        return [str(self.path), "-ccbin", str(self.host.path), f"-I{_GLIBC_HEADERS}"]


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


def _conda_prefix() -> Path:
    """For an nvcc of CUDA 12, which no wheel holds. It brings a g++ that it accepts."""
    return user_data_path("stitch") / "cuda-12"


def toolkit_folders() -> Iterator[Path]:
    """Where toolkits may be, most deliberate choice first."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if folder := os.environ.get(variable):
            yield Path(folder)
    yield from _wheel_folders("cu[0-9]*")
    yield _conda_prefix()
    if on_path := shutil.which("nvcc"):
        yield Path(on_path).resolve().parent.parent
    yield Path(sys.prefix)
    yield from sorted(Path("/usr/local").glob("cuda*"), reverse=True)
    yield Path("/opt/cuda")


def _toolkits() -> Iterator[Compiler]:
    for path in _distinct(folder / "bin" / "nvcc" for folder in toolkit_folders()):
        if found := re.search(r"release \d+\.\d+, V(\S+)", output_of(path, "--version")):
            yield Compiler(path, found[1])


def _distinct(paths: Iterable[Path]) -> Iterable[Path]:
    firsts: dict[str, Path] = {}
    for path in paths:
        firsts.setdefault(os.path.realpath(path), path)
    return firsts.values()


def _host_compilers(chosen: str | None = None, own: Iterable[Path] = ()) -> Iterator[Compiler]:
    """The user's choice, the system's default, its other versions, and then a toolkit's `own`.

    That comes late, since its libstdc++ may be newer than the one that torch has loaded.
    """
    numbered = (f"g++-{major}" for major in range(20, 6, -1))
    toolsets = sorted(Path("/opt/rh").glob("*toolset-*/root/usr/bin/g++"), reverse=True)
    names = [chosen, os.environ.get("CXX"), "g++", "c++", *numbered, *toolsets, *own, "clang++"]
    for path in _distinct(Path(found) for name in names if name and (found := shutil.which(name))):
        if version := output_of(path, "--version"):
            yield Compiler(path, version.splitlines()[0])


@cache
def find_host_compiler() -> Compiler:
    """For code that runs on the CPU. nvcc may need an older one, which `find_nvcc` gives."""
    for compiler in _host_compilers():
        return compiler
    raise MissingToolError(_NO_HOST_COMPILER)


def _major(nvcc: Compiler) -> int:
    return int(nvcc.version.partition(".")[0])


def cuda_major() -> int:
    """A process holds cuBLASLt and cuDNN of one major release, so nvcc must be of torch's."""
    wanted = torch_cuda()
    return wanted[0] if wanted else next(map(_major, _toolkits()), DEFAULT_CUDA[0])


def arch_flag(arch: str) -> str:
    """From Hopper on, the fastest tensor-core instructions exist only in code for that one GPU."""
    number = arch.removeprefix("sm_")
    is_specific = number.isdecimal() and int(number) >= 90
    return f"-gencode=arch=compute_{number}a,code={arch}a" if is_specific else f"-arch={arch}"


def _refusal(nvcc: Nvcc, arch: str) -> str | None:
    """Why it cannot compile the probe. Only success is cached, so a mend takes effect at once."""
    command = [*nvcc.command, arch_flag(arch), "-std=c++17", "-c", str(PROBE)]
    key = digest(repr(nvcc), arch, PROBE.read_bytes(), *platform.libc_ver())
    try:
        fetch(key, ".o", partial(run_nvcc, command, "compile"))
    except BuildError as error:
        lines = error.log.strip().splitlines() or ["it fails, and gives no reason"]
        first = next((line for line in lines if re.search("error|fatal", line)), lines[0])
        return " ".join(
            re.sub(r"^.*(error|fatal)\s*: (#error )?|(?<=supported)!.*", "", first).split()
        )
    return None


def _install_nvcc(major: int) -> str:
    if major == 12:
        conda = next(filter(shutil.which, ("micromamba", "mamba")), "conda")
        command = [conda, "create", "--yes", "--prefix", str(_conda_prefix())]
        command += ["--channel", "conda-forge", f"cuda-nvcc={LAST_CUDA_12}"]
        package = f"cuda-nvcc-{LAST_CUDA_12.replace('.', '-')}"
        return f"NVIDIA's package {package} has one, and so has conda. Run: {shlex.join(command)}"
    wanted = torch_cuda()
    # So that one command is enough. A CUDA build of torch has brought both libraries already.
    parts, more = ("", []) if wanted else (",cublas", [f"nvidia-cudnn-cu{major}==9.*"])
    release = "{}.{}".format(*wanted or DEFAULT_CUDA)  # torch pins this same package
    return f"Run: {pip_command(f'cuda-toolkit[nvcc,cccl,cudart{parts}]=={release}.*', *more)}"


def _mend(major: int, reasons: str) -> str:
    if newest := re.findall(r"gcc versions later than (\d+)", reasons):
        return f"Run: sudo apt-get install g++-{max(map(int, newest))}"
    if major >= 13 and UNSUPPORTED_ARCH in reasons:
        return "CUDA 13 starts at sm_75. An older GPU needs a build of torch for CUDA 12.6."
    return _install_nvcc(major)


@cache
def find_nvcc(arch: str = DEFAULT_ARCH) -> Nvcc:
    """The first toolkit and host compiler that together really build for this GPU."""
    major, reasons = cuda_major(), dict[str, None]()
    for toolkit in _toolkits():
        if _major(toolkit) != major:
            reasons[f"nvcc {toolkit.version} is not for CUDA {major}."] = None
            continue
        own, refusal = toolkit.path.parent.glob("*-conda-linux-gnu-g++"), None
        for host in _host_compilers(os.environ.get("NVCC_CCBIN"), own):
            nvcc = Nvcc(toolkit.path, toolkit.version, host)
            if (refusal := _refusal(nvcc, arch)) is None:
                return nvcc
            reasons[f"{toolkit.path} ({toolkit.version}): {refusal}."] = None
        if refusal is None:
            raise MissingToolError(_NO_HOST_COMPILER)
    told = "".join(f"{reason} " for reason in reasons)
    raise MissingToolError(
        f"No nvcc for CUDA {major} here builds for {arch}. {told}{_mend(major, told)}"
    )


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
    major = cuda_major()
    if library := _find_library("cublasLt.h", f"libcublasLt.so.{major}", (f"cu{major}", "cublas")):
        return library
    wheel = f"nvidia-cublas=={major}.*" if major >= 13 else f"nvidia-cublas-cu{major}"
    raise MissingToolError(f"The cuBLAS headers were not found. Run: {pip_command(wheel)}")


@cache
def find_cudnn() -> Library:
    if library := _find_library("cudnn.h", "libcudnn.so.9", ("cudnn",)):
        return library
    mend = pip_command(f"nvidia-cudnn-cu{cuda_major()}==9.*")
    raise MissingToolError(f"The cuDNN 9 headers were not found. Run: {mend}")
