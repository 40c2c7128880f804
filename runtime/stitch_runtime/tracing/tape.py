"""The operators of a trace, to tell what a fake tensor was computed from, and to compute it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from stitch_runtime import trees
from stitch_runtime.overlaps import memory
from stitch_runtime.weights import unprofiled


@dataclass(frozen=True)
class Step:
    op: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    operands: list[torch.Tensor]
    """Those whose values count."""
    written: list[torch.Tensor]
    results: list[torch.Tensor]
    draws: bool
    varies: bool
    """Whether it is given a run-time size."""


@dataclass(frozen=True)
class Recipe:
    steps: list[Step]
    sources: dict[int, torch.Tensor]
    """The real tensors that they read, by the ids of their fakes."""
    reads_arguments: bool

    def compute(self, value: Any) -> Any:
        """`value` with real tensors."""
        known = dict(self.sources)

        def real(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in known and isinstance(tensor, FakeTensor):  # only its form counts
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            return known.get(id(tensor), tensor)

        # The steps have the casts of autocast already.
        with torch.no_grad(), torch._C._DisableAutocast(), _disable_current_modes(), unprofiled():
            for step in self.steps:
                args, kwargs = pytree.tree_map_only(torch.Tensor, real, step.arguments)
                results = trees.tensors_in(step.op(*args, **kwargs))
                known.update(zip(map(id, step.results), results, strict=True))
        return trees.map_tensors(value, real)


class Tape:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.reals: dict[int, torch.Tensor] = {}
        """By the ids of their fakes."""

    def recipe(self, wanted: Iterable[torch.Tensor]) -> Recipe:
        needed = {id(tensor): tensor for tensor in wanted}
        storages, steps = {*map(memory, needed.values())}, []
        for step in reversed(self.steps):
            is_write = not storages.isdisjoint(map(memory, step.written))
            if is_write or not needed.keys().isdisjoint(map(id, step.results)):
                steps.append(step)
                needed.update((id(tensor), tensor) for tensor in step.operands)
                storages.update(map(memory, step.operands))
        made = {id(tensor) for step in steps if not step.written for tensor in step.results}
        given = {key for key in needed.keys() - made if isinstance(needed[key], FakeTensor)}
        sources = {key: self.reals[key] for key in given & self.reals.keys()}
        return Recipe(steps[::-1], sources, len(sources) < len(given))
