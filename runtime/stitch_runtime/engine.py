"""Runs a built program on torch tensors: it owns the context, the weights and the workspaces."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from stitch_runtime import abi, trees, tuning
from stitch_runtime.errors import StitchError
from stitch_runtime.record import Record
from stitch_runtime.weights import address

MAX_SHAPES = 64
MAX_STREAMS = 8


@dataclass(frozen=True)
class Layout:
    """The program at one set of sizes."""

    description: abi.Description
    sizes: ctypes.Array[ctypes.c_int64]
    arguments: list[abi.TensorInfo]
    by_name: dict[str, abi.TensorInfo]
    schedule: list[tuple[int, int]]
    """Segments, and the external steps between them, in order."""


@dataclass(frozen=True)
class Frame:
    """The memory of one call."""

    layout: Layout
    arguments: list[torch.Tensor]
    weights: list[torch.Tensor]
    prepared: torch.Tensor
    workspace: torch.Tensor
    has_copies: bool
    """Whether an input or a weight was copied, since it lay otherwise than the program's."""

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self.layout.by_name:
            raise StitchError(f"The wrapper needs a tensor {name!r}, which the .cu file lacks.")
        return self.view(self.layout.by_name[name])

    def view(self, info: abi.TensorInfo) -> torch.Tensor:
        dtype = getattr(torch, info.dtype)
        if info.role in ("temp", "prepared"):
            memory = (self.workspace if info.role == "temp" else self.prepared).view(dtype)
        else:
            memory = (self.weights if info.role == "weight" else self.arguments)[info.slot]
            if info is self.layout.description.tensors[info.base]:
                return memory
        start = int(memory.storage_offset()) + info.offset // dtype.itemsize
        return memory.as_strided(info.shape, info.strides, start)


Observer = Callable[[Frame, abi.StepInfo], None]
Repeater = Callable[[Sequence[torch.Tensor]], Frame | None]


def _allocate(info: abi.TensorInfo, device: torch.device) -> torch.Tensor:
    dtype = getattr(torch, info.dtype)
    return torch.empty_strided(info.shape, info.strides, dtype=dtype, device=device)


def _fits(tensor: torch.Tensor, info: abi.TensorInfo) -> bool:
    """Whether the tensor's strides and alignment are the program's."""
    if list(tensor.shape) != info.shape or tensor.dtype is not getattr(torch, info.dtype):
        raise StitchError(
            f"{info.name} is {tensor.dtype} {list(tensor.shape)}, "
            f"but the .cu file declares {info.dtype} {info.shape}."
        )
    strides = zip(info.shape, tensor.stride(), info.strides, strict=True)
    fits = all(size == 1 or given == wanted for size, given, wanted in strides)
    return fits and address(tensor) % 16 == 0 and not (tensor.is_neg() or tensor.is_conj())


def _conform(tensor: torch.Tensor, info: abi.TensorInfo) -> torch.Tensor:
    return tensor if _fits(tensor, info) else _allocate(info, tensor.device).copy_(tensor)


def _poison(tensor: torch.Tensor) -> None:
    """Set every bit, which makes each float a NaN."""
    torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(
        255
    )


class Workspaces(dict[int, torch.Tensor]):
    """By stream, the most recently used last."""


