"""Finds what one huge input reaches, so that the other outputs are judged by their own size.

Beside a result of 1e20, any error in its neighbours vanishes from the L2 norm.
"""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stitch_agents.verifier.compare import UNSTABLE
from stitch_agents.verifier.expectation import Expectation
from stitch_agents.verifier.observation import shares_memory
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_agents.verifier.trials import Trial
from stitch_runtime.subclasses import is_wrapper, plain_tensors

_FEATURE_AXES = {
    "linear": (-1, 1),
    **dict.fromkeys(("matmul", "__matmul__", "mm"), (-1, 0)),
    **{f"conv{n}d": (-n - 1, 1) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": (-n - 1, 0) for n in (1, 2, 3)},
}
"""The axis that a layer reduces over, in its input and in its weight."""


class _IgnoringNan(TorchFunctionMode):
    """A layer that is given NaN in a few features gets zeros there, in its weights too."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._weights = plain_tensors(module.named_parameters())
        self.has_zeroed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        axes = _FEATURE_AXES.get(getattr(func, "__name__", ""))
        is_plain = len(args) > 1 and not is_wrapper(args[1])
        if axes and is_plain and args[1].ndim > 1 and shares_memory(args[1], self._weights):
            x, weight = args[0].movedim(axes[0], 0), args[1].movedim(axes[1], 0)
            is_nan = x.isnan().reshape(len(x), -1).any(1)
            if len(x) == len(weight) and 0 < 2 * int(is_nan.sum()) <= len(x):
                self.has_zeroed |= bool(weight[is_nan].any())
                weight[is_nan] = 0
                args = (args[0].nan_to_num(0), *args[1:])
        return func(*args, **(kwargs or {}))


def zero_weights(reference: Reference, trial: Trial, marked: Tensors) -> bool:
    """Make the first layers ignore the column that is NaN here. False if no weight changed."""
    with _IgnoringNan(reference.module) as mode, suppress(Exception):  # it may refuse a NaN
        reference.pytorch([marked], 0, plain=True)
    reference.version = (reference.version, trial.name)  # the same weights lose the same columns
    return bool(mode.has_zeroed)


def unreached(
    reference: Reference, trial: Trial, marked: list[Tensors], seed: int
) -> list[Tensors]:
    """Masks of the results that stay finite when the outlier is a NaN, as it is in `marked`."""
    with _IgnoringNan(reference.module) if trial.has_zero_weights else nullcontext():
        results = reference.pytorch(marked, seed, plain=True)
    return [
        {
            name: t.isfinite()
            for name, t in seen.items()
            if t.is_floating_point() and t.isfinite().any()
        }
        for seen in results
    ]


def where_pytorch_is_accurate(expected: Expectation) -> Expectation:
    """Without the items in which PyTorch loses even one element to the outlier."""
    telling = {item: each for item, each in expected.tolerances.items() if each.is_telling}
    own = expected.distances((item for item in telling if not item.is_unreached), expected.pytorch)
    tolerances = {k: t for k, t in telling.items() if k.is_unreached or own[k].peak <= UNSTABLE}
    return replace(expected, tolerances=tolerances)
