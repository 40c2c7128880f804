"""Lets the result of a norm that is folded into GEMMs be checked, though no step writes it.

The program holds it as `NAME:scaled` and `NAME:statistics`: see `gemm/folded_norm.cuh`. Unchecked,
the residual stream of a model such as BERT would run from its first layer to its last.
"""

from collections.abc import Iterable

import torch
from torch import fx

from stitch_compiler.frontends.export import Captured

SCALED, STATISTICS = ":scaled", ":statistics"
aten = torch.ops.aten
_NORMS: dict[object, int] = {aten.layer_norm.default: 2, aten.rms_norm.default: 1}
"""How many of gamma and beta each takes."""


def folded_norms(captured: Captured, writes: Iterable[list[str]]) -> dict[str, list[str | None]]:
    """The paths of gamma and beta, for each such norm. `writes` has each step's tensors."""
    found = {}
    stems = {
        name.removesuffix(SCALED)
        for names in writes
        for name in names
        if name.endswith(SCALED) and name.removesuffix(SCALED) + STATISTICS in names
    }
    for node, origin in captured.origins.items():
        count = _NORMS.get(node.target)
        if not (count and origin.name in stems):
            continue
        given = [*node.args[2 : 2 + count], None, None][:2]
        held = [captured.placeholders.get(x) if isinstance(x, fx.Node) else None for x in given]
        if all(x is None or (p and p.kind == "weight") for x, p in zip(given, held, strict=True)):
            found[origin.name] = [each.name if each else None for each in held]
    return found


class FoldedNorm:
    """Both ways go by the program's own statistics, so that the next step must still use them."""

    def __init__(
        self,
        scaled: torch.Tensor,
        statistics: torch.Tensor,
        gamma: torch.Tensor | None,
        beta: torch.Tensor | None,
    ) -> None:
        tiles = int(statistics[0, 0, 0].nan_to_num(0).clamp(0, len(statistics)))
        moments = statistics[1 : 1 + tiles].double().sum(0) / scaled.shape[-1]
        mean, square = moments.view(*scaled.shape[:-1], 2).split(1, -1)
        self._spread = torch.maximum(square - mean**2, mean**2 * 2**-20).sqrt().float()
        self._scaled, self._beta = scaled, 0 if beta is None else beta.float()
        self._shift = mean.float() * (1 if gamma is None else gamma.float())

    def read(self) -> torch.Tensor:
        result: torch.Tensor = (self._scaled - self._shift) / self._spread + self._beta
        return result

    def write(self, result: torch.Tensor) -> None:
        self._scaled.copy_((result.float() - self._beta) * self._spread + self._shift)
