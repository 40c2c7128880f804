"""Notices writes to the weights that a program keeps prepared copies of.

Version counters miss `.data`, collectives, foreach kernels and inference tensors. But whatever
writes to a tensor must first ask PyTorch for its address, which clears the copy-on-write flag. So
that flag is set, with no copy ever made, and serves as a dirty bit. Where an address is already
known elsewhere, as it is to numpy, another process or a CUDA graph, values are compared instead.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch

from stitch_runtime import replays

_C: Any = torch._C
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_const_data_ptr = getattr(torch.Tensor, "const_data_ptr", None)
"""Quicker than the two calls that PyTorch 2.11 needs."""
_MAX_STEP = 1021
_watches: "WeakSet[Watch]" = WeakSet()


def address(tensor: torch.Tensor) -> int:
    """As `data_ptr`, which would count as a write."""
    return int(_C._data_address(tensor) + tensor.storage_offset() * tensor.element_size())


class Addresses:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._seen = self._read()

    def _read(self) -> list[object]:
        tensors = self._tensors
        if _const_data_ptr:
            return list(map(_const_data_ptr, tensors))
        return [*map(_C._data_address, tensors), *map(torch.Tensor.storage_offset, tensors)]

    def have_moved(self) -> bool:
        return self._read() != self._seen


@contextmanager
def unprofiled() -> Iterator[None]:
    """For operators that are no part of the model's work."""
    _C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        _C._autograd._enable_record_function(True)


@functools.cache
def _allow_resizing() -> None:
    """In PyTorch 2.13, storage that is resized with the flag set can never be written again."""
    torch._lazy_clone(trial := torch.empty(1, device="cpu"))
    try:
        trial.resize_(64).data_ptr()
    except RuntimeError:
        for owner in (torch.UntypedStorage, torch.Tensor):
            owner.resize_ = _clearing_flag(owner.resize_)  # type: ignore[method-assign]


def _clearing_flag(resize: Any) -> Any:
    @functools.wraps(resize)
    def resize_(self: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self) in (torch.UntypedStorage, torch.Tensor, torch.nn.Parameter):
            with suppress(RuntimeError):  # it has no memory
                self.data_ptr()
        return resize(self, *args, **kwargs)

    return resize_


def _flag(tensor: torch.Tensor) -> bool:
    """False for memory that PyTorch does not own alone."""
    if not tensor.untyped_storage().resizable():  # as after `.numpy()`
        return False
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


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
        self._is_written = False
        with unprofiled():
            _allow_resizing()
            tensors = [tensor.detach() for tensor in tensors if tensor.numel()]
            cleared = {_C._storage_id(t) for t in tensors if not _C._is_cow_tensor(t)}
            for other in list(_watches):  # which would miss the write, once the flag is set again
                other._is_written |= not cleared.isdisjoint(other._flagged_storages)
            self._flagged = list(filter(_flag, tensors))
            self._flagged_storages: set[int] = set(map(_C._storage_id, self._flagged))
            shared = [t for t in tensors if _C._storage_id(t) not in self._flagged_storages]
            on_gpu = [tensor for tensor in self._flagged if tensor.is_cuda]
            self._shared = _Samples(shared) if shared else None
            self._on_gpu = _Samples(on_gpu) if on_gpu else None
        self.replays = replays.count() if on_gpu else 0
        """How many CUDA graphs had been replayed when the values were last known to be current."""
        _watches.add(self)

    def is_untouched(self) -> bool:
        """As far as the flags tell."""
        return not self._is_written and all(map(_C._is_cow_tensor, self._flagged))

    def is_current(self) -> bool:
        if not self.is_untouched() or (self._shared and not self._shared.are_current()):
            return False
        if self._on_gpu and self.replays != (now := replays.count()):
            if not self._on_gpu.are_current():
                return False
            self.replays = now
        return True
