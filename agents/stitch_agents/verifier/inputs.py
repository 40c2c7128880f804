"""Makes the tensors of each trial from draws of the example."""

import math
import zlib
from collections.abc import Callable, Sequence

import torch

from stitch_agents.models.under_test import EXAMPLE_SEED
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_agents.verifier.trials import EXAMPLE, Change, Trial, like_example
from stitch_compiler.frontends.export import LARGE_EXAMPLE
from stitch_compiler.frontends.sizes import Axes

LEAST_VALUES = 16
"""In a trial's widest input. Two could both be negative, and so leave a ReLU nothing to show."""


def _is_mask(first: torch.Tensor, second: torch.Tensor) -> bool:
    """A float tensor with a structure that other values would break."""
    flat = first.flatten()[: 1 << 16].cpu()  # a draw for which the GPU had no room is there already
    is_fixed = torch.equal(flat, second.flatten()[: 1 << 16].cpu())
    return not flat.isfinite().all() or flat.unique().numel() <= (
        2 if is_fixed or len(flat) > 8 else 0
    )


def _is_idle_mask(tensor: torch.Tensor) -> bool:
    """All ones, or all False. Integer zeros may be indices, for which a 1 is out of range."""
    if tensor.is_floating_point() or tensor.is_complex() or not tensor.ndim or tensor.shape[-1] < 3:
        return False
    return bool((tensor == 1).all() or (tensor.dtype == torch.bool and not tensor.any()))


def _family(size: str) -> str:
    """Sizes that were one guess, such as `batch` and `batch_2`, change together."""
    return size.partition("_")[0]


def _usual_batch(example: Tensors, axes: Axes, full: int) -> int:
    """Two, or more where a sample is only a few floats."""
    batched = [example[name] for (name, _), size in axes.items() if _family(size) == "batch"]
    if not all(tensor.is_floating_point() and tensor.numel() for tensor in batched):
        return min(full, 2)
    values = max(tensor.numel() for tensor in batched) // full
    return min(full, max(2, math.ceil(LEAST_VALUES / values)))


class Inputs:
    """Only free floats are replaced. Integers and masks stay in their domain."""

    def __init__(
        self,
        example: Tensors,
        draw: Callable[[int], Sequence[Tensors]],
        axes: Axes,
        seed: int,
        device: torch.device,
    ) -> None:
        """`draw` gives the example calls for a seed, and `example` is the one that was captured."""
        self._draw, self._axes, self._device = draw, axes, device
        self._sizes = {_family(size): example[name].shape[d] for (name, d), size in axes.items()}
        self.full_batch = self._sizes.pop("batch", None)
        self.batch = self.full_batch and _usual_batch(example, axes, self.full_batch)
        self._samples = 2 * max(self.batch or 0, 2)
        """Kept of each draw of a large example. It is drawn again for a trial of many more."""
        self._is_large = sum(tensor.nbytes for tensor in example.values()) > LARGE_EXAMPLE
        has_values = not any(tensor.is_meta for tensor in example.values())
        self._first = self._kept(example if has_values else draw(EXAMPLE_SEED)[0])
        self.reseed(seed)
        draws = self._draws
        floats = [name for name, tensor in draws[0].items() if tensor.is_floating_point()]
        masks = [name for name in floats if _is_mask(draws[0][name], draws[1][name])]
        # An example of all ones is no mask if it is the only input.
        self.free = [name for name in floats if name not in masks or len(draws[0]) == 1]
        self._idle_masks = [name for name, tensor in draws[0].items() if _is_idle_mask(tensor)]
        self._is_contiguous = all(tensor.is_contiguous() for tensor in example.values())

    def reseed(self, seed: int) -> None:
        """Draw the example a second time, and make all noise, from this seed."""
        self.seed, first = seed, self._first
        second, *others = map(self._kept, self._draw(seed + 1))
        is_alike = [t.shape for t in first.values()] == [t.shape for t in second.values()]
        self._draws = [first, second if is_alike else first]
        self._seeds = [EXAMPLE_SEED, seed + 1 if is_alike else EXAMPLE_SEED]
        self._others = [call for call in others if call.keys() == first.keys()]

    def suit(self, trial: Trial) -> bool:
        """Whether the trial would change these inputs, within the range of their types."""
        if trial.is_padded:
            return bool(self._idle_masks)
        if trial.layout == "example":
            return not self._is_contiguous
        limits = [torch.finfo(self._first[name].dtype).max for name in self.free]
        return abs(trial.outlier) < min(limits, default=0)

    def _kept(self, draw: Tensors) -> Tensors:
        kept = dict(draw)
        for (name, axis), size in self._axes.items() if self._is_large else ():
            if _family(size) == "batch" and name in kept and kept[name].shape[axis] > self._samples:
                kept[name] = kept[name].narrow(axis, 0, self._samples).clone()
        return kept

    def other_sizes(self, change: Change) -> list[Trial]:
        """Trials at the other examples' sizes, and at fewer and more of each size but the batch."""
        found = [
            Trial(f"example call {n + 2}", change, checks_steps=True, example=n + 1)
            for n in range(len(self._others))
        ]
        for name, usual in self._sizes.items():
            # Repeating positions or masks to make more of them could leave their domain.
            grows = all(
                k in self.free for (k, _), size in self._axes.items() if _family(size) == name
            )
            for size in sorted({1, usual // 2 + 1, usual + grows} - {usual}):
                found.append(
                    Trial(f"{name} {size}", change, may_refuse=True, sizes=((name, size),))
                )
        return found

    def seed_of(self, trial: Trial) -> int:
        return zlib.crc32(f"{self.seed} {trial.name}".encode())

    def make(self, trial: Trial, number: int = 0) -> Tensors:
        """The inputs of a trial's call. Each `number` gives others."""
        seed = self.seed_of(trial) + number
        generator = torch.Generator(self._device).manual_seed(seed)
        tensors = {}
        draws = [self._others[trial.example - 1]] if trial.example else self._draws
        sizes = {"batch": trial.batch or self.batch or 1, **dict(trial.sizes)}
        which = (number + (trial.name != EXAMPLE.name)) % len(draws)
        is_short = self._is_large and sizes["batch"] > 2 * self._samples and not trial.example
        for name, example in (
            self._draw(self._seeds[which])[0] if is_short else draws[which]
        ).items():
            tensor = example
            for (owner, axis), family in self._axes.items():
                wanted = sizes.get(_family(family))
                if owner == name and wanted and wanted != example.shape[axis]:
                    start = number // len(draws) * wanted * (_family(family) == "batch")
                    rows = (torch.arange(wanted, device=example.device) + start) % example.shape[
                        axis
                    ]
                    tensor = tensor.index_select(axis, rows)
            tensor = tensor.to(self._device)
            if name in self.free and trial.change is not like_example:
                noise = torch.randn(tensor.shape, generator=generator, device=self._device)
                tensor = trial.change(tensor, noise, generator).to(example.dtype)
            if trial.is_padded and name in self._idle_masks:
                tensor, kept = tensor.clone(), tensor.shape[-1] - tensor.shape[-1] // 3
                tensor[..., kept:] = tensor[..., kept:].logical_not()
            tensors[name] = tensor
        return tensors
