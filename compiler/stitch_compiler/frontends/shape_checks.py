"""Checks of shapes that eager PyTorch makes, and that its fake tensors leave out.

Without them, a write to a KV cache of one sequence would be captured for every batch size.
"""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing


def _check_index_put(target: torch.Tensor, indices: list[Any], values: torch.Tensor) -> None:
    if all(index is None or index.dtype not in (torch.bool, torch.uint8) for index in indices):
        shape = torch.ops.aten.index.Tensor(target, indices).shape
        values.expand([*[1] * (values.ndim - len(shape)), *shape])


def _check_along(target: torch.Tensor, dim: int, index: torch.Tensor, values: torch.Tensor) -> None:
    if target.ndim and values.ndim:
        for axis, (size, given) in enumerate(zip(target.shape, values.shape, strict=True)):
            wanted = index.numel() if axis == dim % target.ndim else size
            torch._check(given == wanted, lambda: "the source does not have the shape of its place")


def check_written_shape(node: fx.Node) -> None:
    """Raises if the values do not fit, or else notes what that takes of the run-time sizes."""
    name = getattr(node.target, "__name__", "").partition(".")[0].rstrip("_")
    if name in ("index_put", "index_copy", "index_add"):
        fakes: Any = fx.node.map_arg(node.args, lambda operand: operand.meta["val"])
        with disable_proxy_modes_tracing():
            if name == "index_put":
                _check_index_put(*fakes[:3])
            else:
                _check_along(*fakes[:4])