class Engine:
    """Calls must not overlap, with each other or with those of engines that share `workspaces`."""

    def __init__(
        self,
        library: Path,
        record: Record,
        device: torch.device,
        flags: int,
        workspaces: Workspaces,
    ) -> None:
        self.device, self.flags = device, flags
        self._record = record
        self._on_gpu = device.type == "cuda"
        choices = tuning.recall(device) if self._on_gpu else ""
        self._context = abi.Context(library, device.index or 0, flags, choices)
        self.example = self._context.describe()
        if self.example.sizes.keys() != record.sizes.keys():
            raise StitchError("The .cu file and the wrapper name different run-time sizes.")
        self._layouts: dict[tuple[int, ...], Layout] = {}
        self._workspaces = workspaces
        self._weights: list[torch.Tensor] = []
        self._copies: dict[int, torch.Tensor] = {}
        self.given: list[torch.Tensor] = []
        """The weights as `prepare` last had them."""
        self._prepared = self._bytes(self.example.prepared_bytes)

    def _bytes(self, count: int) -> torch.Tensor:
        # A buffer that outlives the call must stay writable after inference mode has ended.
        with torch.inference_mode(False):
            return torch.empty(max(count, 256), dtype=torch.uint8, device=self.device)

    def _stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.device.index) if self._on_gpu else 0

    def capturing(self) -> bool:
        return self._on_gpu and torch._C._cuda_isCurrentStreamCapturing()

    def prepare(self, weights: list[torch.Tensor]) -> set[int]:
        """Returns the slots of the weights that were copied, as they are or in another form."""
        # Other streams may be reading the old values, and will read the new ones.
        wait = self._on_gpu and not self.capturing()
        if wait:
            torch.cuda.synchronize(self.device)
        self.given, program = weights, self.example
        declared = zip(weights, program.declared("weight"), strict=True)
        self._weights = [self._hold(weight.detach(), info) for weight, info in declared]
        if os.environ.get("STITCH_POISON") == "1":
            _poison(self._prepared)
        addresses = list(map(address, self._weights))
        self._context.prepare(addresses, self._prepared.data_ptr(), self._stream())
        if wait:
            torch.cuda.synchronize(self.device)
        read = (program.tensors[index] for step in program.preparations for index in step.reads)
        return {info.slot for info in read if info.role == "weight"} | self._copies.keys()

    def _hold(self, weight: torch.Tensor, info: abi.TensorInfo) -> torch.Tensor:
        """The weight itself, or a copy at an address that a graph of the caller's can rely on.

        Holding the memory also means that a weight which moves cannot land on its old address.
        """
        if weight.device == self.device and _fits(weight, info):
            self._copies.pop(info.slot, None)
            return weight
        if info.slot not in self._copies:
            with torch.inference_mode(False):
                self._copies[info.slot] = _allocate(info, self.device)
        return self._copies[info.slot].copy_(weight)

    def _layout(self, sizes: Mapping[str, int]) -> Layout:
        key = tuple(sizes[name] for name in self.example.sizes)
        layout = self._layouts.pop(key, None)
        if layout is None:
            described = self._context.describe(abi.integers(key))
            external = [(i, i + 1) for i, s in enumerate(described.steps) if s.kind == "external"]
            layout = Layout(
                described,
                abi.integers(key),
                described.declared("input", "output"),
                {tensor.name: tensor for tensor in described.tensors},
                sorted([*external, *((first, last) for first, last in described.segments)]),
            )
            if len(self._layouts) >= MAX_SHAPES:
                del self._layouts[next(iter(self._layouts))]
        self._layouts[key] = layout
        return layout

    def _workspace(self, stream: int, count: int) -> torch.Tensor:
        if self.capturing():  # the caller's graph then owns it
            return self._bytes(count)
        workspace = self._workspaces.pop(stream, None)
        if workspace is None or workspace.numel() < count:
            del workspace
            workspace = self._bytes(count)
            if len(self._workspaces) >= MAX_STREAMS:
                del self._workspaces[next(iter(self._workspaces))]
        self._workspaces[stream] = workspace
        return workspace

    def tune(self, sizes: Mapping[str, int]) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()
            tuning.remember(self.device, self._context.tune(self._layout(sizes).sizes))

    def run(
        self,
        inputs: Mapping[str, torch.Tensor],
        sizes: Mapping[str, int],
        observer: Observer | None = None,
    ) -> Frame:
        """Enqueue the whole program. An `observer` is called after each step."""
        layout, stream = self._layout(sizes), self._stream()
        arguments = [
            _conform(inputs[info.name], info)
            if info.role == "input"
            else _allocate(info, self.device)
            for info in layout.arguments
        ]
        workspace = self._workspace(stream, layout.description.workspace_bytes)
        has_copies = bool(self._copies) or any(
            info.role == "input" and tensor is not inputs[info.name]
            for info, tensor in zip(layout.arguments, arguments, strict=True)
        )
        frame = Frame(layout, arguments, self._weights, self._prepared, workspace, has_copies)
        if os.environ.get("STITCH_POISON") == "1":
            for tensor in (workspace, *map(frame.view, layout.description.declared("output"))):
                _poison(tensor)

        if 0 in sizes.values():  # the record allows that only where every result is empty
            return frame
        addresses = abi.pointers([tensor.data_ptr() for tensor in arguments])
        steps = layout.description.steps
        for span in [(i, i + 1) for i in range(len(steps))] if observer else layout.schedule:
            step = steps[span[0]]
            if step.kind == "external":
                self._run_in_torch(step, frame, sizes)
            else:
                self._context.run(layout.sizes, addresses, workspace.data_ptr(), span, stream)
            if observer:
                observer(frame, step)
        return frame

    def repeater(self, like: Frame, given: Sequence[torch.Tensor]) -> Repeater | None:
        """The least that it takes to run again on tensors laid out as `given` were."""
        layout, places = like.layout, {id(tensor): n for n, tensor in enumerate(given)}
        sources = [
            places.get(id(tensor))
            if info.role == "input"
            else (info.shape, info.strides, tensor.dtype)
            for info, tensor in zip(layout.arguments, like.arguments, strict=True)
        ]
        is_plain = None not in sources and len(places) == len(given) and len(layout.schedule) == 1
        if not is_plain or 0 in layout.sizes:
            return None
        span, device, needed = layout.schedule[0], self.device, layout.description.workspace_bytes

        def repeat(tensors: Sequence[torch.Tensor]) -> Frame | None:
            stream = self._stream()
            workspace = self._workspaces.get(stream)
            if workspace is None or workspace.numel() < needed:
                return None
            arguments = [
                tensors[s]
                if isinstance(s, int)
                else torch.empty_strided(s[0], s[1], dtype=s[2], device=device)
                for s in sources
                if s is not None
            ]
            addresses = [tensor.data_ptr() for tensor in arguments]
            if any(start % 16 for start in addresses):
                return None
            self._context.run(
                layout.sizes, abi.pointers(addresses), workspace.data_ptr(), span, stream
            )
            has_copies = bool(self._copies)
            return Frame(layout, arguments, self._weights, self._prepared, workspace, has_copies)

        return repeat

    def _run_in_torch(self, step: abi.StepInfo, frame: Frame, sizes: Mapping[str, int]) -> None:
        call = self._record.fallbacks.get(step.id)
        if call is None:
            raise StitchError(f"The wrapper does not say what the external step {step.id} runs.")
        operator: Any = reduce(getattr, call["operator"].split("."), torch.ops)
        args, kwargs = trees.build((call["args"], call["kwargs"]), frame.tensor, sizes, self.device)
        with torch._C._DisableAutocast():  # its casts are steps of their own
            results = operator(*args, **kwargs)
        if isinstance(results, torch.Tensor):
            results = [results]
        for name, result in zip(call["results"], results, strict=True):
            if name is not None:
                frame.tensor(name).copy_(result)
