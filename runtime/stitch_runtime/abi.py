"""The C interface of `include/abi.h`, from Python."""

import ctypes
import json
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

from stitch_runtime.errors import StitchError

VERSION = 2
ALL_STEPS = (0, -1)
TF32_CONV, TF32_MATMUL, NO_GRAPHS = 1, 2, 4


class TensorInfo(NamedTuple):
    name: str
    role: Literal["input", "output", "state", "weight", "prepared", "temp"]
    dtype: str
    shape: list[int]
    strides: list[int]
    base: int
    slot: int
    offset: int


@dataclass(frozen=True)
class StepInfo:
    id: str
    source: str
    kind: Literal["kernel", "library", "external"]
    reads: list[int]
    writes: list[int]


@dataclass(frozen=True)
class Description:
    sizes: dict[str, int]
    tensors: list[TensorInfo]
    preparations: list[StepInfo]
    steps: list[StepInfo]
    segments: list[list[int]]
    workspace_bytes: int
    prepared_bytes: int

    def declared(self, *roles: str) -> list[TensorInfo]:
        """The tensors of these roles that own their memory, in slot order."""
        return [t for i, t in enumerate(self.tensors) if t.role in roles and t.base == i]


@cache
def _open(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    if (version := library.stitch_abi_version()) > VERSION:
        raise StitchError(f"The program has ABI version {version}. Upgrade stitch-ls to run it.")
    for name, result, parameters in (
        ("create", c_void_p, [c_int, c_uint, c_char_p]),
        ("destroy", None, [c_void_p]),
        ("last_error", c_char_p, [c_void_p]),
        ("describe", c_char_p, [c_void_p, c_void_p]),
        ("workspace_size", c_int, [c_void_p] * 3),
        *[("argument_shapes", c_int, [c_void_p] * 3 + [c_size_t])] * (version > 1),
        ("prepare", c_int, [c_void_p] * 4),
        ("run", c_int, [c_void_p] * 4 + [c_int, c_int, c_void_p]),
        ("tune", c_char_p, [c_void_p, c_void_p]),
    ):
        function = getattr(library, f"stitch_{name}")
        function.restype, function.argtypes = result, parameters
    return library


def pointers(addresses: Sequence[int]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(addresses))(*addresses)


def integers(values: Sequence[int]) -> ctypes.Array[c_int64]:
    return (c_int64 * len(values))(*values)


class Context:
    """Calls must not overlap."""

    def __init__(self, library: Path, device: int = 0, flags: int = 0, choices: str = "") -> None:
        self._library = _open(library)
        self._untyped_run = self._library["stitch_run"]
        self.version: int = self._library.stitch_abi_version()
        self._handle = self._library.stitch_create(device, flags, choices.encode())
        # At exit CUDA may be gone already, and the system frees everything anyway.
        weakref.finalize(self, self._library.stitch_destroy, self._handle).atexit = False

    def failure(self) -> StitchError:
        return StitchError(self._library.stitch_last_error(self._handle).decode(errors="replace"))

    def _text(self, reply: bytes | None) -> str:
        if reply is None:
            raise self.failure()
        return reply.decode(errors="replace")

    def describe(self, sizes: ctypes.Array[c_int64] | None = None) -> Description:
        data = json.loads(self._text(self._library.stitch_describe(self._handle, sizes)))
        return Description(
            {size["name"]: size["value"] for size in data["sizes"]},
            [TensorInfo(**tensor) for tensor in data["tensors"]],
            [StepInfo(**step) for step in data["preparations"]],
            [StepInfo(**step) for step in data["steps"]],
            data["segments"],
            data["workspace_bytes"],
            data["prepared_bytes"],
        )

    def workspace_size(self, sizes: ctypes.Array[c_int64]) -> int:
        size = c_size_t()
        if self._library.stitch_workspace_size(self._handle, sizes, ctypes.byref(size)):
            raise self.failure()
        return size.value

    def arguments(self, sizes: ctypes.Array[c_int64], like: list[TensorInfo]) -> list[TensorInfo]:
        """At these sizes. `like` has them at any others. It needs version 2."""
        numbers = (c_int64 * sum(2 * len(info.shape) for info in like))()
        if self._library.stitch_argument_shapes(self._handle, sizes, numbers, len(numbers)):
            raise self.failure()
        found, values, end = [], numbers[:], 0
        for name, role, dtype, shape, _, base, slot, offset in like:
            start, middle, end = end, end + len(shape), end + 2 * len(shape)
            layout = values[start:middle], values[middle:end]
            found.append(TensorInfo(name, role, dtype, *layout, base, slot, offset))
        return found

    def prepare(self, weights: ctypes.Array[c_void_p], prepared: int, stream: int) -> None:
        if self._library.stitch_prepare(self._handle, weights, prepared, stream):
            raise self.failure()

    def run(
        self,
        sizes: ctypes.Array[c_int64],
        arguments: ctypes.Array[c_void_p],
        workspace: int,
        steps: Sequence[int],
        stream: int,
    ) -> None:
        """Enqueue the steps from `steps[0]` up to `steps[1]`."""
        if self._library.stitch_run(self._handle, sizes, arguments, workspace, *steps, stream):
            raise self.failure()

    def bound_run(
        self,
        sizes: ctypes.Array[c_int64],
        arguments: bytes,
        workspace: int,
        steps: Sequence[int],
        stream: int,
    ) -> Callable[[], int]:
        """As `run`, with its arguments converted once. Where it gives not 0, see `failure`."""
        pointer = c_void_p.from_param
        given = pointer(self._handle), ctypes.byref(sizes), arguments, pointer(workspace)
        return partial(self._untyped_run, *given, *steps, pointer(stream))

    def tune(self, sizes: ctypes.Array[c_int64]) -> str:
        return self._text(self._library.stitch_tune(self._handle, sizes))
