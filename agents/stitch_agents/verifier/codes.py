"""Quantised tensors in the trials: varying a weight's codes, and judging an activation's.

An activation that lies between two codes may rightly round either way, and the flip is far larger
than the error that caused it. Flips cause more flips: after four layers in FP8, two right runs are
14% apart. So the float64 run takes a program's own codes wherever they are near its values, and
PyTorch's error is measured on the same codes. For a candidate that does not show its codes, the
float64 run does not round, and the tolerance is as wide as PyTorch's quantisation error.

Either way the check of each step is what stays tight: codes are judged by the value that they were
rounded from, and the next step starts from the reference's codes.
"""

import torch
from torch import nn

from stitch_agents.verifier.compare import UNSTABLE
from stitch_compiler.ir.quantised import CODE_TYPES
from stitch_runtime.subclasses import plain_tensors

_SAMPLE = 1 << 16
_NUDGED_ONE_IN = 32


def is_real(tensor: torch.Tensor) -> bool:
    """Whether it holds numbers that can be moved a little, as codes cannot."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """Few operators take 8-bit floats, and those that only move them can take their bytes."""
    return tensor if is_real(tensor) or not tensor.is_floating_point() else tensor.view(torch.uint8)


def _nudge(codes: torch.Tensor, generator: torch.Generator) -> None:
    """A few move by one step, within their range, and never from E4M3's largest to its NaN."""
    drawn = torch.empty_like(codes, device=generator.device)
    flips = drawn.random_(_NUDGED_ONE_IN, generator=generator).eq(0).to(codes.device)
    flips &= (codes & 0x7F) != 0x7E
    codes.copy_((codes ^ flips.to(codes.dtype)).clamp_(codes.min(), codes.max()))


def vary_codes(
    module: nn.Module, state: set[str], generator: torch.Generator, *, is_gentle: bool
) -> None:
    """Codes change places, which keeps them in any format's range. Equal zero points come apart."""
    for path, tensor in plain_tensors(module.state_dict()).items():
        if tensor.dtype not in CODE_TYPES or path in state or not tensor.numel():
            continue
        codes, place = bits(tensor), generator.device
        kinds = codes.flatten()[:_SAMPLE].unique()
        if len(kinds) > 2 and codes.ndim > 1:  # with two, it may be a mask
            if is_gentle:
                _nudge(codes, generator)
                continue
            rows = torch.randperm(len(codes), generator=generator, device=place)
            codes.copy_(codes[rows.to(codes.device)].flip(-1))
        elif len(kinds) == 1 and tensor.dtype in (torch.int8, torch.uint8):
            one_in = _NUDGED_ONE_IN**2 if is_gentle else 2  # each moves a whole group
            steps = torch.randint(one_in, codes.shape, generator=generator, device=place).eq(1)
            codes.add_(steps.to(codes), alpha=1 if kinds[0] < 127 else -1)


def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """To the nearest code. Any type but an 8-bit float holds whole numbers."""
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    return (values if is_float8 else values.round()).to(dtype)


def before_rounding(codes: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """For each code, the value nearest to the truth that could have been rounded to it."""
    given, nearest = codes.double(), rounded(truth, codes.dtype).double()
    return truth.where(given == nearest, (given + nearest) / 2)


def agreed_codes(
    given: torch.Tensor | None, truth: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The `given` codes in each row where they are near the truth, and else its own."""
    own = rounded(truth, dtype)
    if given is None:
        return own
    given = given.to(own)
    distance = torch.linalg.vector_norm(before_rounding(given, truth) - truth, dim=-1, keepdim=True)
    reach = UNSTABLE * torch.linalg.vector_norm(truth, dim=-1, keepdim=True)
    is_near = distance <= reach.clamp(min=1)  # a zero point is one small number
    return bits(given).where(is_near, bits(own)).view(dtype)
