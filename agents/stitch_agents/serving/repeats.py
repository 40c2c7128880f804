"""Makes a call that has appended to a cache again and again, without any of its Python.

A trace's Python only passes a graph's results on, as to a cache's attributes. So once two calls in
a row have taken one trace, and differ only in what their caller feeds in, so will the next, for as
long as its lengths suit the trace. The cache's objects are brought up to date at the end.
"""

from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from stitch_agents.serving.buffers import Buffers
from stitch_agents.serving.summary import Call, Doubt

if TYPE_CHECKING:
    from stitch_agents.serving.backend import Graph


class Repeat:
    def __init__(
        self, graph: "Graph", buffers: Buffers, inputs: Sequence[Any], results: Sequence[Any]
    ) -> None:
        """Of a call that has just run."""
        self.graph, self.buffers, self.results = graph, buffers, results
        self.count = 0
        """Of the calls that have been made since."""
        self._inputs = [*inputs]
        for place in buffers.growth.buffers:  # views that were held would be given copies
            self._inputs[place] = SimpleNamespace(shape=inputs[place].shape)
        self._places: dict[int, str] = {}

    def follows(
        self, last: "Repeat", fed: Mapping[str, torch.Tensor], masks: Collection[torch.Tensor]
    ) -> bool:
        """Whether it differs from `last` only in these tensors. If so, it is made ready.

        Those that are `fed` keep their forms, and `masks` grow by a one in each call.
        """
        growth, inputs, names = self.buffers.growth, self._inputs, {id(fed[k]): k for k in fed}
        changed = [
            place
            for place in growth.others
            if (now := inputs[place]) is not (before := last._inputs[place])
            and not (isinstance(now, int) and now == before)
        ]
        if not (
            self.buffers is last.buffers
            and growth.appended == 1
            and all(id(inputs[place]) in names for place in changed)
            and {id(inputs[place]) for place in growth.padded} <= {*map(id, masks)}
        ):
            return False
        self._places = {place: names[id(inputs[place])] for place in changed}
        self.buffers.extend_padded(1)
        return True

    def can_go_on(self) -> bool:
        return (
            self.count < self.buffers.room
            and not self.graph.is_due
            and all(self.buffers.growth.holds(self._inputs, self.count + 1))
        )

    def run(self, fed: Mapping[str, torch.Tensor], call: Call, doubt: Doubt) -> None:
        for place, name in self._places.items():
            self._inputs[place] = fed[name]
        self.buffers.set_numbers(self.buffers.growth.numbers(self._inputs, self.count + 1))
        results = self.graph.run_again(self._inputs, self.buffers, call)
        doubt.settle()
        self.count, self.results = self.count + 1, results

    def integers(self) -> tuple[int, ...]:
        return self.buffers.growth.integers(self._inputs, self.count)
