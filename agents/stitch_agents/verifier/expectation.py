"""What the original does in a trial, and how far from that each result may be."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch

from stitch_agents.jobs import Precision
from stitch_agents.verifier import room
from stitch_agents.verifier.compare import (
    CHUNK,
    MARGIN,
    Distance,
    Tolerance,
    explain,
    measure_each,
    worst_element,
)
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_agents.verifier.trials import Trial

Source = Literal["graph", "twin", "eager"]
"""Of the truth: the captured graph in float64, the module cast to float64, or the module itself."""


class Item(NamedTuple):
    """One tensor that is judged: an output, a changed argument or a piece of state."""

    call: int
    name: str
    is_unreached: bool = False
    """Only its elements that the trial's outlier does not reach."""


@dataclass(frozen=True)
class Expectation:
    trial: Trial
    seed: int
    calls: list[Tensors]
    unreached: list[Tensors] = field(default_factory=list)
    """Masks, in a trial with an outlier. This and the next two have an entry for each call."""
    truth: list[Tensors] = field(default_factory=list)
    pytorch: list[Tensors] = field(default_factory=list)
    tolerances: dict[Item, Tolerance] = field(default_factory=dict)
    source: Source = "graph"
    mismatch: str | None = None
    """How the captured graph differs from the module on this trial, if it does."""
    whole: "Expectation | None" = None
    """If this one leaves out the tensors on which PyTorch is unstable, the one that has them."""

    def _known(self, item: Item) -> tuple[torch.Tensor, torch.Tensor]:
        truth, own = self.truth[item.call][item.name], self.pytorch[item.call][item.name]
        if not item.is_unreached:
            return truth, own
        mask = self.unreached[item.call][item.name]  # `measure` skips what is finite in one alone
        return truth.where(mask, math.nan), own.where(mask, 0)

    def distances(self, items: Iterable[Item], results: list[Tensors]) -> dict[Item, Distance]:
        found: dict[Item, Distance] = {}
        truths = {item: self.truth[item.call][item.name] for item in items}
        # Those that are masked are copies, and are made a few at a time.
        for batch in room.in_batches(truths, 8 * CHUNK if self.unreached else math.inf):
            compared = [(results[i.call][i.name], *self._known(i)) for i in batch]
            found |= zip(batch, measure_each(compared, spreads=self.trial.spreads), strict=True)
        return found

    def distance(self, item: Item, results: list[Tensors]) -> Distance:
        return self.distances([item], results)[item]

    def explain(self, item: Item, results: list[Tensors]) -> str:
        result, truth = results[item.call][item.name], self.truth[item.call][item.name]
        distance = self.distance(item, results)
        detail = explain(worst_element(result, truth, distance), distance, self.tolerances[item])
        return f"where the outlier has no effect, {detail}" if item.is_unreached else detail

    def around_pytorch(self, precision: Precision) -> "Expectation":
        """With the tolerances that `pytorch`'s error gives. They are infinite if it overflowed."""
        whole = self.truth if self.trial.judges_reached else []
        items = [Item(call, name) for call, seen in enumerate(whole) for name in seen]
        items += [Item(call, k, True) for call, masks in enumerate(self.unreached) for k in masks]
        tolerances = {
            item: Tolerance(math.inf, math.inf)
            if own.is_overflowed and not self.trial.spreads
            else Tolerance.around(own, precision)
            for item, own in self.distances(items, self.pytorch).items()
        }
        return replace(self, tolerances=tolerances)

    def widened(self, sample: "Expectation") -> "Expectation":
        wider = {item: t.wider(sample.tolerances[item]) for item, t in self.tolerances.items()}
        return replace(self, tolerances=wider)

    def where_stable(self) -> "Expectation":
        """What is left to judge. An unstable call may leave any state for the later ones."""
        unstable = [item.call for item, t in self.tolerances.items() if not t.is_telling]
        if not unstable:
            return self
        kept = {k: t for k, t in self.tolerances.items() if t.is_telling and k.call <= unstable[0]}
        return replace(self, tolerances=kept, whole=self)

    def has_shapes_of(self, results: list[Tensors]) -> bool:
        return all(
            {k: t.shape for k, t in truth.items()} == {k: t.shape for k, t in seen.items()}
            for truth, seen in zip(self.truth, results, strict=True)
        )

    def misses(self, results: list[Tensors]) -> list[Item]:
        """A candidate need not keep its state where the original does."""
        given = [item for item in self.tolerances if item.name in results[item.call]]
        fitting = (
            i for i in given if results[i.call][i.name].shape == self.truth[i.call][i.name].shape
        )
        found = self.distances(fitting, results)
        return [i for i in given if not (i in found and self.tolerances[i].admits(found[i]))]

    def admits(self, results: list[Tensors]) -> bool:
        return not self.misses(results)

    @property
    def loosest(self) -> float:
        return max((tolerance.error for tolerance in self.tolerances.values()), default=0)

    @property
    def instability(self) -> str | None:
        """Why PyTorch's own result is no guide here."""
        if all(tolerance.is_telling for tolerance in self.tolerances.values()):
            return None
        if math.isinf(self.loosest):
            return "PyTorch itself is unstable, or not finite where a float64 run is"
        return f"PyTorch itself is unstable, {self.loosest / MARGIN:.2g} from a float64 run"
