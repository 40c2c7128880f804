"""Messages that carry tensors, as raw bytes after the JSON or through shared GPU memory."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from stitch_agents.jobs.workers.channel import Channel, ChannelError
from stitch_agents.verifier.transport import gpu_buffer

CHUNK = 1 << 24
LARGE = 1 << 25
"""Bytes from which tensors on a GPU stay there."""

Tensors = dict[str, torch.Tensor]


def _chunks(tensor: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor, memoryview]]:
    """Each piece of the tensor's bytes, and a host buffer for it, as a tensor and as memory."""
    if tensor.numel():
        data = tensor.view(-1).view(torch.uint8)
        buffer = bytearray(min(CHUNK, data.numel()))
        on_host = torch.frombuffer(buffer, dtype=torch.uint8)
        for piece in data.split(CHUNK):
            yield piece, on_host[: piece.numel()], memoryview(buffer)[: piece.numel()]


def _is_large(tensors: Mapping[str, torch.Tensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors.values() if tensor.is_cuda) >= LARGE


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1])


def _loads(tensors: Iterable[torch.Tensor]) -> Iterator[list[tuple[torch.Tensor, int]]]:
    """Pieces of the tensors' bytes that fill the shared memory, each with its place there."""
    load: list[tuple[torch.Tensor, int]] = []
    used = 0
    for tensor in filter(torch.numel, tensors):
        for piece in _flat(tensor).cuda().view(torch.uint8).split(gpu_buffer.BYTES):
            if used + len(piece) > gpu_buffer.BYTES:
                yield load
                load, used = [], 0
            load.append((piece, used))
            used += len(piece)
    yield load


def _send_on_gpu(channel: Channel, tensors: Iterable[torch.Tensor], address: int) -> None:
    for load in _loads(tensors):
        if not all(gpu_buffer.copy(address + at, p.data_ptr(), len(p)) for p, at in load):
            raise ChannelError("a copy on the GPU failed")
        channel.send({})
        channel.receive()
    channel.receive()  # it has let go of the memory


def _receive_on_gpu(channel: Channel, tensors: Iterable[torch.Tensor], handle: str) -> bool:
    with gpu_buffer.opening(handle) as address:
        channel.send({"opened": address is not None})
        if address is None:
            return False
        for load in _loads(tensors):
            channel.receive()
            if not all(gpu_buffer.copy(p.data_ptr(), address + at, len(p)) for p, at in load):
                raise ChannelError("a copy on the GPU failed")
            channel.send({})
    channel.send({})
    return True


def send(
    channel: Channel, message: dict[str, Any], tensors: Mapping[str, torch.Tensor] | None = None
) -> None:
    tensors = tensors or {}
    kinds = {name: [str(t.dtype).split(".")[1], list(t.shape)] for name, t in tensors.items()}
    with (
        gpu_buffer.offering() if _is_large(tensors) else nullcontext((0, None)) as (address, handle)
    ):
        channel.send({**message, "tensors": kinds, "staging": handle})
        if handle and channel.receive().get("opened"):
            return _send_on_gpu(channel, tensors.values(), address)
    for tensor in tensors.values():
        for piece, buffer, memory in _chunks(_flat(tensor)):
            buffer.copy_(piece)
            channel.write(memory)
    return None


def receive(channel: Channel, device: torch.device) -> tuple[dict[str, Any], Tensors]:
    message = channel.receive()
    try:
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            for name, (dtype, shape) in message.pop("tensors").items()
        }
        if handle := message.pop("staging", None):
            if device.type != "cuda":
                channel.send({"opened": False})
            elif _receive_on_gpu(channel, tensors.values(), handle):
                return message, tensors
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ChannelError("a message was malformed") from error
    for tensor in tensors.values():
        for piece, buffer, memory in _chunks(tensor):
            channel.read_into(memory)
            piece.copy_(buffer)
    return message, tensors
