"""Finds the results that share memory with an argument, a tensor of the module's, or each other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import torch

from stitch_runtime.tracing.modes import Operators

Source = int | str | torch.Tensor
"""The number of a tensor among the arguments, a path in the module, or a tensor outside both."""


@dataclass(frozen=True)
class View:
    result: int
    """Its number among the tensors that are returned, and then those that are rebound."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    """In bytes, from the first element of its source."""
    same_as: int
    """The first result that is this very tensor, or -1 if the source is."""
    is_conj: bool
    is_neg: bool


@dataclass(frozen=True)
class Shared:
    """One storage."""

    source: Source | None
    """None if `forward` allocated it."""
    nbytes: int
    views: list[View]

    @property
    def has_views(self) -> bool:
        """False if it is all one tensor."""
        return len({view.same_as for view in self.views} - {-1}) > (self.source is None)


@dataclass(frozen=True)
class Sharing:
    """Empty if nothing is shared in the traced call, but may be for other strides or devices."""

    storages: list[Shared]


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _bits(tensor: torch.Tensor) -> tuple[bool, bool]:
    return tensor.is_conj(), tensor.is_neg()


def _span(tensor: torch.Tensor, period: int) -> range:
    """The bytes that it can touch in each stretch of this many."""
    steps = zip(tensor.shape, (stride * tensor.itemsize for stride in tensor.stride()), strict=True)
    first = _start(tensor) % period
    return range(first, first + sum((n - 1) * s for n, s in steps if s % period) + tensor.itemsize)


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """False for the parts of a split, along any axis."""
    if a.untyped_storage() is not b.untyped_storage():  # as they may be for other strides
        return True
    periods = {stride * a.itemsize for stride in a.stride()} | {a.untyped_storage().nbytes()}
    for period in periods - {0}:
        first, second = sorted((_span(a, period), _span(b, period)), key=lambda span: span.start)
        if first.stop <= second.start and second.stop <= period:
            return False
    return True


def sharing_of(
    results: Sequence[torch.Tensor],
    arguments: Sequence[torch.Tensor],
    held: Mapping[str, torch.Tensor],
    operators: Operators,
) -> Sharing | None:
    recording = operators.recording
    named: list[tuple[Source, torch.Tensor]] = [*enumerate(arguments), *held.items()]
    named += [(tensor, tensor) for tensor in recording.literals.values()]
    # Tensors that may share memory have one list of writes.
    sources = {id(recording.node(t).writes): (key, t) for key, t in named if recording.knows(t)}
    groups: dict[int, list[int]] = defaultdict(list)
    for number, result in enumerate(results):
        groups[id(recording.node(result).writes)].append(number)

    def is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
        is_alike = (a.shape, _bits(a)) == (b.shape, _bits(b))
        return is_alike and recording.node(a).value == recording.node(b).value

    storages: list[Shared] = []
    may_share = False
    for group, numbers in groups.items():
        fakes = {number: operators.fake(results[number]) for number in numbers}
        source, base = sources.get(group, (None, None))
        if base is None and not any(_may_overlap(*two) for two in combinations(fakes.values(), 2)):
            continue
        may_share = True
        base = None if base is None else operators.fake(base)
        memories = {id(fake.untyped_storage()): fake.untyped_storage() for fake in fakes.values()}
        for memory in memories.values():
            members = {n: fake for n, fake in fakes.items() if fake.untyped_storage() is memory}
            if base is not None and base.untyped_storage() is memory:
                owner, origin, known = source, _start(base), {-1: base, **members}
            elif len(members) > 1:
                owner, origin, known = None, 0, members
            else:
                continue
            views = [
                View(
                    n, tuple(fake.shape), fake.stride(), _start(fake) - origin, first, *_bits(fake)
                )
                for n, fake in members.items()
                for first in [next(k for k, other in known.items() if is_same(fake, other))]
            ]
            storages.append(Shared(owner, memory.nbytes(), views))
    return Sharing(storages) if may_share else None
