"""What `forward` does to its arguments and results, beyond the values of their tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from stitch_runtime import containers, trees
from stitch_runtime.errors import AssignmentError
from stitch_runtime.tracing.guards import same


class Interface:
    """Made from the fake arguments, by their parameters, before the run."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._given = [*containers.within(dict(named))]
        self._before = [
            (name, each, containers.contents(each))
            for name, value in named.items()
            for each in containers.within(value)
        ]

    def returned(self, result: object, outlives: Callable[[object], bool]) -> containers.Returned:
        given = {id(each): number for number, each in enumerate(self._given)}
        found, firsts = containers.Returned(), dict[int, int]()
        for number, each in enumerate(containers.within(result)):
            if isinstance(each, torch.Size):
                found.shapes.add(number)
            elif isinstance(each, tuple):
                continue
            elif id(each) in given:
                found.arguments[number] = given[id(each)]
            elif outlives(each):
                found.kept[number] = each
            elif firsts.setdefault(id(each), number) != number:
                found.repeats[number] = firsts[id(each)]
        return found

    def check(self, result: object, plain: Iterable[str]) -> None:
        """Raises for what a program would lose. `plain` are the attributes of any fake tensor."""
        returned = {*map(id, containers.within(result))}
        for name, each, before in self._before:
            if id(each) not in returned and not same(containers.contents(each), before):
                raise AssignmentError(f"forward changes its argument {name} and does not return it")
        if attribute := containers.beyond_constructor(result):
            raise AssignmentError(
                f"forward returns {attribute} as its constructor would not make it"
            )
        tensors = trees.tensors_in((self._given[:1], result))
        names = {name for each in tensors if isinstance(each, FakeTensor) for name in vars(each)}
        for name in sorted(names.difference(plain, ["persistent"])):  # which marks a buffer
            if not name.startswith("_"):
                raise AssignmentError(f"forward gives a tensor the attribute {name}")
