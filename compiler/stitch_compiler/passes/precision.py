"""Sets the types that library calls compute in, and that `fast` stores images in."""

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Pack
from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    Graph,
    LibraryCall,
    Matmul,
    Node,
    Recurrence,
    Value,
)
from stitch_compiler.ir.index import Size
from stitch_compiler.options import Options
from stitch_compiler.passes.routing import is_fast


def tf32_from(result: Value, options: Options) -> tuple[Size, int] | None:
    """For the convolution that makes `result`, if its accuracy is to follow the batch size."""
    atoms = (atom for size in result.shape for atom in size.atoms())
    batch = next((atom for atom in atoms if isinstance(atom, Size) and atom.is_batch), None)
    return (batch, options.min_tf32_batch) if batch and options.min_tf32_batch > 1 else None


def set_precision(graph: Graph, options: Options) -> None:
    for node in graph.nodes:
        if isinstance(node, Conv):
            node.tf32 = options.tf32_convolutions
            if node.tf32 and node.a.dtype == torch.float32:
                node.tf32_from = tf32_from(node.out, options)
    if options.rounds_to_bfloat16:
        _narrow(graph, options)


def _narrow(graph: Graph, options: Options) -> None:
    """Library calls read and write bfloat16, as under autocast. The casts fuse into neighbours."""
    nodes: list[Node] = []
    narrowed: dict[Value, Value] = {}

    def narrow(value: Value) -> Value:
        if value not in narrowed:
            narrowed[value] = Value(f"{value.name}:bfloat16", value.shape, torch.bfloat16)
            narrowed[value].role = "prepared" if value.is_constant else "temp"
            nodes.append(Compute.copy(value, narrowed[value]))
        return narrowed[value]

    def is_needed_wide(value: Value) -> bool:
        """Whether it ends up in memory as it is."""
        copies = (user for user in users[value] if isinstance(user, Compute) and user.is_view)
        is_stored = value.role == "output" or any(
            isinstance(u, Recurrence) or (isinstance(u, Compute) and u.is_store)
            for u in users[value]
        )
        return is_stored or any(is_needed_wide(copy.out) for copy in copies)

    users = graph.users()
    for node in graph.nodes:
        if not (
            isinstance(node, LibraryCall)
            and node.out.dtype == torch.float32
            and is_fast(node, options)
        ):
            nodes.append(node)
            continue
        node.a, node.b = narrow(node.a), narrow(node.b)
        has_wide_residual = node.residual and node.residual.role == "input"
        if isinstance(node, Matmul) and (has_wide_residual or is_needed_wide(node.out)):
            nodes.append(node)  # cuBLASLt can write float32, which spares a cast
            continue
        node.bias = node.bias and narrow(node.bias)
        node.residual = node.residual and narrow(node.residual)
        wide = node.out
        node.out = narrowed[wide] = Value(wide.name, wide.shape, torch.bfloat16)
        wide.name += "@float32"
        nodes += [node, Compute.copy(node.out, wide)]
    graph.nodes = nodes


def _convolves(node: Node) -> bool:
    return isinstance(node, Compute) and any(o.operator.startswith("conv") for o in node.origins)


def _is_convolved(value: Value, user: Node) -> bool:
    if not (isinstance(user, Compute) and _convolves(user)):
        return False
    return any(x.value is value for r in expr.reductions(user.body) for x in expr.loads(r))


def _takes_any_type(user: Node) -> bool:
    """A result that is just this tensor would need a copy."""
    return isinstance(user, Compute) and not (user.is_view and user.out.role == "output")


def narrow_images(graph: Graph, options: Options) -> None:
    """What generated convolutions read and write is stored in bfloat16 too, as under autocast."""
    if not options.rounds_to_bfloat16:
        return
    users = graph.users()
    writers: dict[Value, list[Compute]] = {}
    for node in graph.nodes:
        if isinstance(node, Compute) and not isinstance(node.body, Pack):
            writers.setdefault(node.into[0] if node.into else node.out, []).append(node)
    for value, nodes in writers.items():
        is_free = value.role == "temp" and all(map(_takes_any_type, users[value]))
        is_image = any(map(_convolves, nodes)) or all(_is_convolved(value, u) for u in users[value])
        if is_free and is_image and value.dtype == torch.float32 and value.rank > 2:
            for part in (value, *(node.out for node in nodes)):
                part.dtype = torch.bfloat16
