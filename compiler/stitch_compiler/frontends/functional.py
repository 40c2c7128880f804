"""Makes an exported graph functional without tracing it again, where that is plainly safe.

Most models change in place only what nothing else can see, as `relu_` after a convolution does.
PyTorch's general pass handles the rest, and takes twice as long as the export itself.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from stitch_compiler.frontends.origins import is_random

aten = torch.ops.aten
_UPDATES_UNSEEN = {"batch_norm": 5, "instance_norm": 5}
"""These write to running statistics when the argument at this position is true."""


def _storages(node: fx.Node) -> set[int]:
    fakes = pytree.tree_leaves(node.meta.get("val"))
    return {fake.untyped_storage()._cdata for fake in fakes if isinstance(fake, torch.Tensor)}


def _is_idle_dropout(op: OpOverload, node: fx.Node) -> bool:
    names = [argument.name for argument in op._schema.arguments]
    return names[1:] == ["p", "train"] and not (node.args[1] and node.args[2])


def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add` for `add_`."""
    name = op.overloadpacket.__name__
    pure = getattr(getattr(aten, name[:-1], None), op._overloadname, None)
    return pure if name.endswith("_") and isinstance(pure, OpOverload) else None


def _replacements(graph: fx.Graph) -> dict[fx.Node, OpOverload] | None:
    """What to call in place of each mutation and idle dropout. None if that would not do."""
    ranks = {node: rank for rank, node in enumerate(graph.nodes)}
    sharing: dict[int, list[fx.Node]] = defaultdict(list)
    found = {}
    for node in graph.nodes:
        op: Any = node.target
        if node.op == "get_attr":
            return None
        if isinstance(op, OpOverload):
            switch = _UPDATES_UNSEEN.get(op.overloadpacket.__name__)
            if _is_idle_dropout(op, node):
                found[node] = aten.alias.default
            elif is_random(op) or (switch and node.args[switch] and node.args[3] is not None):
                return None
            elif op._schema.is_mutable:
                target, pure = node.args[0], out_of_place(op)
                if not (pure and isinstance(target, fx.Node)) or pure.is_view:
                    return None
                fakes = (given.meta["val"] for given in node.all_input_nodes)
                others = (other for storage in _storages(target) for other in sharing[storage])
                if len({fake.dtype for fake in fakes if isinstance(fake, torch.Tensor)}) > 1 or any(
                    other.op == "placeholder" or any(ranks[u] > ranks[node] for u in other.users)
                    for other in others
                ):
                    return None
                found[node] = pure
        elif node.op == "call_function" and _storages(node) and op is not operator.getitem:
            return None
        for storage in _storages(node):
            sharing[storage].append(node)
    return found


def functional(program: ExportedProgram) -> ExportedProgram:
    # Autocast's casts appear only when the graph is traced again.
    is_autocast = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
    found = None if is_autocast else _replacements(program.graph)
    if found is None:
        traced_again: ExportedProgram = program.run_decompositions({})
        return traced_again
    for node, op in found.items():
        node.target = op
        if op is aten.alias.default:
            node.args, node.kwargs = node.args[:1], {}
    return program
