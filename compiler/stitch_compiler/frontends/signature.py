"""Says what each input and output of an exported graph is, in the module's own terms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.tensors import identity, tensor_paths

MAX_LITERAL = 4096
"""Elements in a tensor that is written into the wrapper, because the module does not hold it."""


@dataclass(frozen=True)
class Placeholder:
    name: str
    kind: Literal["argument", "state", "weight", "literal"]
    literal: torch.Tensor | None = None


def placeholders_of(
    program: ExportedProgram,
    module: torch.nn.Module,
    tensors: Mapping[str, torch.Tensor],
    arguments: object,
) -> dict[fx.Node, Placeholder]:
    signature = program.graph_signature
    changed = {spec.target for spec in signature.output_specs}
    names = {id(tensor): name for name, tensor in tensors.items()}
    leaves = iter(pytree.tree_leaves(arguments))
    paths = tensor_paths(module)
    found = {}
    for node, spec in zip(
        program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
    ):
        if spec.kind == InputKind.USER_INPUT:
            if name := names.get(id(next(leaves))):
                found[node] = Placeholder(name, "argument")
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            found[node] = Placeholder(
                str(spec.target), "state" if spec.target in changed else "weight"
            )
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            tensor: Any = program.constants[str(spec.target)]
            if held := paths.get(identity(tensor)):
                found[node] = Placeholder(held[0], "state" if spec.target in changed else "weight")
            elif tensor.numel() <= MAX_LITERAL and not tensor.is_complex():
                count = sum(placeholder.kind == "literal" for placeholder in found.values())
                found[node] = Placeholder(f"literal:{count}", "literal", tensor)
            else:
                raise CaptureError(
                    f"forward uses a {list(tensor.shape)} tensor that the module does not hold. "
                    "Make it an attribute or a buffer."
                )
        else:
            raise CaptureError(
                "forward has side effects, or uses objects, that cannot be captured."
            )
    # An argument may share its name with a weight. A path may start with a dot, to tell them apart.
    for node, known in found.items():
        if known.kind != "argument" and known.name in names.values():
            found[node] = replace(known, name=f".{known.name}")
    return found


def outputs_of(
    program: ExportedProgram, placeholders: Mapping[fx.Node, Placeholder]
) -> tuple[Any, dict[str, fx.Node]]:
    signature = program.graph_signature
    nodes = dict(
        zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    )
    by_target = {nodes[node].target or node.name: p.name for node, p in placeholders.items()}
    results: Any = program.graph.output_node().args[0]
    returned, updates = [], {}
    for result, spec in zip(results, signature.output_specs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(result)
        else:
            updates[by_target[spec.target]] = result
    result, left = pytree.tree_unflatten(returned, program.call_spec.out_spec)  # `store_rebound`'s
    return result, updates | left
