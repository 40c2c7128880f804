"""Which part of the original's graph each step of a program stands for.

A step's region reaches back to the tensors that it reads. It can hold tensors that the program also
writes, as when one kernel stores a sum and its softmax.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import fx

from stitch_agents.verifier.compare import LOOSE, Tolerance
from stitch_compiler.frontends.export import Captured

LAYER_DEPTH = 4
"""A matmul, convolution, attention or recurrence counts as this many operators."""
MAX_DEPTH = 24
"""Of the operators between two checked tensors, where their tolerance is loose."""
_LAYERS = re.compile(r"linear|matmul|mm$|einsum|^conv|attention|lstm|gru|rnn")

Names = frozenset[str]


def original_name(name: str) -> str:
    return name.partition("@")[0]


def _sources(node: fx.Node) -> list[fx.Node]:
    """A size follows from no tensor's values."""
    has_values = isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
    return node.all_input_nodes if has_values else []


def _name_among(captured: Captured, node: fx.Node, names: Collection[str]) -> str | None:
    origin, is_tensor = captured.origins.get(node), isinstance(node.meta.get("val"), torch.Tensor)
    return origin.name if origin and is_tensor and origin.name in names else None


def nearest(captured: Captured, names: Collection[str]) -> dict[str, Names]:
    """For each of these tensors, those of them and the arguments that reach it through no other."""
    behind: dict[fx.Node, Names] = {}
    found = {}
    for node in captured.graph.nodes:
        behind[node] = frozenset().union(*(behind[each] for each in _sources(node)))
        if (given := captured.placeholders.get(node)) and given.kind == "argument":
            behind[node] = frozenset([given.name])
        elif name := _name_among(captured, node, names):
            found[name], behind[node] = behind[node], frozenset([name])
    return found


def recomputed(
    nearest: Mapping[str, Names],
    tensors: Sequence[tuple[str, str, int]],
    uses: Sequence[tuple[Sequence[int], Sequence[int]]],
) -> dict[str, Names]:
    """For each tensor, those that its step computes on the way to it, from what that step reads.

    `tensors` has each one's name, type and base, and `uses` each step's reads and writes.
    """
    arguments = frozenset[str]().union(*nearest.values()) - nearest.keys()
    holds, found = defaultdict[int, set[str]](set), {}
    for name, _, base in tensors:
        holds[base] |= {original_name(name)} & arguments
    users = defaultdict[str, list[str]](list)
    for name, needed in nearest.items():
        for each in needed:
            users[each].append(name)
    constants = [name for name, needed in nearest.items() if not needed]
    for reads, writes in uses:
        fed = set[str]().union(*(holds[tensors[i][2]] for i in reads))
        known, tried = set(fed), [*constants, *(user for each in fed for user in users[each])]
        while tried:
            if (name := tried.pop()) not in known and nearest[name] <= known:
                known.add(name)
                tried += users[name]
        derivable = known - fed
        for full_name, _, base in (tensors[index] for index in writes):
            name, inside = original_name(full_name), set[str]()
            holds[base] |= {name} if name in nearest else fed
            waiting = {name} & nearest.keys() - fed
            while waiting := {n for each in waiting for n in nearest[each]} & derivable - inside:
                inside |= waiting
            if inside:
                found[name] = frozenset(inside)
    return found


def reruns(
    captured: Captured, checked: Collection[str], inside: Mapping[str, Names]
) -> dict[fx.Node, list[str]]:
    """For each node, the tensors of `inside` whose regions it is in, with what they recompute."""
    found = defaultdict[fx.Node, list[str]](list)
    for last in captured.graph.nodes:
        if name := _name_among(captured, last, inside):
            region, waiting = set[fx.Node](), {last}
            while waiting:
                region |= waiting
                waiting = {
                    given
                    for node in waiting
                    for given in _sources(node)
                    if _name_among(captured, given, checked) in (None, *inside[name])
                } - region
            for node in region:
                found[node].append(name)
    return dict(found)


def is_conclusive(captured: Captured, tolerances: Mapping[str, Tolerance]) -> bool:
    """Whether no wrong layer can hide. `tolerances` are those of the tensors that were checked."""
    depths: dict[fx.Node, int] = {}
    for node in captured.graph.nodes:
        depth = max((depths[given] for given in node.all_input_nodes), default=0)
        origin, value = captured.origins.get(node), node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor)
        if origin and not origin.moves_only and (not is_tensor or value.is_floating_point()):
            depth += LAYER_DEPTH if _LAYERS.search(origin.operator) else 1
        if origin and is_tensor and (tolerance := tolerances.get(origin.name)):
            if not tolerance.is_telling or (tolerance.error > LOOSE and depth > MAX_DEPTH):
                return False
            depth = 0
        depths[node] = depth
    return bool(tolerances) and depths[captured.graph.output_node()] < LAYER_DEPTH
