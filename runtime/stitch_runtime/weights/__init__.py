"""Notices writes to the weights that a program keeps prepared copies of.

Version counters miss `.data`, collectives, foreach kernels and inference tensors. But a writer
must first ask PyTorch for the address, which clears the copy-on-write flag. So that flag is set,
with no copy ever made, and serves as a dirty bit. Where an address is already known elsewhere, as
it is to numpy, another process or a CUDA graph, values are compared instead.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch

from stitch_runtime.glance import Glance
from stitch_runtime.weights import replays
from stitch_runtime.weights.flags import set_flag

_C: Any = torch._C
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_STEP = 1021
_watches: "WeakSet[Watch]" = WeakSet()


def address(tensor: torch.Tensor) -> int:
    """As `data_ptr`, which would count as a write."""
    return int(_C._data_address(tensor) + tensor.storage_offset() * tensor.element_size())


class Addresses:
    """Where some tensors' elements lie."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        with unprofiled():
            self._seen = self._read()
            self._look()

    def _look(self) -> None:
        self._glance = Glance(self._tensors)
        self.storages = Glance(self._tensors, only_storages=True)
        """Quicker still. While it is the same, the memory is there, if no longer the tensors'."""

    def _read(self) -> list[object]:
        return [(address(t), t.shape, t.stride(), t.dtype) for t in self._tensors]

    def have_moved(self) -> bool:
        if self._glance.is_same():
            return False
        if self._read() != self._seen:
            return True
        self._look()
        return False


@contextmanager
def unprofiled() -> Iterator[None]:
    """For operators that are no part of the model's work."""
    _C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        _C._autograd._enable_record_function(True)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """A view of its bits: all of them on the CPU, and some of each row on a GPU."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    step = min(max(tensor[0].numel() - 1, 1), _MAX_STEP) if tensor.is_cuda and tensor.ndim else 1
    bits = tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))
    return bits.as_strided(((span - 1) // step + 1,), (step,))


class _Samples:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._views: dict[object, list[torch.Tensor]] = defaultdict(list)
        for view in map(_sample, tensors):
            self._views[view.device, view.dtype].append(view)
        self._seen = [torch.cat(views) for views in self._views.values()]
        self._on_gpu = any(tensor.is_cuda for tensor in tensors)

    def are_current(self) -> bool:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return False  # there is no waiting for the answer
        with unprofiled():
            return all(map(torch.equal, map(torch.cat, self._views.values()), self._seen))


class Watch:
    """Tells whether any of these tensors has been written to since it was made."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._is_written, self._has_samples = False, True
        with unprofiled():
            tensors = [tensor.detach() for tensor in tensors if tensor.numel()]
            cleared = {_C._storage_id(t) for t in tensors if not _C._is_cow_tensor(t)}
            for other in list(_watches):  # which would miss the write, once the flag is set again
                other._is_written |= not cleared.isdisjoint(other._flagged_storages)
            self._flagged = list(filter(set_flag, tensors))
            self._flagged_storages: set[int] = set(map(_C._storage_id, self._flagged))
            self._glance = Glance(self._flagged, only_storages=True)
            shared = [t for t in tensors if _C._storage_id(t) not in self._flagged_storages]
            on_gpu = [tensor for tensor in self._flagged if tensor.is_cuda]
            self._shared = _Samples(shared) if shared else None
            self._on_gpu = _Samples(on_gpu) if on_gpu else None
        self.replays = replays.count() if on_gpu else 0
        """How many CUDA graphs had been replayed when the values were last known to be current."""
        _watches.add(self)

    def is_untouched(self) -> bool:
        """As far as the flags tell."""
        if not (self._is_written or self._glance.is_same()):
            self._glance = Glance(self._flagged, only_storages=True)
            self._is_written = not all(map(_C._is_cow_tensor, self._flagged))
        return not self._is_written

    def is_behind(self) -> bool:
        """Whether a graph has been replayed since the values were last known to be current."""
        return self._on_gpu is not None and self.replays != replays.count()

    def pass_over_replays(self, count: int, *, has_compared: bool) -> None:
        """Without a comparison the weights were prepared again, so the samples may be old."""
        self.replays, self._has_samples = count, self._has_samples and has_compared

    def is_current(self) -> bool:
        if not self.is_untouched() or (self._shared and not self._shared.are_current()):
            return False
        if self._on_gpu and self.replays != (now := replays.count()):
            if not (self._has_samples and self._on_gpu.are_current()):
                return False
            self.replays = now
        return True
