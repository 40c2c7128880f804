"""The copy-on-write flag as a dirty bit, and what PyTorch needs for that to be sound."""

import functools
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import torch
from torch._C import DispatchKey
from torch.utils import dlpack

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DETOUR = torch._C.DispatchKeySet(DispatchKey.BackendSelect)
_MULTI_TENSOR = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")
_exported: "WeakSet[torch.UntypedStorage]" = WeakSet()


def set_flag(tensor: torch.Tensor) -> bool:
    """False for memory that PyTorch does not own alone."""
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage in _exported:  # the former as after `.numpy()`
        return False
    _allow_resizing()
    if tensor.is_cuda:
        follow_multi_tensor_kernels()
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


@functools.cache
def follow_exports() -> None:
    """CuPy, JAX and Numba take a tensor's address by these protocols, and may keep it."""

    def noting(export: Any) -> Any:
        @functools.wraps(export)
        def exporting(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = export(self, *args, **kwargs)
            if type(self) in _PLAIN:
                _exported.add(self.untyped_storage())
                _clear_flag(self)
            return result

        return exporting

    tensor: Any = torch.Tensor
    torch.to_dlpack = dlpack.to_dlpack = noting(dlpack.to_dlpack)  # type: ignore[attr-defined]
    tensor.__dlpack__ = noting(tensor.__dlpack__)
    tensor.__cuda_array_interface__ = property(noting(tensor.__cuda_array_interface__.fget))


def _clear_flag(memory: Any) -> None:
    is_dense = type(memory) in _PLAIN and memory.layout is torch.strided
    if (is_dense or type(memory) is torch.UntypedStorage) and memory.device.type != "meta":
        with suppress(RuntimeError):  # it has no memory of its own, as under functorch
            memory.data_ptr()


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
        _clear_flag(self)
        return resize(self, *args, **kwargs)

    return resize_


@functools.cache
def follow_multi_tensor_kernels() -> torch.library.Library:
    """On a GPU, foreach and fused optimizer kernels write through addresses taken for reading.

    So each gets a kernel at `BackendSelect`, the one dispatch key that inference mode and `.data`
    leave on, which clears the flags and passes the call on.
    """
    library = torch.library.Library("aten", "IMPL")
    below = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

    def clearing_flags(op: Any, keys: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors:
            _clear_flag(tensor)
        return op.redispatch(keys & below, tensors, *args, **kwargs)

    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        if qualified.startswith(_MULTI_TENSOR) and name.endswith("_"):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            kernel = functools.partial(clearing_flags, op)
            library.impl(op, kernel, "BackendSelect", with_keyset=True)
    return library


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`_foreach_copy_` without that detour, for targets whose addresses were asked for already."""
    with torch._C._ExcludeDispatchKeyGuard(_DETOUR):
        torch._foreach_copy_(targets, sources)
