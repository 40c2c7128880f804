"""The trials that a candidate is put through."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

SEQUENCE = 4
"""Calls in a trial of a stateful module."""

Change = Callable[[torch.Tensor, torch.Tensor, torch.Generator], torch.Tensor]
"""Makes an input from one like the example's and from standard normal noise."""


def like_example(example: torch.Tensor, _: torch.Tensor, __: torch.Generator) -> torch.Tensor:
    return example


def _normal(scale: float = 1, offset: float = 0) -> Change:
    return lambda _, noise, __: noise * scale + offset


def _planted(values: Sequence[float], share: float = 0) -> Change:
    def change(_: torch.Tensor, noise: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        count = max(1, int(noise.numel() * share))
        for value in values if noise.numel() else ():
            places = torch.randint(noise.numel(), [count], generator=generator, device=noise.device)
            noise.view(-1)[places] = value
        return noise

    return change


@dataclass(frozen=True)
class Trial:
    name: str
    change: Change = like_example
    batch: int | None = None
    """None stands for the usual, reduced one."""
    layout: str = "dense"
    checks_steps: bool = False
    spreads: bool = False
    """An input is not finite."""
    may_refuse: bool = False
    """A clear exception earns a warning, and is no failure."""
    sizes: tuple[tuple[str, int], ...] = ()
    """Run-time sizes other than the batch, where they are not the example's."""
    example: int = 0
    """Which of the example calls it starts from."""


EXAMPLE = Trial("example inputs", checks_steps=True)
MIXED_SIGNS = Trial("mixed signs", _normal(), checks_steps=True)
LARGE = Trial("scale 30", _normal(30), checks_steps=True)
VARIED = (
    MIXED_SIGNS,
    Trial("new values at the same addresses", _normal()),
    Trial("scale 1e-8", _normal(1e-8)),
    Trial("scale 1e-3", _normal(1e-3)),
    LARGE,
    Trial("scale 1e5", _normal(1e5)),
    Trial("offset +10", _normal(offset=10)),
    Trial("offset -10", _normal(offset=-10)),
    Trial("outliers", _planted([100, -100], 1e-3)),
    Trial("a NaN", _planted([math.nan]), spreads=True),
    Trial("an infinity", _planted([math.inf]), spreads=True),
    Trial("transposed inputs", _normal(), layout="transposed", may_refuse=True),
    Trial("sliced, misaligned inputs", _normal(), layout="sliced", may_refuse=True),
)


def at_batch(batch: int, change: Change = like_example) -> Trial:
    return Trial(f"batch size {batch}", change, batch, may_refuse=True)
