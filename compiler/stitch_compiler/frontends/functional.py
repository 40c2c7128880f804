"""Makes an exported graph functional without tracing it again, where that is plainly safe.

Most models change in place only what nothing else can see, as `relu_` after a convolution does,
or an input itself, as with a key-value cache. PyTorch's general pass handles the rest, and takes
twice as long as the export itself.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram, exported_program
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from stitch_compiler.frontends.origins import is_random
from stitch_runtime.overlaps import memory

aten = torch.ops.aten
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_DECLARED_VIEWS: dict[object, OpOverload] = {
    aten.transpose_.default: aten.transpose.int,
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
_STORES = (aten.index_copy_, aten.index_put_)
"""Their indices have no bearing on the type of the result."""
_MUTATIONS = {
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
}
_UPDATES_UNSEEN = {"batch_norm": 5, "instance_norm": 5}
"""These write to running statistics when the argument at this position is true."""


def storages(node: fx.Node) -> set[int]:
    fakes = pytree.tree_leaves(node.meta.get("val"))
    return {memory(fake) for fake in fakes if isinstance(fake, torch.Tensor)}


def written_by(node: fx.Node) -> list[fx.Node]:
    """The operands that the operator changes in place."""
    op: Any = node.target
    given = [
        node.args[position] if position < len(node.args) else node.kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, fx.Node)]


def is_idle_dropout(node: fx.Node) -> bool:
    op: Any = node.target
    names = [argument.name for argument in op._schema.arguments]
    is_dropout = names[1:] == ["p", "train"] and len(op._schema.returns) == 1
    return is_dropout and not (node.args[1] and node.args[2])


def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add` for `add_`."""
    name = op.overloadpacket.__name__
    pure = getattr(getattr(aten, name[:-1], None), op._overloadname, None)
    return pure if name.endswith("_") and isinstance(pure, OpOverload) else None


def _replacements(graph: fx.Graph) -> dict[fx.Node, OpOverload] | None:
    """What to call in place of each mutation and idle dropout. None if that would not do."""
    ranks = {node: rank for rank, node in enumerate(graph.nodes)}
    last_use: dict[int, int] = defaultdict(int)  # of each storage, through the nodes so far
    found = {}
    for node in graph.nodes:
        op: Any = node.target
        if node.op == "get_attr":
            return None
        if isinstance(op, OpOverload):
            switch = _UPDATES_UNSEEN.get(op.overloadpacket.__name__)
            if is_idle_dropout(node):
                found[node] = aten.alias.default
            elif is_random(op) or (switch and node.args[switch] and node.args[3] is not None):
                return None
            elif op._schema.is_mutable:
                target, pure = node.args[0], out_of_place(op)
                if not (pure and isinstance(target, fx.Node)) or pure.is_view:
                    return None
                fakes = (given.meta["val"] for given in node.all_input_nodes)
                dtypes = {fake.dtype for fake in fakes if isinstance(fake, torch.Tensor)}
                is_mixed = len(dtypes) > 1 and op.overloadpacket not in _STORES
                if is_mixed or any(last_use[s] > ranks[node] for s in storages(target)):
                    return None
                found[node] = pure
        elif node.op == "call_function" and storages(node) and op is not operator.getitem:
            return None
        last = max(map(ranks.__getitem__, node.users), default=0)
        for storage in storages(node):
            last_use[storage] = max(last_use[storage], last)
    return found


def _updates(program: ExportedProgram) -> list[tuple[fx.Node, OutputSpec]] | None:
    """The last write to each input. None if one goes through a view, or to a parameter."""
    inputs = program.graph.find_nodes(op="placeholder")
    owners = {storage: node for node in inputs for storage in storages(node)}
    holders = Counter(storage for node in inputs for storage in storages(node))
    latest: dict[fx.Node, fx.Node] = {}
    for node in program.graph.nodes:
        targets = written_by(node) if isinstance(node.target, OpOverload) else []
        for target in targets:
            for owner in (owners[storage] for storage in storages(target) & owners.keys()):
                is_shared = any(holders[storage] > 1 for storage in storages(owner))
                if targets != [latest.get(owner, owner)] or is_shared:
                    return None
                latest[owner] = node
    found = []
    for owner, spec in zip(inputs, program.graph_signature.input_specs, strict=True):
        if node := latest.get(owner):
            if spec.kind not in _MUTATIONS:
                return None
            name = spec.target or owner.name
            found.append((node, OutputSpec(_MUTATIONS[spec.kind], TensorArgument(node.name), name)))
    return found


def _hidden_views(program: ExportedProgram) -> dict[Any, Callable[..., Any]]:
    """How to decompose the operators that return a view without declaring it, as `einsum` may.

    PyTorch's general pass goes by the declaration, and would lose a write through such a view.
    """
    return {
        op: partial(op._op_dk, _COMPOSITE)
        for node in _nodes(program)
        if isinstance(op := node.target, OpOverload)
        and not any(result.alias_info for result in op._schema.returns)
        and any(storages(node) & storages(given) for given in node.all_input_nodes)
        and op.has_kernel_for_dispatch_key(_COMPOSITE)
    }


def _nodes(program: ExportedProgram) -> Iterator[fx.Node]:
    """With those in regions such as `torch.no_grad()`."""
    return (node for part in program.graph_module.modules() for node in part.graph.nodes)


def _declare_views(program: ExportedProgram) -> None:
    for node in _nodes(program):
        # Later uses of the tensor refer to this node, so a view of the new shape does as well.
        if isinstance(op := node.target, OpOverload) and torch.Tag.inplace_view in op.tags:
            node.target = out_of_place(op) or op
        node.target = _DECLARED_VIEWS.get(node.target, node.target)


def _view_or_copy(tensor: torch.Tensor, shape: list[int]) -> Any:
    """An operator's result may lack the strides of the tensor that it wrote to in place."""
    try:
        with disable_proxy_modes_tracing():
            tensor.view(shape)
    except (RuntimeError, ValueError):
        return tensor.contiguous().view(shape)
    return NotImplemented


def _traced_again(program: ExportedProgram) -> ExportedProgram:
    for part in program.graph_module.modules():
        part.recompile()
    # This pass takes the source of `buffer.copy_(source)` for the buffer, though the copy may
    # broadcast or round. Its name is spelt in two ways.
    (name,) = (name for name in vars(exported_program) if name.endswith("_copy_op_pass"))
    table = {aten.view.default: _view_or_copy, **_hidden_views(program)}
    with mock.patch.object(exported_program, name, lambda *unchanged: unchanged):
        again: ExportedProgram = program.run_decompositions(table)
    return again


def functional(program: ExportedProgram) -> ExportedProgram:
    _declare_views(program)
    # Autocast's casts appear only when the graph is traced again.
    is_autocast = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
    found = None if is_autocast else _replacements(program.graph)
    if found is None or (updates := _updates(program)) is None:
        return _traced_again(program)
    output = program.graph.output_node()
    results: Any = output.args[0]
    output.args = ((*(node for node, _ in updates), *results),)
    program.graph_signature.output_specs[:0] = [spec for _, spec in updates]
    for node, op in found.items():
        node.target = op
        if op is aten.alias.default:
            node.args, node.kwargs = node.args[:1], {}
    return program
