"""Messages that carry tensors, as raw bytes after the JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stitch_agents.workers.channel import Channel, ChannelError

CHUNK = 1 << 24

Tensors = dict[str, torch.Tensor]


def _chunks(tensor: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor, memoryview]]:
    """Each piece of the tensor's bytes, and a host buffer for it, as a tensor and as memory."""
    if tensor.numel():
        data = tensor.view(-1).view(torch.uint8)
        buffer = bytearray(min(CHUNK, data.numel()))
        staging = torch.frombuffer(buffer, dtype=torch.uint8)
        for piece in data.split(CHUNK):
            yield piece, staging[: piece.numel()], memoryview(buffer)[: piece.numel()]


def send(
    channel: Channel, message: dict[str, Any], tensors: Mapping[str, torch.Tensor] | None = None
) -> None:
    tensors = tensors or {}
    kinds = {name: [str(t.dtype).split(".")[1], list(t.shape)] for name, t in tensors.items()}
    channel.send({**message, "tensors": kinds})
    for tensor in tensors.values():
        plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
        for piece, staging, memory in _chunks(plain.as_strided([plain.numel()], [1])):
            staging.copy_(piece)
            channel.write(memory)


def receive(channel: Channel, device: torch.device) -> tuple[dict[str, Any], Tensors]:
    message = channel.receive()
    try:
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            for name, (dtype, shape) in message.pop("tensors").items()
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ChannelError("a message was malformed") from error
    for tensor in tensors.values():
        for piece, staging, memory in _chunks(tensor):
            channel.read_into(memory)
            piece.copy_(staging)
    return message, tensors
