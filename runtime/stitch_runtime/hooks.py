"""The forward hooks that can be compiled: those of `weight_norm`, `spectral_norm` and pruning.

Each sets one attribute from other weights before every call, and does nothing else.
"""

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from stitch_runtime import baked

KEY = "_forward_pre_hooks"
"""Among a module's values in the record."""
_TARGETS = {
    WeightNorm.__call__: "name",
    SpectralNorm.__call__: "name",
    BasePruningMethod.__call__: "_tensor_name",
}


def derived_weights(module: torch.nn.Module) -> list[str]:
    """The attribute that each such hook sets."""
    return [
        getattr(hook, target)
        for hook in module._forward_pre_hooks.values()
        if (target := _TARGETS.get(type(hook).__call__))
    ]


def describe(module: torch.nn.Module) -> str:
    """Equal for two modules whose hooks before `forward` do the same."""
    return ", ".join(
        baked.describe(hook)
        + baked.describe({k: v for k, v in getattr(hook, "__dict__", {}).items() if v is not None})
        for hook in module._forward_pre_hooks.values()
    )
