"""Describes the original's graph and the GPU, for a language model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from stitch_agents.coder.compiler import wrapper_path
from stitch_agents.jobs import Describe, JobError, Result, Status
from stitch_agents.jobs.graph import Graph, Operator
from stitch_agents.models.capturing import capture_model
from stitch_agents.models.context import Context
from stitch_agents.models.probe import probe
from stitch_agents.models.submodules import load_model
from stitch_agents.verifier.flags import float32_precisions
from stitch_compiler.frontends.export import Captured
from stitch_compiler.frontends.origins import is_random, moves_only
from stitch_runtime.generated import target_of


def _size(captured: Captured, size: int | torch.SymInt) -> str:
    """In the example. Tracing takes a batch of 1 as one of 2."""
    examples = {symbol: each.example for symbol, each in captured.symbols.sizes.items()}
    return str(size if isinstance(size, int) else size.node.expr.subs(examples))


def _type(captured: Captured, value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(_type(captured, each) for each in value)})"
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    sizes = ", ".join(_size(captured, size) for size in value.shape)
    return f"{str(value.dtype).removeprefix('torch.')}[{sizes}]"


def _operator(captured: Captured, node: fx.Node) -> Operator:
    def is_named(other: fx.Node) -> bool:
        return other in captured.origins or other in captured.placeholders

    def spell(value: Any) -> str:
        if isinstance(value, fx.Node):
            size = value.meta.get("val")
            spelt = _size(captured, size) if isinstance(size, torch.SymInt) else value
            return captured.name(value) if is_named(value) else str(spelt)
        return (
            f"[{', '.join(map(spell, value))}]" if isinstance(value, tuple | list) else repr(value)
        )

    origin = captured.origins[node]
    arguments = [*map(spell, node.args), *(f"{k}={spell(v)}" for k, v in node.kwargs.items())]
    return Operator(
        f"{origin.operator}({', '.join(arguments)})",
        _type(captured, node.meta.get("val")),
        [captured.name(read) for read in node.all_input_nodes if is_named(read)],
        f"{Path(origin.file).name}:{origin.line}",
        torch.Tag.pointwise in getattr(node.target, "tags", ()),
        isinstance(node.target, torch._ops.OpOverload) and moves_only(node.target),
    )


def graph_of(captured: Captured, empty: Graph) -> Graph:
    given = captured.placeholders.items()
    tensors = {tensor.name: _type(captured, node.meta.get("val")) for node, tensor in given}
    operators: dict[str, Operator] = {}
    for node, origin in captured.origins.items():  # an operator shares its first result's name
        operators.setdefault(origin.name, _operator(captured, node))
    draws = [
        origin.name
        for node, origin in captured.origins.items()
        if isinstance(node.target, torch._ops.OpOverload) and is_random(node.target)
    ]
    return replace(empty, tensors=tensors, operators=operators, draws=draws)


def _gpu(context: Context) -> str:
    if not context.on_gpu:
        return ""
    gpu: Any = torch.cuda.get_device_properties(context.device)
    return (
        f"{gpu.name}, {target_of(context.device)}: {gpu.multi_processor_count} SMs, "
        f"{gpu.shared_memory_per_block_optin >> 10} KB of shared memory for a block at most, "
        f"{gpu.L2_cache_size >> 20} MB of L2"
    )


def describe(context: Context, request: Describe) -> Result:
    model = load_model(context)
    if request.probe:
        probe(model)
    tf32 = [kind for kind in ("matmuls", "convolutions") if float32_precisions()[kind] == "tf32"]
    graph = Graph(model.name, wrapper_path(context.job, model).name, _gpu(context), tf32=tf32)
    try:
        graph = graph_of(capture_model(context, model), graph)
    except JobError as failure:
        if failure.findings[0].code != "cannot-capture" or context.job.candidate is None:
            raise
    return Result(Status.CORRECT, graph=graph)
