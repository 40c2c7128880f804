"""The forward hooks that can be compiled: those of `weight_norm`, `spectral_norm` and pruning.

Each sets one attribute from other weights before every call, and does nothing else.
"""

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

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


def has_global_hooks() -> bool:
    shared = torch.nn.modules.module
    return bool(shared._global_forward_hooks or shared._global_forward_pre_hooks)


def has_other_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it calls a hook that a program would skip."""
    if module._forward_hooks or has_global_hooks():
        return True
    return len(module._forward_pre_hooks) > len(derived_weights(module))
