"""Whether `contiguous()`, `reshape()`, `to()` and their like copy, as strides and devices decide.

It shows only when a later in-place write reaches, or misses, the other tensor. A program for which
it does takes one truth value for each such call, so it is right for every layout of its arguments.
The calls are told apart by their order in `forward`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_RESHAPES = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}
_MOVES = {"cpu", "cuda", "type_as"}
_PLACES = (torch.memory_format, torch.device, str, torch.Tensor)


def memory(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, fake ones too."""
    return int(tensor.untyped_storage()._cdata)


def flag_name(call: int) -> str:
    """Of the program's input that says whether this call returns an alias."""
    return f"aliased:{call}"


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "").partition(".")[0]


def viewed_or_copied(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], result: object
) -> torch.Tensor | None:
    """The call's operand, if the result is an alias of it for some layouts and else a copy."""
    source = next(iter((*args, *kwargs.values())), None)
    if not (isinstance(source, torch.Tensor) and isinstance(result, torch.Tensor)):
        return None
    name = name_of(function)
    converts = name in ("to", "type", "as_tensor", "asarray", "float", "double", "half", "bfloat16")
    places = converts and any(isinstance(given, _PLACES) for given in (*args[1:], *kwargs.values()))
    may_alias = name in _RESHAPES or name in _MOVES or places
    return source if may_alias and source.dtype == result.dtype else None
