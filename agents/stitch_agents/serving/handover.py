"""Hands a graph's weights and example calls to a worker, which makes copies of its own."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path

import torch

from stitch_agents.verifier.transport import gpu_buffer
from stitch_runtime.errors import StitchError
from stitch_runtime.subclasses import plain_tensors, rewrapped
from stitch_runtime.weights import address

Calls = list[list[torch.Tensor]]
Weights = Mapping[str, torch.Tensor]

COPIES = 12
"""Of the weights, for which there must be room if two jobs are to have them on the GPU at once."""


def has_room(weights: Weights, device: torch.device) -> bool:
    needed = COPIES * _offsets(weights)[-1]
    return device.type != "cuda" or torch.cuda.mem_get_info(device)[0] > needed


def _like(weight: torch.Tensor, device: str) -> torch.Tensor:
    inner = plain_tensors({"": weight})
    made = rewrapped("", weight, lambda path: torch.empty_like(inner[path], device=device))
    return torch.nn.Parameter(made, False) if isinstance(weight, torch.nn.Parameter) else made


def _offsets(weights: Weights) -> list[int]:
    return [0, *accumulate(weight.nbytes for weight in plain_tensors(weights).values())]


def _save(value: object, path: Path) -> None:
    """As `torch.save`, less its checksums, which are nine tenths of its time and never read.

    PyTorch's own switch for them would reach the user's other threads.
    """
    with path.open("wb") as file:
        writer = torch._C.PyTorchFileWriter(file, False, 64)
        torch.serialization._save(value, writer, pickle, pickle.DEFAULT_PROTOCOL, False)
        writer.write_end_of_file()


def _copy_out(places: list[tuple[torch.Tensor, int]]) -> bool:
    """Each weight to its address, laid out as `_like` has it, with few waits for the GPU."""
    odd = ((weight.clone(), to) for weight, to in places if not weight.is_contiguous())
    return gpu_buffer.copy_all(
        (to, address(weight), weight.nbytes) for weight, to in places if weight.is_contiguous()
    ) and all(gpu_buffer.copy(to, dense.data_ptr(), dense.nbytes) for dense, to in odd)


@contextmanager
def offering(weights: Weights, calls: Calls, saved: Path, device: torch.device) -> Iterator[None]:
    """Weights stay on the GPU where they can, which takes milliseconds in place of seconds."""
    tensors = plain_tensors(weights).values()
    is_plain = all(type(weight.data) is torch.Tensor for weight in tensors)
    is_shared = device.type == "cuda" and torch.cuda.device_count() == 1
    with ExitStack() as stack:
        handle, offsets = None, _offsets(weights)
        if weights and is_plain and is_shared and has_room(weights, device):
            torch.cuda.synchronize()  # which gives this thread the context
            start, handle = stack.enter_context(gpu_buffer.offering(offsets[-1]))
            places = zip(tensors, (start + offset for offset in offsets), strict=False)
            handle = handle if handle and _copy_out([*places]) else None
        forms = {path: _like(weight, "meta") for path, weight in weights.items()} if handle else {}
        _save((forms or dict(weights), calls, handle), saved)
        yield


def take(saved: str) -> tuple[Weights, Calls]:
    """In the worker."""
    to_cpu = {f"cuda:{index}": "cpu" for index in range(torch.cuda.device_count())}
    weights, calls, handle = torch.load(saved, to_cpu, mmap=True, weights_only=False)
    if handle:
        weights = {path: _like(form, "cuda") for path, form in weights.items()}
        with gpu_buffer.opening(handle) as start:
            places = zip(plain_tensors(weights).values(), _offsets(weights), strict=False)
            if not start or not gpu_buffer.copy_all(
                (weight.data_ptr(), start + offset, weight.nbytes) for weight, offset in places
            ):
                raise StitchError("This system does not let a worker read the GPU's memory.")
    return weights, calls
