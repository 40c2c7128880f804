"""`stitch doctor`: what is installed, what is missing, and how to mend it."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata

from stitch_agents.jobs import Finding, Severity
from stitch_agents.jobs.driver import EXCLUSIVE, Device, Driver, DriverError
from stitch_agents.jobs.nvidia_tools import find_tool, missing_library
from stitch_agents.jobs.sandbox import bubblewrap_mend, find_sandbox, why_unconfined
from stitch_runtime.build import build, toolchain
from stitch_runtime.errors import StitchError

_LEAST_DRIVER = {12: 525, 13: 580}
"""For each major release of CUDA."""
_RUN_FAILURES = {
    "cudaErrorInsufficientDriver": "The driver is too old for this nvcc. Update the driver.",
    "cudaErrorDevicesUnavailable": "Another process has it to itself. nvidia-smi shows which.",
    "cudaErrorMemoryAllocation": "Its memory is full. nvidia-smi shows what holds it.",
}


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


def _driver() -> tuple[Check, list[Device]]:
    """With one GPU of each architecture that torch can use."""
    try:
        driver = Driver()
    except DriverError as error:
        return Check("driver", False, f"Kernels are checked on the CPU, and not timed. {error}"), []
    names, cuda = ", ".join(dict.fromkeys(d.name for d in driver.devices)), toolchain.torch_cuda()
    if cuda is None:
        mend = toolchain.pip_command("--force-reinstall", "torch")
        return Check(
            "driver", False, f"torch is a CPU build, and cannot use {names}. Run: {mend}"
        ), []
    release = "CUDA {}.{}".format(*driver.cuda)
    if driver.cuda[0] < cuda[0]:
        package = f"nvidia-driver-{_LEAST_DRIVER.get(cuda[0], '')}".rstrip("-")
        detail = (
            f"It is for {release}, and torch for CUDA {cuda[0]}. Install a build of torch for "
            f"CUDA {driver.cuda[0]}, or run: sudo apt-get install {package}"
        )
        return Check("driver", False, detail), []
    firsts = {device.arch: device for device in reversed(driver.devices)}
    return Check("driver", True, f"for {release}, {names}"), [*reversed(firsts.values())]


def _needed(name: str, find: Callable[[], str], severity: Severity) -> Check:
    try:
        return Check(name, True, find())
    except StitchError as error:
        return Check(name, False, str(error).strip(), severity)


def _compiler(found: toolchain.Compiler) -> str:
    return f"{found.version}, {found.path}"


def _nvcc(arch: str) -> str:
    nvcc = toolchain.find_nvcc(arch)
    return f"{_compiler(nvcc)}, with {nvcc.host.path}, for {arch}"


def _run_probe(arch: str, device: Device | None) -> str:
    """Builds, loads and runs a kernel as a generated module does."""
    try:
        probe = ctypes.CDLL(str(build(toolchain.PROBE, arch))).stitch_probe
    except OSError as error:
        raise StitchError(
            f"It builds, but does not load: {error}. If the cache is mounted noexec, "
            "STITCH_CACHE_DIR can name another."
        ) from error
    if device is None:
        return f"built for {arch}, and not run"
    if device.is_exclusive:
        raise StitchError(EXCLUSIVE)
    probe.restype = ctypes.c_char_p
    if failure := (probe(device.index) or b"").decode():
        cause = _RUN_FAILURES.get(failure, "nvidia-smi or dmesg may say why.")
        raise StitchError(f"It builds, but on {device.name} it gives {failure}. {cause}")
    return f"built for {arch}, and ran on {device.name}"


def _builds(device: Device | None, severity: Severity) -> list[Check]:
    arch = device.arch if device else toolchain.DEFAULT_ARCH
    if not (nvcc := _needed("nvcc", partial(_nvcc, arch), severity)).ok:
        return [nvcc]
    return [nvcc, _needed("test program", partial(_run_probe, arch, device), severity)]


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
        return Check("sandbox", False, why_unconfined(), "info")
    detail = f"{name}: no network, and writes only to a scratch folder"
    if name == "Landlock":
        detail += f". nsys and compute-sanitizer need bubblewrap. {bubblewrap_mend()}"
    return Check("sandbox", True, detail)


def examine() -> list[Check]:
    driver, devices = _driver()
    # With a GPU nothing runs without these. Without one, kernels can be checked on the CPU.
    for_gpu: Severity = "error" if driver.ok else "warning"
    release = "-".join(map(str, toolchain.torch_cuda() or toolchain.DEFAULT_CUDA))
    return [
        _torch(),
        driver,
        *(check for device in devices or (None,) for check in _builds(device, for_gpu)),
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
