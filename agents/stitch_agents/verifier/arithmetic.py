"""Notes what a module computes apart from its types, to tell whether a float64 copy does so too."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stitch_compiler.frontends.origins import is_random
from stitch_runtime import trees

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "__get__"}
_HUGE, _TINY = torch.finfo(torch.float16).max, torch.finfo(torch.float32).tiny
"""Each type has its own `finfo().min` and `tiny`, for masks and clamps that work alike."""
_ROUNDING = 1e-2
"""How far a number that came out of a tensor may differ between types."""


def _draws(name: str) -> bool:
    """Dropout's mask is the same in every type."""
    packet = None if "dropout" in name or "__" in name else getattr(torch.ops.aten, name, None)
    return any(is_random(getattr(packet, each)) for each in (packet.overloads() if packet else ()))


class Arithmetic(TorchFunctionMode):
    def __init__(self) -> None:
        self._functions: list[tuple[str, int]] = []
        self._numbers: list[tuple[float, float]] = []
        """Their arguments and first draws, each with its relative tolerance."""
        self._tolerance = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if name in ("item", "tolist", "numpy", "__float__") and args[0].is_floating_point():
            self._tolerance = _ROUNDING
        elif name not in _CASTS and (tensors := [*trees.tensors_in(result)]):
            given = (n for n in pytree.tree_leaves((args, kwargs)) if isinstance(n, int | float))
            clamped = (min(_HUGE, max(-_HUGE, n)) for n in given)  # a NaN too
            numbers = [(n, self._tolerance) for n in clamped]
            if _draws(name):
                numbers += [(n, _ROUNDING) for n in tensors[0].flatten()[:8].abs().tolist()]
            self._functions.append((name, len(numbers)))
            self._numbers += numbers
        return result

    def is_like(self, other: "Arithmetic") -> bool:
        return self._functions == other._functions and all(
            math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=_TINY)
            for (ours, tolerance), (theirs, _) in zip(self._numbers, other._numbers, strict=True)
        )
