"""What the compiler may use on a GPU, from what that GPU says of itself."""

from dataclasses import replace

from stitch_compiler.options import Options
from stitch_profiles import gpus

MIN_SPLIT_GAIN = 1.5
"""How far the peak of three 16-bit matmuls must exceed that of float32. A generated GEMM comes
less near its peak than cuBLASLt does. The ratio is 4.9 on an H100, and 0.67 on an RTX 4090."""


def for_device(options: Options, device: gpus.Device) -> Options:
    major, rates = device.capability[0], gpus.gpu_of(device)
    if major < 8:  # it has neither bfloat16 nor the kernels' shape of mma.sync
        return replace(options, tensor_cores="never", bfloat16=False)
    return replace(
        options,
        gpu=device.name,
        sms=device.multiprocessors,
        splits_float32=rates is None or rates.half / 3 >= MIN_SPLIT_GAIN * rates.float32,
        hopper_sms=device.multiprocessors if major == 9 else None,
    )
