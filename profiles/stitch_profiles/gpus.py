"""What a GPU can do at best, and so the least time for some work: the roofline."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from stitch_profiles.records import Gpu, Work

_TENSOR_FLOPS = {(7, 0): 1024, (7, 5): 1024, (8, 0): 2048, (8, 6): 1024, (9, 0): 4096}
_TENSOR_FLOPS |= {(10, 0): 8192, (12, 0): 1024}
"""16-bit operations of one multiprocessor in one clock, from each compute capability on."""
_FLOAT64_SHARE = {
    (6, 0): 1 / 2,
    (7, 0): 1 / 2,
    (7, 5): 1 / 32,
    (8, 0): 1,
    (9, 0): 1,
    (10, 0): 1 / 2,
}


@dataclass(frozen=True)
class Device:
    """What a device says of itself. 0 where a capture does not hold that."""

    name: str
    capability: Sequence[int] = (0, 0)
    multiprocessors: int = 0
    clock_hz: float = 0
    bytes_per_second: float = 0


@cache
def _sheets() -> list[dict[str, Any]]:
    sheets: list[dict[str, Any]] = tomllib.loads(
        Path(__file__).with_name("gpus.toml").read_text("utf-8")
    )["gpu"]
    return sheets


def from_sheet(name: str) -> Gpu | None:
    for sheet in _sheets():
        if re.search(sheet["pattern"], name) and "MIG" not in name:
            return Gpu(name, **{key: sheet[key] for key in sheet if key != "pattern"})
    return None


def from_device(device: Device) -> Gpu | None:
    if not (device.multiprocessors and device.clock_hz and device.bytes_per_second):
        return None
    capability = (device.capability[0], device.capability[1])
    clocks = device.multiprocessors * device.clock_hz / 1e12
    float32 = 2 * clocks * (64 if capability in ((6, 0), (7, 0), (7, 5), (8, 0)) else 128)
    known = [rate for since, rate in _TENSOR_FLOPS.items() if since <= capability]
    half = clocks * known[-1] / (2 if "GeForce" in device.name else 1) if known else float32
    return Gpu(
        device.name,
        device.bytes_per_second / 1e9,
        float32 * _FLOAT64_SHARE.get(capability, 1 / 64),
        float32,
        half / 2 if capability >= (8, 0) else float32,
        half,
        "the device's own clocks, multiprocessors and memory bus",
    )


def gpu_of(device: Device) -> Gpu | None:
    return from_sheet(device.name) or from_device(device)


def peak(gpu: Gpu, arithmetic: str) -> float:
    """TFLOP/s. A float32 matmul can be made of three 16-bit ones and stay about as exact."""
    if arithmetic == "float32":
        return max(gpu.float32, gpu.half / 3)
    return {"float64": gpu.float64, "tf32": gpu.tf32, "half": gpu.half}.get(arithmetic, gpu.float32)


def compute_ms(gpu: Gpu, work: Work) -> float:
    return work.flops / peak(gpu, work.arithmetic) / 1e9


def memory_ms(gpu: Gpu, work: Work) -> float:
    return work.least_bytes / gpu.bandwidth / 1e6


def floor_ms(gpu: Gpu, work: Work) -> float:
    return max(compute_ms(gpu, work), memory_ms(gpu, work))
