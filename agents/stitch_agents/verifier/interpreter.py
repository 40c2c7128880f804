"""Runs a captured graph: in float64 for the truth, or as PyTorch would for its own error."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stitch_compiler.frontends.export import Captured
from stitch_compiler.frontends.origins import is_random
from stitch_runtime import baked

aten = torch.ops.aten
_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
_CONVOLUTIONS = ("convolution", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123"))

Checkpoint = Callable[[str, torch.Tensor], torch.Tensor]
"""Is shown each named tensor, and returns what later operators get in its place."""


def widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_WIDER.get(value.dtype, value.dtype))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _as_tf32(value: Any) -> Any:
    if not (isinstance(value, torch.Tensor) and value.dtype == torch.float32):
        return value
    rounded = ((value.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return rounded.where(value.isfinite(), value)


class RoundingToTf32(TorchFunctionMode):
    """Convolutions round their operands as cuDNN may, even if it would not here."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").partition(".")[0] in _CONVOLUTIONS:
            args = (*map(_as_tf32, args[:2]), *args[2:])
        return func(*args, **(kwargs or {}))


class Interpreter(fx.Interpreter):
    """With `exact`, every cast is promoted too, which `module.double()` cannot do."""

    def __init__(
        self,
        captured: Captured,
        module: torch.nn.Module,
        device: torch.device,
        *,
        exact: bool,
        checkpoint: Checkpoint = lambda _, value: value,
    ) -> None:
        super().__init__(torch.nn.Module(), graph=captured.graph)
        self.extra_traceback = False
        self._captured, self._owner, self._device = captured, module, device
        self._exact, self._checkpoint = exact, checkpoint

    def call(self, tensors: Mapping[str, torch.Tensor]) -> tuple[Any, dict[str, torch.Tensor]]:
        """What `forward` returns, and what it updates. `tensors` overrides the module's own."""
        known: dict[fx.Node, Any] = dict.fromkeys(self.graph.find_nodes(op="placeholder"))
        for node, placeholder in self._captured.placeholders.items():
            value = tensors.get(placeholder.name, placeholder.literal)
            value = baked.resolve(self._owner, placeholder.name) if value is None else value
            known[node] = value.detach().to(self._device)
        nodes: Any = self.graph.output_node().args[0]
        results = self.run(initial_env=known, enable_io_processing=False)
        values = dict(zip(nodes, results, strict=True))
        parts = (self._captured.returns, self._captured.updates)
        returned, updates = pytree.tree_map_only(fx.Node, values.__getitem__, parts)
        return (pytree.tree_map(widen, returned) if self._exact else returned), updates

    def run_node(self, n: fx.Node) -> Any:
        if n.op != "call_function":
            return super().run_node(n)
        op: Any = aten.reshape.default if n.target is aten.view.default else n.target
        if op is aten._assert_tensor_metadata.default:
            return None
        operands = self.fetch_args_kwargs_from_env(n)
        operands = pytree.tree_map_only(torch.device, lambda _: self._device, operands)
        if isinstance(op, torch._ops.OpOverload) and is_random(op):
            # Drawn in the original's type, so that the same seed gives the same numbers.
            def narrow(value: Any, node: Any) -> Any:
                return (
                    value.to(node.meta["val"].dtype) if isinstance(value, torch.Tensor) else value
                )

            operands = (tuple(map(narrow, operands[0], n.args)), operands[1])
        elif self._exact:
            operands = pytree.tree_map(widen, operands)
        result = op(*operands[0], **operands[1])
        if isinstance(result, torch.Tensor) and n in self._captured.origins:
            return self._checkpoint(self._captured.origins[n].name, result)
        return result
