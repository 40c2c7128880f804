"""Runs a built program on torch tensors: it owns the context, the weights and the workspaces."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from stitch_runtime import abi, trees, tuning
from stitch_runtime.errors import StitchError
from stitch_runtime.overlaps import Span, span_of
from stitch_runtime.record import Record
from stitch_runtime.weights import address

MAX_SHAPES = 64
MAX_STREAMS = 8
FEW_STEPS, FEW_BYTES = 12, 32 << 20
"""Preparing so little takes less than the 90 us in which an H200 compares samples and answers."""
MAX_KEPT_BYTES = 64 << 20
"""A larger workspace goes back to PyTorch after each call, so that other programs can use it.
Its address may then change, and a program that needs so much gains little from a graph."""


_C: Any = torch._C
_empty_strided_cuda = _C._dynamo.guards._empty_strided_cuda
_ARGUMENTS = ("input", "output", "state")

Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""A tensor's sizes, strides and type."""


class Layout:
    """The program at one set of sizes. A plain call needs only its arguments, which are quick."""

    def __init__(
        self, context: abi.Context, sizes: Sequence[int], like: list[abi.TensorInfo] | None
    ) -> None:
        """`like` has the arguments at other sizes, unless the whole description must be read."""
        self._context, self.sizes = context, abi.integers(sizes)
        self.runs = 0
        self.workspace_bytes = context.workspace_size(self.sizes)
        self.schedule = [abi.ALL_STEPS]
        """Segments, and the external steps between them, in order."""
        if like is None:
            described = self.description
            external = [(i, i + 1) for i, s in enumerate(described.steps) if s.kind == "external"]
            self.schedule = sorted([*external, *((a, b) for a, b in described.segments)])
            self.arguments = described.declared(*_ARGUMENTS)
        else:
            self.arguments = context.arguments(self.sizes, like)
        self.slots = {info.name: info.slot for info in self.arguments}

    @cached_property
    def description(self) -> abi.Description:
        return self._context.describe(self.sizes)

    @cached_property
    def by_name(self) -> dict[str, abi.TensorInfo]:
        return {tensor.name: tensor for tensor in self.description.tensors}


@dataclass(frozen=True)
class Frame:
    """The memory of one call."""

    layout: Layout
    arguments: list[torch.Tensor]
    weights: list[torch.Tensor]
    prepared: torch.Tensor
    workspace: torch.Tensor
    has_input_copies: bool
    """Whether an input was copied, since it lay otherwise than the program's."""

    def tensor(self, name: str) -> torch.Tensor:
        if name in self.layout.slots:
            return self.arguments[self.layout.slots[name]]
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


