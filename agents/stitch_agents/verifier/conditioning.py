"""Gives a module other weights, under which its output really depends on its input.

Default weights hide bugs: biases are zero, BatchNorm is the identity, and a deep network's signal
dies out long before its last layer.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from stitch_agents.verifier.codes import is_real, vary_codes
from stitch_agents.verifier.observation import held_tensors
from stitch_compiler.ir.quantised import CODE_TYPES
from stitch_runtime.subclasses import is_wrapper, plain_tensors

LEVELS = ("calibrated", "perturbed", "centred", "nudged", "nudged anew")
"""Tried in order, until the controls are rejected."""
_NUDGE = 1 / 6
"""Of the usual noise, which makes a pretrained language model chaotic: SmolLM2's error in
bfloat16 goes from 2% to 50%. One nudge in ten still does."""
_GAINS = {"calibrated": 1.5, "centred": 0.12}
"""Of norms: wide enough to reach a ReLU6's ceiling, or so narrow that a softmax is near linear."""


def _noise(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(like.shape, generator=generator, device=generator.device).to(like.device)


def _spread(tensor: torch.Tensor) -> float:
    finite = tensor.detach().float().nan_to_num(0, 0, 0)
    return float(finite.square().mean().sqrt()) if tensor.numel() else 0


def _loadable_buffers(module: nn.Module, state: Collection[str]) -> list[torch.Tensor]:
    """Those that a checkpoint can change, but for running statistics, state and masks."""
    saved = plain_tensors(module.state_dict())
    with_codes = {path.rpartition(".")[0] for path, t in saved.items() if t.dtype in CODE_TYPES}

    def may_be_mask(path: str, buffer: torch.Tensor) -> bool:
        if buffer.squeeze().ndim < 2:
            return False
        kinds = buffer.float().unique().numel()
        return kinds == 2 or (kinds == 1 and path.rpartition(".")[0] not in with_codes)

    return [
        buffer
        for path, buffer in plain_tensors(module.named_buffers()).items()
        if path in saved
        and path not in state
        and not path.endswith(("running_mean", "running_var"))
        and is_real(buffer)
        and not may_be_mask(path, buffer)
    ]


def _perturb(
    module: nn.Module, state: Collection[str], generator: torch.Generator, strength: float
) -> None:
    """Each weight keeps its sign, its zeros among others, and roughly its size."""
    vary_codes(module, set(state), generator, is_gentle=strength < 1)
    for parameter in plain_tensors(module.named_parameters()).values():
        if is_real(parameter) and parameter.numel():
            noise = _noise(parameter, generator)
            if _spread(parameter) == 0:
                parameter.copy_(
                    noise * (0.2 if parameter.ndim < 2 else parameter[0].numel() ** -0.5)
                )
            else:
                parameter.mul_(noise.mul_(0.3 * strength).exp_().to(parameter.dtype))
    for tensor in held_tensors(module, state).values():
        if is_real(tensor) and _spread(tensor) == 0:  # an empty cache would hide its reads
            tensor.copy_(_noise(tensor, generator))
    for buffer in _loadable_buffers(module, state):
        # Shrunk, or raised from zero, so that probabilities and scales stay in their domain.
        share = _noise(buffer, generator).sigmoid_().mul_(0.2 * strength)
        buffer.copy_(buffer * (1 - share) if _spread(buffer) else share)
    for norm in filter(_keeps_statistics, module.modules()):
        mean, variance = _statistics(norm)
        mean.add_(0.2 * strength * variance.sqrt() * _noise(mean, generator))
        variance.mul_(_noise(variance, generator).mul_(0.3 * strength).exp_())


def _keeps_statistics(module: nn.Module) -> bool:
    return all(module._buffers.get(name) is not None for name in ("running_mean", "running_var"))


def _statistics(norm: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return norm.running_mean, norm.running_var


def _is_linear(part: Any) -> bool:
    kinds = nn.Linear | nn.modules.conv._ConvNd
    weight = part._parameters.get("weight")
    return isinstance(part, kinds) and weight is not None and is_real(weight)


def _centre(part: Any) -> None:
    """Take away what all inputs share, which can drown what they do not, or saturate a clamp."""
    axis = 0 if getattr(part, "transposed", False) else 1
    if _is_linear(part) and not is_wrapper(part.weight) and part.weight.shape[axis] > 2:
        part.weight.sub_(part.weight.mean(axis, keepdim=True))
    if part._parameters.get("bias") is not None:
        part.bias.mul_(1e-3)


def _calibrate(
    module: nn.Module, run: Callable[[], object], generator: torch.Generator, gain: float
) -> None:
    """In one pass, scale each layer to unit output and fit each norm to what reaches it."""
    done: set[int] = set()

    def fit(norm: Any, args: tuple[Any, ...]) -> None:
        mean, variance = _statistics(norm)
        x = args[0].float()
        if id(mean) in done or x.ndim < 2 or x.shape[1] != mean.numel() or not x.isfinite().all():
            return
        done.add(id(mean))
        spread, centre = torch.var_mean(x.transpose(0, 1).flatten(1), 1, correction=0)
        # With few samples per channel, the variance of the whole is the safer guess.
        spread += x.var(correction=0) * (0.1 if x[:, 0].numel() >= 32 else 1) + 1e-12
        mean.copy_(centre + 0.1 * spread.sqrt() * _noise(mean, generator))
        variance.copy_(spread)
        weight, bias = norm._parameters.get("weight"), norm._parameters.get("bias")
        if weight is not None and bias is not None:
            # Shifted, so that depth brings no chaos.
            weight.copy_(gain * _noise(weight, generator).mul_(0.3).exp_())
            bias.copy_(weight * (0.7 + 0.3 * _noise(bias, generator)))

    def rescale(layer: Any, _: object, output: object) -> object:
        if id(layer.weight) in done or not isinstance(output, torch.Tensor):
            return output
        done.add(id(layer.weight))
        if not 1e-20 < (spread := _spread(output)) < 1e20:
            return output
        for path, parameter in plain_tensors(layer.named_parameters(recurse=False)).items():
            inner = path.partition(".")[2]  # a quantised weight shrinks with its scales
            if not inner or inner.startswith("scale"):
                parameter.div_(spread)
        return output / spread

    with ExitStack() as hooks:
        # PyTorch's fused encoder would show the hooks nested tensors, or nothing.
        mha = torch.backends.mha
        hooks.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for part in module.modules():
            if _keeps_statistics(part):
                hooks.enter_context(part.register_forward_pre_hook(fit))
            elif _is_linear(part):
                hooks.enter_context(part.register_forward_hook(rescale))
        run()


def condition(
    module: nn.Module, level: str, state: Collection[str], run: Callable[[], object], seed: int
) -> None:
    """Change the module in place. `run` calls it once, on typical inputs."""
    device = next((tensor.device for tensor in module.state_dict().values()), torch.device("cpu"))
    generator = torch.Generator(device).manual_seed(seed + (level == "nudged anew"))
    _perturb(module, state, generator, _NUDGE if level.startswith("nudged") else 1)
    if level == "centred":
        module.apply(_centre)
    if level in _GAINS:
        kept = {path: tensor.clone() for path, tensor in held_tensors(module, state).items()}
        _calibrate(module, run, generator, _GAINS[level])
        for path, tensor in held_tensors(module, kept).items():
            if tensor.shape == kept[path].shape:
                tensor.copy_(kept[path])
