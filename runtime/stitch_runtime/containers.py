"""The lists, dicts and dataclasses around a call's tensors, which `forward` can change too.

A program takes tensors and gives tensors. So a write to such an argument is repeated only if
`forward` returns that argument, which puts its new contents among the results.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from stitch_runtime import trees

_VALUES = (int, float, str, bytes, set, tuple, list, dict)


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, torch.Tensor):
        return None
    if (fields := value if type(value) is dict else trees.fields_of(value)) is not None:
        return fields
    return dict(enumerate(value)) if isinstance(value, tuple | list) else None


def within(value: object) -> Iterator[Any]:
    """Each container, before those that it holds."""
    if (parts := _parts(value)) is not None:
        yield value
        for part in parts.values():
            yield from within(part)


def contents(container: Any) -> tuple[tuple[Any, Any], ...]:
    """As it is now, with all of a dataclass's attributes."""
    parts = trees.attributes_of(container) if dataclasses.is_dataclass(container) else None
    return tuple((parts or _parts(container) or {}).items())


def _is_alike(value: Any, other: Any, depth: int = 3) -> bool:
    """Objects go by their attributes, as far as `depth`. A fake tensor has no values to compare."""
    if value is other or type(value) is not type(other):
        return value is other
    if isinstance(value, torch.Tensor):
        return value.is_meta or (not isinstance(value, FakeTensor) and torch.equal(value, other))
    ours, theirs = (_parts(each) or getattr(each, "__dict__", None) for each in (value, other))
    if ours is None or theirs is None:
        return not isinstance(value, _VALUES) or value == other
    return [*ours] == [*theirs] and (
        depth == 0 or all(_is_alike(ours[key], theirs[key], depth - 1) for key in ours)
    )


def beyond_constructor(value: object) -> str | None:
    """A dataclass's attribute, as in `Out.loss`, that it would not have if made from its fields."""
    for each in filter(dataclasses.is_dataclass, within(value)):
        own, fields = trees.attributes_of(each), trees.fields_of(each) or {}
        if own.keys() != fields.keys() or hasattr(each, "__post_init__"):
            again = trees.instance(type(each), fields)
            made = trees.attributes_of(again)
            for name in (k for k in own if k not in made or not _is_alike(own[k], made[k])):
                return f"{type(each).__name__}.{name}"
            if isinstance(each, dict) and [*each] != [*again]:
                return f"{type(each).__name__}.keys()"
    return None


@dataclasses.dataclass(frozen=True)
class Returned:
    """The containers that a record's tree does not tell, by their numbers in `within(result)`."""

    arguments: dict[int, int] = dataclasses.field(default_factory=dict)
    """The caller's own, with their numbers among those of the arguments."""
    kept: dict[int, Any] = dataclasses.field(default_factory=dict)
    """Those that outlive the call, as the module's do."""
    repeats: dict[int, int] = dataclasses.field(default_factory=dict)
    """Those that are an earlier one of the result."""
    shapes: set[int] = dataclasses.field(default_factory=set)
    """Each `torch.Size`."""

    def __bool__(self) -> bool:
        return bool(self.arguments or self.kept or self.repeats or self.shapes)


def hand_back(result: Any, returned: Returned, given: Sequence[Any]) -> Any:
    """With the containers that eager returns. Those that were `given` get the result's contents."""
    numbers, targets = count(), dict[int, Any]()

    def placed(value: Any) -> Any:
        if (parts := _parts(value)) is None:
            return value
        number = next(numbers)
        parts = {key: placed(part) for key, part in parts.items()}
        if number in returned.kept:
            return returned.kept[number]
        if number in returned.repeats:
            return targets[returned.repeats[number]]
        if number in returned.shapes:
            return torch.Size(parts.values())
        own = returned.arguments.get(number)
        target = targets[number] = value if own is None else given[own]
        if isinstance(target, list):
            target[:] = parts.values()
        elif dataclasses.is_dataclass(target):
            # It may be frozen, or be a dict too, as transformers' outputs are.
            assign = setattr if isinstance(target, dict) else object.__setattr__
            for name in (name for name in parts if getattr(target, name) is not parts[name]):
                assign(target, name, parts[name])
        elif isinstance(target, dict):
            target.clear()
            target.update(parts)
        else:
            is_plain = type(target) is tuple
            return tuple(parts.values()) if is_plain else trees.instance(type(target), parts)
        return target

    return placed(result)
