"""Asks NVIDIA's driver about its GPUs, so that a client need not import torch."""

import ctypes
import os
from dataclasses import dataclass

from stitch_agents.jobs import JobError, Status

LIBRARY = "libcuda.so.1"
_COMPUTE_MODE, _MAJOR, _MINOR, _MPS_ENABLED = 20, 75, 76, 133
"""Of `CUdevice_attribute`."""
_EXCLUSIVE_PROCESS = 3

EXCLUSIVE = (
    "The GPU is in exclusive-process mode, and Stitch runs the original and the candidate in "
    "separate processes. Use MPS, ask your scheduler for the shared mode, or run: "
    "sudo nvidia-smi --compute-mode=DEFAULT"
)
_ABSENT = (
    "No NVIDIA GPU answers. If this machine has one, start its container with `--gpus all`, or "
    "else run: sudo apt-get install nvidia-driver"
)
_CAUSES = {
    34: "A toolkit's stub of libcuda hides the driver. Take `stubs` out of LD_LIBRARY_PATH.",
    100: _ABSENT,
    802: "The NVSwitch fabric is not up. Run: sudo systemctl start nvidia-fabricmanager",
    803: "The driver's library and its kernel module differ, as after an update. Reboot.",
    804: "This GPU cannot use cuda-compat's libcuda. Remove that package, or update the driver.",
    999: "The driver's nvidia_uvm is stuck, as after a suspend. Reload that module, or reboot.",
}
"""By the `CUresult` of `cuInit`."""


class DriverError(Exception):
    """No GPU can be used. The message has the cause and the mend."""


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    arch: str
    is_exclusive: bool
    """Whether it takes only one process at a time."""


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError:
            raise DriverError(_ABSENT) from None
        status, visible = self._library.cuInit(0), os.environ.get("CUDA_VISIBLE_DEVICES")
        if status == 100 and visible is not None:
            raise DriverError(f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU. Unset it.")
        if status:
            raise DriverError(_CAUSES.get(status, f"The driver fails with CUDA error {status}."))
        version = self._ask("cuDriverGetVersion")
        self.cuda = (version // 1000, version % 1000 // 10)
        """The newest release of CUDA that it knows."""
        self.devices = [*map(self._device, range(self._ask("cuDeviceGetCount")))]
        if not self.devices:
            raise DriverError(_ABSENT)

    def _ask(self, function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        if status := getattr(self._library, function)(ctypes.byref(answer), *arguments):
            raise DriverError(f"The driver's {function} fails with CUDA error {status}.")
        return answer.value

    def _device(self, index: int) -> Device:
        handle, name = self._ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        self._library.cuDeviceGetName(name, len(name), handle)
        mode, major, minor = (
            self._ask("cuDeviceGetAttribute", key, handle)
            for key in (_COMPUTE_MODE, _MAJOR, _MINOR)
        )
        is_exclusive = mode == _EXCLUSIVE_PROCESS and not self._may_use_mps(handle)
        text = name.value.decode(errors="replace")
        return Device(index, text, f"sm_{major}{minor}", is_exclusive)

    def _may_use_mps(self, handle: int) -> bool:
        try:
            return bool(self._ask("cuDeviceGetAttribute", _MPS_ENABLED, handle))
        except DriverError:  # the driver is too old to say
            return True


def devices() -> list[Device]:
    try:
        return Driver().devices
    except DriverError:
        return []


def require_shared(index: int) -> None:
    """Before a job that needs two processes on this GPU."""
    if any(device.index == index and device.is_exclusive for device in devices()):
        raise JobError.of(Status.UNDECIDED, "gpu-exclusive", EXCLUSIVE)
