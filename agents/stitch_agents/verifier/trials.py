"""The trials that a candidate is put through."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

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


def _column(value: float, axis: int) -> Change:
    def change(_: torch.Tensor, noise: torch.Tensor, __: torch.Generator) -> torch.Tensor:
        if noise.ndim > 1 and noise.numel():
            noise.select(axis, -1).fill_(value)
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
    is_padded: bool = False
    """Masks that hide nothing in the example hide the end of their last axis."""
    outlier: float = 0
    """A huge value among its inputs, which their types must be able to hold."""
    marked: Change | None = None
    """The same inputs with NaN in place of that value."""
    has_zero_weights: bool = False
    """The first layers are made to ignore it."""

    @property
    def judges_reached(self) -> bool:
        """Once its square overflows, a norm in PyTorch gives finite nonsense where it reaches."""
        return self.outlier**2 < torch.finfo(torch.float32).max


EXAMPLE = Trial("example inputs", checks_steps=True)
MIXED_SIGNS = Trial("mixed signs", _normal(), checks_steps=True)
LARGE = Trial("scale 30", _normal(30), checks_steps=True)
REPEATED = Trial("new values at the same addresses", _normal())
OTHER_VALUES = (
    Trial("scale 1e-8", _normal(1e-8)),
    Trial("scale 1e-3", _normal(1e-3)),
    LARGE,
    Trial("scale 1e5", _normal(1e5)),
    Trial("offset +10", _normal(offset=10)),
    Trial("offset -10", _normal(offset=-10)),
    Trial("outliers", _planted([100, -100], 1e-3)),
    Trial("a NaN", _planted([math.nan]), spreads=True),
    Trial("an infinity", _planted([math.inf]), spreads=True),
    *(
        Trial(f"one value of {v:g}", _planted([v]), outlier=v, marked=_planted([math.nan]))
        for v in (1e4, -1e10, 1e20)
    ),
)
PADDED = Trial("padding in the masks", is_padded=True)
OWN_LAYOUT = Trial("the example's memory order", layout="example")
OTHER_LAYOUTS = (
    Trial("transposed inputs", _normal(), layout="transposed", may_refuse=True),
    Trial("sliced, misaligned inputs", _normal(), layout="sliced", may_refuse=True),
)
TIMESTAMP = 1.7e12
IGNORED_COLUMNS = tuple(
    Trial(
        f"a {kind} of {TIMESTAMP:g} whose weights are zero",
        _column(TIMESTAMP, axis),
        outlier=TIMESTAMP,
        marked=_column(math.nan, axis),
        has_zero_weights=True,
    )
    for kind, axis in (("column", -1), ("channel", 1))
)
FRESH = (Trial("a fresh draw of the example"), Trial("fresh mixed signs", _normal()))


def again_at(batch: int, trials: Sequence[Trial]) -> list[Trial]:
    return [replace(t, name=f"{t.name}, at batch size {batch}", batch=batch) for t in trials]


def at_batch(batch: int, change: Change = like_example) -> Trial:
    return Trial(f"batch size {batch}", change, batch, may_refuse=True)
