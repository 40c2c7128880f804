"""The plan: the graph after all passes, as an ordered list of named steps."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import fx
from torch.utils import _pytree as pytree

from stitch_compiler.frontends.assumptions import Assumptions, assumptions
from stitch_compiler.frontends.export import Captured, class_location
from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Attention, Convolution, contractions, main_contraction
from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    Fallback,
    Graph,
    LibraryCall,
    Node,
    Origin,
    Recurrence,
)
from stitch_compiler.ir.index import ONE, Size
from stitch_compiler.ir.tma_gemm import TmaConv
from stitch_compiler.lowering import lower
from stitch_compiler.options import Options
from stitch_compiler.passes import pipeline
from stitch_compiler.passes.cleanup import tensors
from stitch_compiler.passes.narrow_tf32 import has_narrowed
from stitch_runtime.record import OLD, Tree

Kind = Literal[
    "prepare", "convolution", "matmul", "attention", "recurrence", "kernel", "draw", "fallback"
]


@dataclass(frozen=True)
class Step:
    id: str
    kind: Kind
    node: Node
    origins: tuple[Origin, ...]
    """In the order that the original runs them."""
    anchor: Origin
    """The operator that does most of its work."""


@dataclass(frozen=True)
class Plan:
    captured: Captured
    assumptions: Assumptions
    options: Options
    graph: Graph
    returns: Tree
    steps: list[Step]

    @property
    def needs(self) -> list[str]:
        """What the kernels take for granted, by the names in `stitch_runtime.requirements`."""
        kernels = [node for node in self.graph.nodes if isinstance(node, Compute)]
        found = [each for kernel in kernels for each in contractions(kernel.body)]
        needs_tf32 = any(isinstance(each, Convolution) and each.needs_tf32 for each in found)
        in_tf32 = [isinstance(each, TmaConv) for each in found if each.precision == "tf32"]
        convolutions = (node for node in self.graph.nodes if isinstance(node, Conv))
        needs_bfloat16 = any(node.a.dtype == torch.bfloat16 for node in convolutions)
        needs = ["sm_80"] * (bool(found) or needs_bfloat16)
        needs += ["tf32"] * (needs_tf32 or any(in_tf32))
        return needs + ["tf32_matmul"] * (has_narrowed(self.graph) or not all(in_tf32))

    @property
    def chosen(self) -> dict[str, str]:
        choices, winners = self.graph.choices, self.options.winners
        return {key: winners.get(key, choice.default) for key, choice in choices.items()}

    def of_graph(self, graph: Graph) -> "Plan":
        return replace(self, graph=graph, steps=_steps(graph, self.captured))

    @property
    def uses_tf32(self) -> bool:
        convolutions = (node for node in self.graph.nodes if isinstance(node, Conv))
        return "tf32" in self.needs or any(node.tf32 for node in convolutions)

    @property
    def uses_16_bits(self) -> bool:
        kernels = [node for node in self.graph.nodes if isinstance(node, Compute)]
        in_mma = any(c.precision.endswith("16") for k in kernels for c in contractions(k.body))
        return in_mma or any(value.dtype == torch.bfloat16 for value in tensors(self.graph))


def _kind(node: Node) -> Kind:
    if isinstance(node, Fallback):
        return "draw" if node.is_random else "fallback"
    if isinstance(node, LibraryCall):
        return "convolution" if isinstance(node, Conv) else "matmul"
    if isinstance(node, Recurrence):
        return "recurrence"
    if node.out.is_constant:
        return "prepare"
    return "attention" if isinstance(main_contraction(node.body), Attention) else "kernel"


def _steps(graph: Graph, captured: Captured) -> list[Step]:
    ranks = {origin: rank for rank, origin in enumerate(captured.origins.values())}
    by_name = {origin.name: origin for origin in reversed(captured.origins.values())}
    users = graph.users()
    seen: Counter[str] = Counter()
    steps = []
    for node in graph.nodes:
        origins = tuple(sorted(node.origins, key=ranks.__getitem__))
        working = [origin for origin in origins if not origin.moves_only]
        anchor = (isinstance(node, Compute) and node.lead) or next(iter(working), None)
        name = anchor.name if anchor else ""
        if isinstance(node, Compute) and (node.out.is_constant or not working):
            original = node.out.name.partition("@")[0]
            job = "store" if node.is_store else "copy"
            name = node.out.name if node.out.is_constant else f"{original}:{job}"
            later = (origin for user in users[node.out] for origin in user.origins)
            anchor = anchor or by_name.get(original) or next(later, None)
        anchor = anchor or next(
            iter(origins), Origin(name, "copy", *class_location(captured.module))
        )
        if isinstance(node, Compute) and node.whole and node.out.is_helper:
            name = node.out.name  # which leaves the operator's name to the main step
        name = name or anchor.name
        seen[name] += 1
        step_id = name if seen[name] == 1 else f"{name}:{seen[name]}"
        steps.append(Step(step_id, _kind(node), node, origins, anchor))
    return steps


def _empty_at_one(graph: Graph) -> set[str]:
    """The sizes of each axis or reduction that has no elements when they are 1, as x[1:] has."""
    counts = [size for value in tensors(graph) for size in value.shape]
    kernels = (node for node in graph.nodes if isinstance(node, Compute))
    counts += [v.extent for node in kernels for r in expr.reductions(node.body) for v in r.over]
    empty = (count for count in set(counts) if count.replace(lambda _: ONE) == 0)
    return {atom.name for count in empty for atom in count.atoms() if isinstance(atom, Size)}


def copied_updates(captured: Captured, assumed: Assumptions) -> dict[str, fx.Node]:
    """Those that are not made in place: `forward` replaces the tensor, or may leave it as it is."""
    left = {*assumed.rebound, *captured.aliasing.get("untouched", ())}
    updates = captured.updates.items()
    return {name: node for name, node in updates if name in left or name.endswith(OLD)}


def _update_in_place(graph: Graph, captured: Captured, copied: dict[str, fx.Node]) -> None:
    inputs = {value.name: value for value in graph.inputs}
    stored = {name: node for name, node in captured.updates.items() if name not in copied}
    graph.updates = {inputs[name]: graph.outputs[captured.name(n)] for name, n in stored.items()}
    returned = (leaf for leaf in pytree.tree_leaves(captured.returns) if isinstance(leaf, fx.Node))
    for node in {*stored.values()} - {*copied.values(), *returned}:
        del graph.outputs[captured.name(node)]


def plan(captured: Captured, options: Options) -> Plan:
    graph, returns = lower(captured)
    assumed = assumptions(captured)
    _update_in_place(graph, captured, copied_updates(captured, assumed))
    if not assumed.tf32_convolutions:
        options = replace(options, tf32_convolutions=False)
    for _, run in pipeline(options):
        run(graph)
    for name in _empty_at_one(graph):
        least, greatest = assumed.limits[name]
        assumed.limits[name] = (max(least, 2), greatest)
    return Plan(captured, assumed, options, graph, returns, _steps(graph, captured))
