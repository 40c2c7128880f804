"""GPU memory that two processes share, through which a large tensor passes in milliseconds.

It is an allocation of its own, since sharing one of PyTorch's would expose its neighbours too.
"""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

BYTES = 1 << 27


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@contextmanager
def offering(count: int = BYTES) -> Iterator[tuple[int, str | None]]:
    """The address of new memory, and the handle that opens it elsewhere, if there can be one."""
    driver, address, handle = _driver(), ctypes.c_uint64(), _Handle()
    if driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(count)):
        yield 0, None
        return
    try:
        has_failed = driver.cuIpcGetMemHandle(ctypes.byref(handle), address)
        yield address.value, None if has_failed else bytes(handle).hex()
    finally:
        driver.cuMemFree_v2(address)


@contextmanager
def opening(handle: str) -> Iterator[int | None]:
    """The address of another process's memory, if this system lets it be shared."""
    driver, address = _driver(), ctypes.c_uint64()
    given = _Handle.from_buffer_copy(bytes.fromhex(handle))
    if driver.cuIpcOpenMemHandle_v2(ctypes.byref(address), given, 1):
        yield None
        return
    try:
        yield address.value
    finally:
        driver.cuIpcCloseMemHandle(address)


def clear(address: int, count: int) -> bool:
    """Whether it worked. New memory can hold what this process has freed."""
    has_failed = _driver().cuMemsetD8_v2(ctypes.c_uint64(address), 0, ctypes.c_size_t(count))
    torch.cuda.synchronize()
    return not has_failed


def copy_all(copies: Iterable[tuple[int, int, int]]) -> bool:
    """Whether each `(to, source, count)` worked. It waits for earlier work, and for itself."""
    torch.cuda.synchronize()
    failures = [
        _driver().cuMemcpyDtoD_v2(*map(ctypes.c_uint64, (to, source)), ctypes.c_size_t(count))
        for to, source, count in copies
    ]
    torch.cuda.synchronize()
    return not any(failures)


def copy(to: int, source: int, count: int) -> bool:
    return copy_all([(to, source, count)])
