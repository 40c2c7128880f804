"""Keeps a recurrent layer as one operator while tracing.

PyTorch finds such a layer's shapes by stepping through time, which takes most of a minute for a
long sequence and fixes its length.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_FUNCTIONS: dict[str, Any] = {
    "tanh": torch.rnn_tanh,
    "relu": torch.rnn_relu,
    "gru": torch.gru,
    "lstm": torch.lstm,
}
_CELLS = {function: cell for cell, function in _FUNCTIONS.items()}


@torch.library.custom_op("stitch::recurrent", mutates_args=())
def recurrent(
    cell: str,
    x: torch.Tensor,
    first_h: torch.Tensor,
    first_c: torch.Tensor | None,
    weights: Sequence[torch.Tensor],
    has_bias: bool,
    layers: int,
    batch_first: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The outputs, the last hidden state, and the last cell state or else the hidden one again."""
    state = (
        first_h.contiguous() if first_c is None else (first_h.contiguous(), first_c.contiguous())
    )
    settings = (has_bias, layers, 0.0, False, len(first_h) > layers, batch_first)
    out, *last = _FUNCTIONS[cell](x, state, weights, *settings)
    return out, last[0], last[-1].clone()


@recurrent.register_fake
def _shapes(cell: str, x: torch.Tensor, h: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    *_, layers, batch_first = rest
    torch._check(h.shape[1] == x.shape[not batch_first])
    time_first = x.transpose(0, 1) if batch_first else x
    out = x.new_empty((*time_first.shape[:2], h.shape[0] // layers * h.shape[2]))
    return out.transpose(0, 1) if batch_first else out, h.new_empty(h.shape), h.new_empty(h.shape)


class _Whole(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CELLS and not kwargs and not isinstance(args[3], list):  # a list if packed
            x, state, weights, has_bias, layers, dropout, training, _, batch_first = args
            h, c = state if func is torch.lstm else (state, None)
            is_plain = (c is None or c.shape[2] == h.shape[2]) and not (dropout and training)
            if (
                is_plain
                and x.dtype != torch.float64
                and not torch.is_autocast_enabled(x.device.type)
            ):
                results = recurrent(_CELLS[func], x, h, c, weights, has_bias, layers, batch_first)
                return results[: 2 if c is None else 3]
        return func(*args, **(kwargs or {}))


@contextmanager
def keeping_layers_whole(module: torch.nn.Module) -> Iterator[None]:
    if not any(isinstance(part, torch.nn.RNNBase) for part in module.modules()):
        yield
        return
    with _Whole(), mock.patch.object(torch.nn.RNNBase, "flatten_parameters"):
        yield
