"""Keeps passing copies of the weights within the GPU's free memory.

The reference and the candidate each hold the weights, and so does a program that is being served.
Two more copies of a 16-bit 8B model would not fit in 80 GB.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import torch

K = TypeVar("K")

SHARE = 1 / 4
"""Of what is free. The float64 run needs the rest."""


def spare_bytes(device: torch.device) -> float:
    return SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf


def in_batches(tensors: Mapping[K, torch.Tensor], limit: float) -> Iterator[dict[K, torch.Tensor]]:
    """Each of at most `limit` bytes, or of one tensor."""
    batch, used = dict[K, torch.Tensor](), 0
    for name, tensor in tensors.items():
        if batch and used + tensor.nbytes > limit:
            yield batch
            batch, used = {}, 0
        batch[name], used = tensor, used + tensor.nbytes
    yield batch


def copies(tensors: Iterable[torch.Tensor], limit: float) -> Iterator[torch.Tensor]:
    """Those past the first `limit` bytes are made on the CPU."""
    for tensor in tensors:
        limit -= tensor.nbytes
        yield tensor.detach().to(tensor.device if limit >= 0 else "cpu", copy=True)
