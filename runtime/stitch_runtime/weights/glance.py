"""A quick test that nothing at all has happened to some tensors.

Asking PyTorch for an address or a flag takes over 200 ns, which for hundreds of weights would be
much of a call. Comparing the bytes of the C++ objects takes a tenth of that. It never decides that
something has changed, only that PyTorch must be asked, and it is used only where a trial shows that
it sees each kind of change.
"""

import ctypes
import functools
from collections.abc import Sequence
from operator import attrgetter

import torch

_COUNTS = 16
"""Both objects begin with a table of methods and their reference counts."""
_TENSOR_BYTES, _STORAGE_BYTES = 152, 32
"""From there to past a `TensorImpl`'s storage, sizes and offset, and a `StorageImpl`'s deleter."""
_object_of = attrgetter("_cdata")


def _view(address: int, count: int) -> memoryview:
    return memoryview((ctypes.c_char * count).from_address(address + _COUNTS))


class _Bytes:
    def __init__(self, tensors: Sequence[torch.Tensor], storages: list[torch.UntypedStorage]):
        self._tensors, self._storages = tensors, storages  # which keeps the objects alive
        self._objects = list(map(_object_of, tensors))
        self._views = [_view(address, _TENSOR_BYTES) for address in self._objects]
        self._views += [_view(storage._cdata, _STORAGE_BYTES) for storage in storages]
        self._seen = b"".join(self._views)

    def is_same(self) -> bool:
        is_alive = list(map(_object_of, self._tensors)) == self._objects  # not after swap_tensors
        return is_alive and b"".join(self._views) == self._seen


@functools.cache
def _is_reliable() -> bool:
    def sees(change: str) -> bool:
        whole = torch.empty(4, device="cpu")
        if change == "write":
            torch._lazy_clone(whole)
        seen = _Bytes([part := whole[:2].data], [whole.untyped_storage()])
        if change == "write":
            part.data_ptr()
        elif change == "resize":
            whole.untyped_storage().resize_(0)
        else:
            part.data = whole[2:] if change == "offset" else part.clone()
        return not seen.is_same()

    return all(map(sees, ("write", "resize", "offset", "storage")))


class Glance(_Bytes):
    """At the tensors and their storages, or at the storages alone."""

    def __init__(self, tensors: Sequence[torch.Tensor], only_storages: bool = False) -> None:
        super().__init__([] if only_storages else tensors, [t.untyped_storage() for t in tensors])
        if not _is_reliable():
            self._seen += b"never"
