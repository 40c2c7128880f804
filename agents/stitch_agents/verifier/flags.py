"""The process-wide settings that decide how exact PyTorch is.

Only `fp32_precision` is used: once a program has set that, reading `allow_tf32` can raise.
"""

from typing import Any

import torch

_BACKENDS: Any = torch.backends
_SWITCHES = {
    "matmuls": _BACKENDS.cuda.matmul,
    "convolutions": _BACKENDS.cudnn.conv,
    "recurrent layers": _BACKENDS.cudnn.rnn,
    "matmuls on the CPU": _BACKENDS.mkldnn.matmul,
    "convolutions on the CPU": _BACKENDS.mkldnn.conv,
    "recurrent layers on the CPU": _BACKENDS.mkldnn.rnn,
}


def float32_precisions() -> dict[str, str]:
    return {name: s.fp32_precision.replace("none", "ieee") for name, s in _SWITCHES.items()}


def set_float32_precisions(wanted: dict[str, str]) -> None:
    for name, precision in float32_precisions().items():
        if precision != wanted[name]:
            _SWITCHES[name].fp32_precision = wanted[name]


def global_flags() -> dict[str, str]:
    matmul = _BACKENDS.cuda.matmul
    flags = {
        **{f"the float32 precision of {k}": value for k, value in float32_precisions().items()},
        "reduced-precision float16 reductions": matmul.allow_fp16_reduced_precision_reduction,
        "reduced-precision bfloat16 reductions": matmul.allow_bf16_reduced_precision_reduction,
        "float16 accumulation": matmul.allow_fp16_accumulation,
        "the default dtype": torch.get_default_dtype(),
        "autocast": torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
    }
    return {name: str(value) for name, value in flags.items()}
