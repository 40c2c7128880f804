"""Lets the runs of a mixture of experts agree on its routing where the scores are nearly tied.

There rounding decides which expert a token gets, and the token's whole result with it. If that
counted as error, no tolerance would mean anything. So PyTorch's error is measured on the float64
run's routing, and a program is judged on its own, wherever that is within rounding of the best.
The check of each step then shows that its top-k is exact.

The codes of a quantised activation are agreed on in the same way. See `codes.py`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.codes import agreed_codes, is_real
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_compiler.frontends.experts import chosen_by, is_router, sorts_choices
from stitch_compiler.frontends.export import Captured

Routes = dict[str, torch.Tensor]
"""The experts that each router chose in one call, and each activation's codes, by their names."""

MARGIN = 4
"""Times the root of the coarsest type's epsilon: the share of a row's best score that is a tie."""
_NOT_SHOWN = torch.empty(0)
"""For codes that a program keeps in no tensor. Each run then goes its own way."""


def exact_grouped_mm(x: Any, weights: Any, ends: Any = None, *_: Any, **named: Any) -> Any:
    """PyTorch's own takes no float64."""
    if x.ndim != 2 or weights.ndim != 3:
        raise NotImplementedError("only a grouped matmul of rows has a float64 run")
    out, start = x.new_zeros(len(x), weights.shape[2]), 0
    for weight, end in zip(weights, named.get("offs", ends).tolist(), strict=True):
        out[start:end], start = x[start:end] @ weight, end
    return out


class Routing:
    def __init__(self, captured: Captured) -> None:
        nodes = captured.graph.nodes
        chosen = {node: chosen_by(node) for node in nodes if is_router(node)}
        self.names = {node: captured.name(each) for node, each in chosen.items() if each}
        self.codes = {chain[-1]: captured.name(chain[-1]) for chain in captured.roundings}
        self._sorts = {node for node in nodes if self.names and sorts_choices(node)}
        values = (node.meta.get("val") for node in nodes)
        types = {v.dtype for v in values if isinstance(v, torch.Tensor) and is_real(v)}
        self._tie = MARGIN * math.sqrt(max((torch.finfo(each).eps for each in types), default=0))

    def taken_by(self, candidate: Candidate, given: Tensors, seed: int, when: str) -> Routes:
        """In one more call."""
        routes = dict.fromkeys(self.codes.values(), _NOT_SHOWN)

        def keep(_: object, written: Tensors) -> Tensors:
            routes.update((name, tensor.clone()) for name, tensor in written.items())
            return written

        candidate.ask("steps", when, given, keep, seed=seed, names=[*self.names.values(), *routes])
        return routes

    def with_codes(self, node: fx.Node, result: Any, routes: Routes, *, exact: bool) -> Any:
        """Its result on these routes. The `exact` run has not rounded it, and adds to them."""
        if node not in self.codes:
            return result
        given = routes.get(name := self.codes[node])
        if given is not None and given.shape != result.shape:
            return result
        if exact:
            routes[name] = given = agreed_codes(given, result, node.meta["val"].dtype)
        return result if given is None else given.to(result.dtype)

    def operator(self, node: fx.Node, routes: Routes, *, exact: bool) -> Callable[..., Any] | None:
        """What to run in the node's place, if anything. It adds its choices to `routes`.

        It follows those that are there already, but in the `exact` run only at ties.
        """
        if node in self._sorts:
            part = 1 if node.target.overloadpacket is torch.ops.aten.argsort else slice(2)  # type: ignore[union-attr]
            return lambda keys, *_, **__: keys.sort(stable=True)[part]
        if node not in self.names:
            return None

        def topk(scores: torch.Tensor, k: int, *_: Any, **__: Any) -> Any:
            best, own = (part[..., :k] for part in scores.sort(descending=True, stable=True))
            given = routes.get(self.names[node], own)
            given = (
                given.to(own).clamp(0, scores.shape[-1] - 1) if given.shape == own.shape else own
            )
            if exact:
                reach = self._tie * best.abs().amax(-1, keepdim=True)
                is_near = ((scores.gather(-1, given) - best).abs() <= reach).all(-1, keepdim=True)
                is_distinct = given.sort().values.diff().all(-1, keepdim=True)
                given = given.where(is_near & is_distinct, own)
            routes[self.names[node]] = chosen = given.contiguous()
            return scores.gather(-1, chosen), chosen

        return topk
