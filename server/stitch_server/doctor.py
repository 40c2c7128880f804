"""`stitch doctor`: what is installed, what is missing, and how to mend it."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata

from stitch_agents.jobs import Finding, Severity
from stitch_agents.jobs.nvidia_tools import find_tool, missing_library
from stitch_agents.jobs.sandbox import MEND, find_sandbox
from stitch_runtime.build import toolchain
from stitch_runtime.errors import MissingToolError


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found, or else what its absence costs and the command that mends it."""
    severity: Severity = "warning"

    def finding(self) -> Finding:
        return Finding("missing-tool", self.severity, f"{self.name}: {self.detail}")


def _torch() -> Check:
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return Check(
            "torch", False, f"Not installed. Run: {toolchain.pip_command('torch')}", "error"
        )
    cuda = toolchain.torch_cuda()
    return Check(
        "torch", True, f"{version}, {f'for CUDA {cuda[0]}.{cuda[1]}' if cuda else 'a CPU build'}"
    )


def _driver() -> Check:
    smi = shutil.which("nvidia-smi")
    gpus = (
        toolchain.output_of(smi, "--query-gpu=name,driver_version", "--format=csv,noheader")
        if smi
        else ""
    )
    if not gpus.strip():
        detail = (
            "No NVIDIA GPU answers, so kernels are checked on the CPU and not timed. "
            "If this machine has one, run: sudo apt-get install nvidia-driver"
        )
        return Check("driver", False, detail)
    name, _, version = gpus.splitlines()[0].rpartition(", ")
    cuda = toolchain.torch_cuda()
    if cuda is None:
        mend = toolchain.pip_command("--force-reinstall", "torch")
        return Check("driver", False, f"There is an {name}, but torch is a CPU build. Run: {mend}")
    least = {12: 525, 13: 580}.get(cuda[0], 0)
    if int(version.split(".")[0]) < least:
        mend = f"sudo apt-get install nvidia-driver-{least}"
        detail = f"{version} is too old for CUDA {cuda[0]}. Run: {mend}"
        return Check("driver", False, detail)
    return Check("driver", True, f"{version}, {name}")


def _needed(name: str, find: Callable[[], str], severity: Severity) -> Check:
    try:
        return Check(name, True, find())
    except MissingToolError as error:
        return Check(name, False, str(error), severity)


def _compiler(found: toolchain.Compiler) -> str:
    return f"{found.version}, {found.path}"


def _optional(name: str, purpose: str, package: str) -> Check:
    path = find_tool(name)
    if path is None:
        return Check(
            name, False, f"Not found; it {purpose}. Run: sudo apt-get install {package}", "info"
        )
    if name == "nsys" and (detail := missing_library(path)):
        return Check(name, False, detail, "info")
    return Check(name, True, str(path))


def _sandbox() -> Check:
    if (name := find_sandbox().name) == "none":
        return Check("sandbox", False, MEND, "info")
    return Check("sandbox", True, f"{name}: no network, and writes only to a scratch folder")


def examine() -> list[Check]:
    driver = _driver()
    # With a GPU nothing runs without these. Without one, kernels can be checked on the CPU.
    for_gpu: Severity = "error" if driver.ok else "warning"
    release = "-".join(map(str, toolchain.torch_cuda() or toolchain.DEFAULT_CUDA))
    return [
        _torch(),
        driver,
        _needed("nvcc", lambda: _compiler(toolchain.find_nvcc()), for_gpu),
        _needed("host compiler", lambda: _compiler(toolchain.find_host_compiler()), "error"),
        _needed("cuBLAS headers", lambda: str(toolchain.find_cublas().include), for_gpu),
        _needed("cuDNN headers", lambda: str(toolchain.find_cudnn().include), for_gpu),
        _optional("nsys", "shows where GPU time goes", f"cuda-nsight-systems-{release}"),
        _optional("ncu", "shows why a kernel is slow", f"cuda-nsight-compute-{release}"),
        _optional(
            "compute-sanitizer", "finds the line of a GPU crash", f"cuda-sanitizer-{release}"
        ),
        _sandbox(),
    ]