def mark_written(tensors: Sequence[torch.Tensor]) -> None:
    """As an in-place operator would, so that autograd refuses what it saved of them earlier."""
    _C._increment_version(tensors)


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
    own = tensor.stride()
    fits = [*own] == info.strides or all(
        size == 1 or given == wanted
        for size, given, wanted in zip(info.shape, own, info.strides, strict=True)
    )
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
        self._on_gpu, self._index = device.type == "cuda", device.index
        self._stream: Callable[[], int] = (
            partial(_C._cuda_getCurrentRawStream, device.index) if self._on_gpu else lambda: 0
        )
        choices = tuning.recall(device) if self._on_gpu else ""
        self.context = abi.Context(library, device.index or 0, flags, choices)
        self.example = self.context.describe()
        if self.example.sizes.keys() != record.sizes.keys():
            raise StitchError("The .cu file and the wrapper name different run-time sizes.")
        self.written = [info.name for info in self.example.declared("state")]
        is_plain = self.context.version > 1 and all(
            s.kind != "external" for s in self.example.steps
        )
        self._arguments = self.example.declared(*_ARGUMENTS) if is_plain else None
        self._layouts: dict[tuple[int, ...], Layout] = {}
        self._workspaces = workspaces
        self._weights: list[torch.Tensor] = []
        self._copies: dict[int, torch.Tensor] = {}
        self.given: list[torch.Tensor] = []
        """The weights as `prepare` last had them."""
        self._addresses = abi.pointers([])
        self._streams: set[int] = set()
        """Those that may be reading the prepared weights."""
        self._is_preparing = False
        """Whether the one such stream may be writing them too."""
        self.weight_spans: list[Span] = []
        self._prepared = self._bytes(self.example.prepared_bytes)

    @property
    def has_weight_copies(self) -> bool:
        return bool(self._copies)

    def _bytes(self, count: int) -> torch.Tensor:
        # A buffer that outlives the call must stay writable after inference mode has ended.
        with torch.inference_mode(False):
            return torch.empty(max(count, 256), dtype=torch.uint8, device=self.device)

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
        if self.written or self._record.updates:
            names = (info.name for info in program.declared("weight"))
            self.weight_spans = [*map(span_of, names, weights)]
        if os.environ.get("STITCH_POISON") == "1":
            _poison(self._prepared)
        self._addresses = abi.pointers([*map(address, self._weights)])
        self.context.prepare(self._addresses, self._prepared.data_ptr(), self._stream())
        if wait:
            torch.cuda.synchronize(self.device)
        read = (program.tensors[index] for step in program.preparations for index in step.reads)
        return {info.slot for info in read if info.role == "weight"} | self._copies.keys()

    def prepare_again(self) -> bool:
        """From the same addresses, on this stream, if that is quicker than looking for a change."""
        program, stream = self.example, self._stream()
        is_small = len(program.preparations) <= FEW_STEPS and program.prepared_bytes <= FEW_BYTES
        has_copies = any(self.given[slot].device == self.device for slot in self._copies)
        if has_copies or not is_small or self.capturing():
            return False
        if self._streams - {stream}:
            torch.cuda.synchronize(self.device)
        self.context.prepare(self._addresses, self._prepared.data_ptr(), stream)
        self._streams, self._is_preparing = {stream}, True
        return True

    def enter_stream(self) -> int:
        """The current one, on which the prepared weights may then be read."""
        stream = self._stream()
        if stream not in self._streams and not self.capturing():
            if self._is_preparing:
                torch.cuda.synchronize(self.device)
            self._streams.add(stream)
            self._is_preparing = False
        return stream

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
            layout = Layout(self.context, key, self._arguments)
            if len(self._layouts) >= MAX_SHAPES:
                del self._layouts[next(iter(self._layouts))]
        self._layouts[key] = layout
        return layout

    def _workspace(self, stream: int, count: int) -> torch.Tensor:
        if count > MAX_KEPT_BYTES or self.capturing():  # the caller's graph then owns it
            return self._bytes(count)
        workspace = self._workspaces.pop(stream, None)
        if workspace is None or workspace.numel() < count:
            # Sizes that have grown once, as a cache's do, will grow again.
            room = 0 if workspace is None else count // 8
            del workspace
            workspace = self._bytes(count + room // 256 * 256)
            if len(self._workspaces) >= MAX_STREAMS:
                del self._workspaces[next(iter(self._workspaces))]
        self._workspaces[stream] = workspace
        return workspace

    def tune(self, sizes: Mapping[str, int]) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()
            tuning.remember(self.device, self.context.tune(self._layout(sizes).sizes))

    def run(
        self,
        inputs: Mapping[str, torch.Tensor],
        sizes: Mapping[str, int],
        observer: Observer | None = None,
    ) -> Frame:
        """Enqueue the whole program. An `observer` is called after each step."""
        layout, stream = self._layout(sizes), self.enter_stream()
        layout.runs += 1
        arguments = [
            _allocate(info, self.device)
            if info.role == "output"
            else _conform(inputs[info.name], info)
            for info in layout.arguments
        ]
        copies = {
            info.name: tensor
            for info, tensor in zip(layout.arguments, arguments, strict=True)
            if info.role != "output" and tensor is not inputs[info.name]
        }
        workspace = self._workspace(stream, layout.workspace_bytes)
        frame = Frame(layout, arguments, self._weights, self._prepared, workspace, bool(copies))
        if os.environ.get("STITCH_POISON") == "1":
            outputs = (arguments[info.slot] for info in layout.arguments if info.role == "output")
            for tensor in (workspace, *outputs):
                _poison(tensor)

        if 0 in sizes.values():  # the record allows that only where every result is empty
            return frame
        addresses = abi.pointers([tensor.data_ptr() for tensor in arguments])
        mark_written([inputs[name] for name in self.written])
        if observer is None and layout.schedule == [abi.ALL_STEPS]:
            self.context.run(layout.sizes, addresses, workspace.data_ptr(), abi.ALL_STEPS, stream)
        else:
            self._run_in_parts(frame, addresses, sizes, observer)
        for name in copies.keys() & self.written:
            inputs[name].copy_(copies[name])
        return frame

    def _run_in_parts(
        self, frame: Frame, addresses: Any, sizes: Mapping[str, int], observer: Observer | None
    ) -> None:
        layout, workspace, stream = frame.layout, frame.workspace.data_ptr(), self._stream()
        steps = layout.description.steps
        for span in [(i, i + 1) for i in range(len(steps))] if observer else layout.schedule:
            step = steps[span[0]]
            if step.kind == "external":
                self._run_in_torch(step, frame, sizes)
            else:
                self.context.run(layout.sizes, addresses, workspace, span, stream)
            if observer:
                observer(frame, step)

    def place(self, layout: Layout) -> tuple[torch.Tensor, int] | None:
        """The workspace and the stream. None while a graph is being captured."""
        stream, count = self._stream(), layout.workspace_bytes
        if stream and self.capturing():  # the default stream cannot be captured
            return None
        if stream not in self._streams:
            self.enter_stream()
        kept = self._workspaces.get(stream)
        if kept is None or kept.numel() < count:
            return self._workspace(stream, count), stream
        return kept, stream

    def allocate(self, forms: Sequence[Form]) -> Iterable[torch.Tensor]:
        """Past the dispatcher where that can be done, which takes a third of the time."""
        if self._on_gpu and _C._cuda_getDevice() == self._index:
            return starmap(_empty_strided_cuda, forms)
        return [torch.empty_strided(a, b, dtype=dtype, device=self.device) for a, b, dtype in forms]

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
