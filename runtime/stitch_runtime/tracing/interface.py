"""What `forward` does to its arguments and results, beyond the values of their tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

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

    def returned(self, result: object) -> dict[int, int]:
        """For each container of the result that is a changeable argument, the numbers of both."""
        numbers = {id(each): n for n, each in enumerate(self._given) if not isinstance(each, tuple)}
        found = enumerate(map(id, containers.within(result)))
        return {number: numbers[each] for number, each in found if each in numbers}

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
