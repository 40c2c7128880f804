"""A program is traced with separate tensors, so it would miss a write through an alias."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch

from stitch_runtime.errors import NotCompiledError
from stitch_runtime.weights import address

Span = tuple[int, int, str]
"""A tensor's first address, its length in bytes with any gaps, and its name."""


def memory(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, fake ones too."""
    return int(tensor.untyped_storage()._cdata)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last."""
    steps = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in steps)


def span_of(name: str, tensor: torch.Tensor) -> Span:
    return address(tensor), extent(tensor.shape, tensor.stride()) * tensor.itemsize, name


class Written:
    """The memory that a call changes in place. Raises if any two of these tensors overlap."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans = sorted(span for span in spans if span[1])
        self._ends = [start + length for start, length, _ in self._spans]
        for (start, length, name), (following, _, other) in pairwise(self._spans):
            if following < start + length:
                raise _shared(name, other)

    def check(self, others: Iterable[Span]) -> None:
        for start, length, name in others:
            place = bisect_right(self._ends, start)
            if length and place < len(self._ends) and self._spans[place][0] < start + length:
                raise _shared(self._spans[place][2], name)


def _shared(changed: str, other: str) -> NotCompiledError:
    return NotCompiledError(f"{changed} is changed in place and shares memory with {other}")
