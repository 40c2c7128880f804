"""Makes a graph of Dynamo's independent of the Python that it was traced from.

The graph is written out as the source of a module, which takes its weights in its constructor.
That file needs only torch, holds no values, and is stitched like any other.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.dynamo.checks import Checks, split_checks
from stitch_compiler.frontends.dynamo.growth import Growth, with_buffers
from stitch_compiler.frontends.dynamo.sizes import (
    Sizes,
    Varies,
    expression_of,
    idle_strides,
    reader,
    share_sizes,
)
from stitch_compiler.frontends.dynamo.source import is_usable, source_of
from stitch_compiler.frontends.dynamo.views import (
    assertions_in,
    is_written,
    split_views,
    tensors_of,
    value_of,
)
from stitch_runtime.subclasses import format_of

_TABLE = re.compile(r"_(?:modules|parameters|buffers)_")
_NUMBERS = (int, torch.SymInt, torch.SymBool)
_NO_ARITHMETIC = (torch._C._log_api_usage_once, torch._C._set_grad_enabled)


@dataclass(frozen=True)
class Standalone:
    """Inputs are given by their positions among those of Dynamo's graph."""

    source: str
    forms: str
    """What else a program depends on: the type of each tensor, and the shape of each weight."""
    device: torch.device
    arguments: dict[str, int]
    weights: dict[str, int]
    """By their paths in the module."""
    open_axes: list[str]
    """As `ARGUMENT:AXIS`."""
    longer_shapes: list[list[int]] | None
    """Of the arguments in another call that the graph holds for."""
    finish: Callable[..., Any]
    """Gives the graph's results from its inputs, followed by the module's results."""
    written: list[int]
    """The inputs that Dynamo's graph changes."""
    rows: Callable[[Sequence[Any]], tuple[int, ...]]
    """The batch size, where it alone gives the rows of 16-bit matmuls, as in decoding."""
    growth: Growth | None
    checks: Checks | None
    """What must hold before the module is called."""
    asserts: bool
    """Whether `finish` checks the values of results."""

    def arguments_among(
        self, inputs: Sequence[Any], stand_ins: Mapping[int, torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        """The module's arguments. An integer travels as the length of a tensor with no elements."""
        return tuple(
            stand_ins[position] if position in stand_ins else self._as_tensor(inputs[position])
            for position in self.arguments.values()
        )

    def _as_tensor(self, value: int | torch.Tensor) -> torch.Tensor:
        if isinstance(value, int):
            return torch.empty(value, 0, dtype=torch.bool, device=self.device)
        return value if value.device == self.device else value.to(self.device)


def _check_supported(graph: fx.Graph) -> None:
    for node in graph.nodes:
        value, is_input = value_of(node), node.op == "placeholder"
        if node.op in ("get_attr", "call_module"):
            raise CaptureError(f"its graph holds the subgraph or constant {node.target}")
        if is_input and not isinstance(value, torch.Tensor | torch.SymInt):
            raise CaptureError(f"its graph takes the object {node.target}")
        if not is_input and any(tensor.grad_fn for tensor in tensors_of(node)):
            raise CaptureError("gradients are wanted: call it under torch.no_grad()")
        name = getattr(node.target, "__name__", "")
        if name.endswith("_increment_nesting"):
            raise CaptureError("it uses vmap or another transform of torch.func")
        if value is None and name.lstrip("_").startswith("set_") and name != "_set_grad_enabled":
            raise CaptureError(f"it calls {name}, which changes a setting of PyTorch's")
    switches = [node.args[0] for node in graph.nodes if node.target is torch._C._set_grad_enabled]
    if switches and switches[-1] != torch.is_grad_enabled():
        raise CaptureError("it turns gradients on or off for its caller")


def _one_device(graph: fx.Graph) -> torch.device:
    """Work on the CPU that only leads to a GPU's, as a counter's does, is moved to the GPU."""
    devices = {tensor.device for node in graph.nodes for tensor in tensors_of(node)}
    device = max(devices, key=lambda each: each.type != "cpu", default=torch.device("cpu"))
    seen = [*filter(is_written, graph.find_nodes(op="placeholder"))]
    seen += graph.output_node().all_input_nodes
    if devices - {device, torch.device("cpu")} or any(
        tensor.device != device for node in seen for tensor in tensors_of(node)
    ):
        raise CaptureError("its results are not on one device")
    for node in graph.nodes:
        is_move = any(t.device != device for n in node.all_input_nodes[:1] for t in tensors_of(n))
        if is_move and node.target in ("to", "cuda", "type_as"):  # which stays a copy
            node.target, node.args = "to", node.args[:1]
            node.kwargs = {"dtype": value_of(node).dtype, "copy": True}
    return device


def _is_held(node: fx.Node) -> bool:
    return isinstance(value_of(node), torch.nn.Parameter) or "_buffers_" in str(node.target)


def _weight_paths(inputs: Sequence[fx.Node], device: torch.device) -> dict[fx.Node, str]:
    """Dynamo names an input after the way to it. A wrong guess of its role only costs time."""
    paths: dict[fx.Node, str] = {}
    for node in inputs:
        value, name = value_of(node), str(node.target).removesuffix("_")
        if _is_held(node) and value.device == device and all(type(n) is int for n in value.shape):
            path = ".".join(_TABLE.split(name)[1:])
            is_taken = any(
                f"{path}.".startswith(f"{other}.") or other.startswith(f"{path}.")
                for other in paths.values()
            )
            paths[node] = path if is_usable(path) and not is_taken else node.name
    return paths


def _fix_floats(graph: fx.Graph) -> None:
    """Dynamo may pass a Python float as a tensor. `float` has it guard the value instead."""
    for node in graph.find_nodes(op="call_method", target="item"):
        if isinstance(value := value_of(node), torch.SymFloat) and value.node.hint is not None:
            node.op, node.target, node.args = "call_function", operator.pos, (float(value),)


def _tidy(graph: fx.Graph) -> None:
    """Drop what computes nothing. Export could not tell whether an idle cast copies."""
    for node in reversed(graph.nodes):
        value = value_of(node)
        is_size = node.op != "placeholder" and isinstance(value, _NUMBERS)
        if node.target == "to" and is_written(node) and value is value_of(node.all_input_nodes[0]):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif not node.users and (is_size or node.target in _NO_ARITHMETIC):
            graph.erase_node(node)


def _batch_rows(graph: fx.Graph) -> list[sympy.Expr]:
    for node in graph.find_nodes(op="call_function", target=torch._C._nn.linear)[:1]:
        x, (batch, *others) = value_of(node), map(expression_of, value_of(node).shape)
        is_open = batch.is_Symbol and x.shape[0].node.hint is not None
        if x.itemsize == 2 and is_open and all(size.is_Integer for size in others):
            return [batch]
    return []


def standalone(traced: fx.GraphModule, varies: Varies, grows: bool = False) -> Standalone | None:
    """None if it computes nothing. Call it from a backend, since it adds to Dynamo's guards.

    With `grows`, the caller can keep what the graph appends to in buffers.
    """
    _check_supported(traced.graph)
    graph = fx.Graph()
    graph.output(graph.graph_copy(traced.graph, {}))
    _fix_floats(graph)
    checks = split_checks(graph, _is_held)
    _tidy(graph)
    inputs = kept = graph.find_nodes(op="placeholder")
    written = [place for place, node in enumerate(inputs) if is_written(node)]
    idle = idle_strides(inputs)
    share_sizes([node for node in inputs if not (_is_held(node) or node.name in idle)], varies)
    if made := grows and with_buffers(graph):
        graph, inputs, kept = made.graph, made.inputs, made.kept
        _tidy(graph)
    numbers, given, lengths = (made.numbers, made.given, made.lengths) if made else ([], [], set())
    rows = reader(inputs, _batch_rows(graph))
    asserts = bool(assertions_in(graph))
    finish = split_views(graph, inputs + given)
    if not (any(map(tensors_of, graph.output_node().all_input_nodes)) or written or made):
        return None
    device = _one_device(graph)
    weights = _weight_paths(inputs, device)
    needed = (node for node in kept + numbers if node.users or getattr(value_of(node), "ndim", 1))
    sizes = Sizes([node for node in needed if not (node in weights or node.name in idle)], lengths)
    if not (sizes.arguments or weights):
        raise CaptureError("its graph takes no tensor")
    inputs += numbers
    return Standalone(
        source_of(graph, weights, sizes),
        repr([format_of(t) if n in weights else t.dtype for n in inputs for t in tensors_of(n)]),
        device,
        {name: inputs.index(node) for node, name in sizes.arguments.items()},
        {path: inputs.index(node) for node, path in weights.items()},
        sizes.open_axes(),
        sizes.longer_shapes(),
        finish,
        written,
        rows,
        made.growth if made else None,
        checks,
        asserts,
    )
