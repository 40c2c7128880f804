"""Initialises large weights on the GPU, which is ten times faster even with the copy back.

A module that is bound for the GPU needs that copy only of the weights that its constructor reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stitch_runtime import trees

LARGE = 1 << 19
_DRAWS = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)


def _memory(tensor: torch.Tensor) -> int | None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain and tensor.is_cpu else None


def _is_lone_parameter(tensor: torch.Tensor) -> bool:
    """Whether no other tensor shows its memory. The second holder is `storage` itself."""
    if type(tensor) is not torch.nn.Parameter:
        return False
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2 and storage.nbytes() == tensor.nbytes


class _Owed(NamedTuple):
    """A parameter that has not been given its values yet."""

    parameter: torch.Tensor
    values: torch.Tensor
    memory: torch.UntypedStorage
    """Held, so that no other tensor gets its address."""


class Drawing(TorchDispatchMode):
    def __init__(self, device: str, *, stays: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._stays = device, stays
        self._owed: dict[int | None, _Owed] = {}
        """By the address of that memory."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_draw = func in _DRAWS and args[0].is_cpu and args[0].numel() >= LARGE
        if is_draw and not any(kwargs.values()):
            drawn = func(torch.empty_like(args[0], device=self._device), *args[1:])
            if self._stays and _is_lone_parameter(args[0]):
                self._owed[_memory(args[0])] = _Owed(args[0], drawn, args[0].untyped_storage())
                return args[0]
            func, args, kwargs = torch.Tensor.copy_, (args[0], drawn), {}
        for tensor in trees.tensors_in((args, kwargs)) if self._owed else ():
            if owed := self._owed.pop(_memory(tensor), None):
                owed.parameter.detach().copy_(owed.values)
        return func(*args, **kwargs)

    def hand_over(self) -> None:
        """Once the mode has been left."""
        for memory, owed in self._owed.items():
            if _memory(owed.parameter) == memory:
                owed.parameter.data = owed.values


@contextmanager
def drawing_on_gpu(*, stays: bool = False) -> Iterator[None]:
    """With `stays`, some parameters end up on the GPU."""
    if not torch.cuda.is_available():
        yield
        return
    with (mode := Drawing("cuda", stays=stays)):
        yield
    mode.hand_over()
