"""Reads what a user's functions return as example inputs."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from stitch_compiler.frontends.export import Call

Made = tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]


def as_made(item: object) -> Made | None:
    match item:
        case (torch.nn.Module() as module, tuple() | list() as args):
            return module, tuple(args), {}
        case (torch.nn.Module() as module, tuple() | list() as args, dict() as kwargs):
            return module, tuple(args), kwargs
    return None


def place_of(function: Any) -> tuple[str, int] | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None


def as_arguments(given: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """From what `get_inputs` or `get_init_inputs` returned."""
    if isinstance(given, Mapping):
        return (), dict(given)
    if not isinstance(given, Iterable):
        raise TypeError(f"it must return a list of arguments, and not {given!r}")
    return (given,) if isinstance(given, torch.Tensor) else tuple(given), {}


def why_unusable(call: Call) -> str | None:
    for name, tensor in call.tensors.items():
        if tensor.layout != torch.strided or tensor.is_nested:
            return f"{name} is sparse or nested, and only dense tensors are supported"
        if tensor.is_meta and torch.get_default_device().type != "meta":
            return f"{name} is on the meta device, and the checks need its values"
    if call.tensors and not any(tensor.numel() for tensor in call.tensors.values()):
        return "they are empty, and the checks need values"
    return None
