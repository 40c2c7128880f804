"""Inputs and weights so close to a trial's that only the rounding differs.

One run is one sample of PyTorch's error. Where a few elements decide the L2 norm, as in a softmax
over ten classes, that sample is often under a third of the next one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from stitch_agents.verifier import room
from stitch_agents.verifier.codes import is_real
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_runtime.subclasses import plain_tensors

SAMPLES = 32
"""Of PyTorch's error. With one output and equal accuracy, 3 times their largest is exceeded about
once in 100,000 trials. With one sample, it is once in five."""


def jittered(tensor: torch.Tensor, unit: float, generator: torch.Generator) -> torch.Tensor:
    """Each element moved by up to `unit` of itself, or by its last place if that is more."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    noise = torch.empty(tensor.shape, dtype=wide, device=generator.device)
    unit = max(unit, torch.finfo(tensor.dtype).eps)
    noise.uniform_(-unit, unit, generator=generator)
    return noise.to(tensor.device).mul_(tensor).add_(tensor).to(tensor.dtype)


@contextmanager
def neighbours(
    reference: Reference, calls: Sequence[Tensors], free: Sequence[str], seed: int
) -> Iterator[Iterator[list[Tensors]]]:
    """Gives `SAMPLES` variants of the calls, and moves the reference's weights with each.

    The weights move too, since their rounding is the same for every input, and no average over
    inputs would show another outcome of it.
    """
    generator = torch.Generator(reference.device).manual_seed(seed)
    uses_bfloat16 = reference.precision == "fast" or reference.model.mode.autocast == "bfloat16"
    unit = torch.finfo(torch.bfloat16 if uses_bfloat16 else torch.float16).eps  # the latter TF32's

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        result = jittered(tensor, unit, generator)
        # What PyTorch need not round, such as whole numbers, must not gain an error here.
        return result.where(tensor != tensor.bfloat16(), tensor) if tensor.itemsize > 2 else result

    held = plain_tensors(reference.module.named_parameters()).values()
    real = [*filter(is_real, held)]
    weights = [*zip(real, room.copies(real, room.spare_bytes(reference.device)), strict=True)]

    def variants() -> Iterator[list[Tensors]]:
        for _ in range(SAMPLES):
            for weight, original in weights:
                weight.copy_(moved(original.to(weight.device)))
            yield [{k: moved(t) if k in free else t for k, t in call.items()} for call in calls]

    try:
        yield variants()
    finally:
        for weight, original in weights:
            weight.copy_(original)
