"""What a program asks of its GPU and of PyTorch's settings."""

import os
from typing import Any

import torch

from stitch_runtime import abi
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.record import Record

_C: Any = torch._C
_NO_TF32 = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
"""NVIDIA's libraries read it once too."""


def precision_flags() -> int:
    """PyTorch's own TF32 switches, old or new, as the program takes them."""
    if _NO_TF32:
        return 0
    matmul = _C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
    # Without cuDNN, PyTorch convolves by GEMM.
    conv = (
        _C._get_fp32_precision_getter("cuda", "conv") == "tf32"
        if _C._get_cudnn_enabled()
        else matmul
    )
    return (abi.TF32_CONV if conv else 0) | (abi.TF32_MATMUL if matmul else 0)


def settings() -> tuple[object, ...]:
    """What else `forward` may ask PyTorch, which keeps it where no guard can see."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        _C._get_cudnn_enabled(),
        _C._get_deterministic_algorithms(),
    )


def autocast_state(device_type: str) -> tuple[str, str] | None:
    if not torch.is_autocast_enabled(device_type):
        return None
    return device_type, str(torch.get_autocast_dtype(device_type)).removeprefix("torch.")


def check_autocast(record: Record, device: torch.device) -> None:
    now, wanted = autocast_state(device.type), record.served.get("autocast")
    if now != wanted:
        states = (f"on for {s[1]} on {s[0]}" if s else "off" for s in (now, wanted))
        raise NotCompiledError("autocast is {}, and was {} when it was stitched".format(*states))


def check_needs(record: Record, device: torch.device, flags: int) -> None:
    if "tf32" in record.needs and not flags & abi.TF32_CONV:
        raise NotCompiledError("TF32 is off for convolutions, and was on when it was stitched")
    if "tf32_matmul" in record.needs and not flags & abi.TF32_MATMUL:
        raise NotCompiledError("TF32 is off for matmuls, and was on when it was stitched")
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    if "sm_80" in record.needs and is_old:
        raise NotCompiledError("it was stitched for GPUs from sm_80 on: stitch it again here")
