"""Runs a captured graph: in float64 for the truth, or as PyTorch would for its own error."""

from collections.abc import Container, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, Self

import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stitch_agents.verifier.routing import Routes, Routing, exact_grouped_mm
from stitch_compiler.frontends.export import Captured
from stitch_compiler.frontends.origins import is_random
from stitch_compiler.frontends.quantised import FORMULAS
from stitch_runtime import paths

aten = torch.ops.aten
_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
_CONVOLUTIONS = ("convolution", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123"))
_ROUNDED = {"tf32": _CONVOLUTIONS, "tf32_matmul": ("linear", "matmul", "mm", "bmm")}
"""By the needs in a record."""

_CASTS = (aten._to_copy, aten.to, aten.type_as)
_EXACT = FORMULAS | {aten._int_mm.default: lambda a, b: a.double() @ b.double()}
_EXACT[aten._grouped_mm.default] = exact_grouped_mm
"""For the operators that take no float64."""


def widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _as_tf32(value: Any) -> Any:
    if not (isinstance(value, torch.Tensor) and value.dtype == torch.float32):
        return value
    rounded = ((value.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return rounded.where(value.isfinite(), value)


class RoundingToTf32(TorchFunctionMode):
    """Operators round their operands as cuDNN and cuBLAS may, even if those would not here."""

    def __init__(self, needs: Container[str]) -> None:
        super().__init__()
        self.operators = {name for need in _ROUNDED if need in needs for name in _ROUNDED[need]}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").partition(".")[0] in self.operators:
            args = (*map(_as_tf32, args[:2]), *args[2:])
        return func(*args, **(kwargs or {}))


def is_narrowing_cast(node: fx.Node) -> bool:
    if getattr(node.target, "overloadpacket", None) not in _CASTS:
        return False
    source, result = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return bool(result.dtype in _WIDER and result.dtype.itemsize < source.dtype.itemsize)


@lru_cache(2)
def _survey(graph: fx.Graph) -> tuple[dict[fx.Node, list[fx.Node]], set[fx.Node]]:
    """What each node is the last to read, and the nodes that draw. A graph is run many times."""
    operators = (node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    last_uses = fx.Interpreter(torch.nn.Module(), graph=graph).user_to_last_uses
    return last_uses, {node for node in operators if is_random(node.target)}


class Interpreter(fx.Interpreter):
    """With `exact`, every cast is promoted too, which `module.double()` cannot do.

    With `keeps_casts`, a cast to fewer bits still rounds.
    """

    def __init__(
        self,
        captured: Captured,
        module: torch.nn.Module,
        device: torch.device,
        *,
        exact: bool,
        keeps_casts: bool,
        routing: Routing | None,
    ) -> None:
        super().__init__(torch.nn.Module(), garbage_collect_values=False, graph=captured.graph)
        self._last_uses, self._draws = _survey(captured.graph)
        self._captured, self._owner, self._device = captured, module, device
        self._exact, self._keeps_casts = exact, keeps_casts
        self._routing = routing
        self.routes: Routes | None = {}
        """Those of this call. With None, PyTorch's own operators choose."""
        self.unrounded = {node for chain in captured.roundings for node in chain if exact}
        """The operators that would round an activation to codes, and here do not."""

    def given(self, tensors: Mapping[str, torch.Tensor]) -> Self:
        """Start a call. `tensors` has the arguments, and overrides the module's own."""
        self.env = dict.fromkeys(self.graph.find_nodes(op="placeholder"))
        for node, placeholder in self._captured.placeholders.items():
            value = tensors.get(placeholder.name, placeholder.literal)
            value = paths.resolve(self._owner, placeholder.name) if value is None else value
            self.env[node] = value.detach().to(self._device)
        return self

    def store(self, node: fx.Node, value: Any) -> None:
        """For a caller of `run_node`: keep the node's result, and free what it was last to read."""
        self.env[node] = value
        for dead in self._last_uses.get(node, ()):
            del self.env[dead]

    def run_with(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        """As `run_node`, with these in place of what is stored."""
        stored = self.env
        self.env = {n: values[n] if n in values else stored[n] for n in node.all_input_nodes}
        try:
            return self.run_node(node)
        finally:
            self.env = stored

    def keeping_generators(self, node: fx.Node) -> AbstractContextManager[Any]:
        """So that another interpreter draws the same numbers for this node."""
        gpus = [self._device] if self._device.type == "cuda" else []
        return torch.random.fork_rng(gpus) if node in self._draws else nullcontext()

    def call(self, tensors: Mapping[str, torch.Tensor]) -> tuple[Any, dict[str, torch.Tensor]]:
        """What `forward` returns, and what it updates."""
        self.given(tensors)
        for node in self.graph.nodes:
            if node.op not in ("placeholder", "output"):
                result = self.run_node(node)
                if self._routing and self.routes is not None:
                    result = self._routing.with_codes(node, result, self.routes, exact=self._exact)
                self.store(node, result)
        parts = (self._captured.returns, self._captured.updates)
        returned, updates = pytree.tree_map_only(fx.Node, self.env.__getitem__, parts)
        for name, method, axes in self._captured.aliasing.get("reshaped", ()):
            updates[name] = getattr(updates.get(name, tensors[name]).detach(), method)(*axes)
        self.env = {}
        return returned, updates

    def _operand(self, given: Any) -> Any:
        value = self.env[given] if isinstance(given, fx.Node) else given
        return self._device if isinstance(value, torch.device) else value

    def run_node(self, n: fx.Node) -> Any:
        if n.op != "call_function":
            return super().run_node(n)
        op: Any = aten.reshape.default if n.target is aten.view.default else n.target
        if op is aten._assert_tensor_metadata.default:
            return None
        operands: Any = fx.node.map_aggregate((n.args, n.kwargs), self._operand)
        if n in self.unrounded and op.overloadpacket in (aten.round, *_CASTS):
            return operands[0][0]
        if n in self._draws:
            # Drawn in the original's type, so that the same seed gives the same numbers.
            def narrow(value: Any, node: Any) -> Any:
                return (
                    value.to(node.meta["val"].dtype) if isinstance(value, torch.Tensor) else value
                )

            operands = (tuple(map(narrow, operands[0], n.args)), operands[1])
        elif self._exact:
            op, operands = _EXACT.get(op, op), fx.node.map_aggregate(operands, widen)
        if self._routing and self.routes is not None:
            op = self._routing.operator(n, self.routes, exact=self._exact) or op
        result = op(*operands[0], **operands[1])
        if self._keeps_casts and is_narrowing_cast(n):
            return result.to(n.meta["val"].dtype)
        return result
