"""Tensor subclasses that wrap plain tensors, as torchao's quantised weights do.

The inner tensors are the weights, under paths such as "fc.weight.qdata". The wrapper is Python that
turns each operator into operators on those, and is traced like any other code.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch


def is_wrapper(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(type(value), "__tensor_flatten__")


def plain_tensors(
    named: Mapping[str, object] | Iterable[tuple[str, object]],
) -> dict[str, torch.Tensor]:
    """The tensors among these, with its inner tensors in place of each wrapper."""
    found: dict[str, torch.Tensor] = {}
    entries: Iterable[tuple[str, Any]] = named.items() if isinstance(named, Mapping) else named
    for path, value in entries:
        if is_wrapper(value):
            names = value.__tensor_flatten__()[0]
            found |= plain_tensors((f"{path}.{name}", getattr(value, name)) for name in names)
        elif isinstance(value, torch.Tensor):
            found[path] = value
    return found


def rewrapped(path: str, like: Any, inner: Callable[[str], torch.Tensor]) -> torch.Tensor:
    """A tensor like the one at `path`, made of the plain ones that `inner` gives by path."""
    if not is_wrapper(like):
        return inner(path)
    names, context = like.__tensor_flatten__()
    parts = {name: rewrapped(f"{path}.{name}", getattr(like, name), inner) for name in names}
    made: torch.Tensor = type(like).__tensor_unflatten__(parts, context, like.shape, like.stride())
    return made


def format_of(tensor: Any) -> object:
    """What a wrapper computes with, besides values. Its text is the same in every process."""
    if not is_wrapper(tensor):
        return tensor.dtype, [*tensor.shape]
    names, context = tensor.__tensor_flatten__()
    inner = {name: format_of(getattr(tensor, name)) for name in names}
    return type(tensor), tensor.dtype, [*tensor.shape], context, inner
