"""Finds the batch size from which cuDNN really uses TF32 for a model's convolutions."""

from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from stitch_compiler.errors import UnsupportedError
from stitch_compiler.frontends.export import Captured
from stitch_compiler.ir.index import Index, Size, Var

aten = torch.ops.aten
_CONVOLUTIONS = {
    *(aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
}
_PROBE = 1 + 2.0**-12
"""TF32 makes it 1."""
_SMALL_BATCHES = (1, 2, 3, 4, 7)
"""Powers of two follow. The Verifier's trials are among these."""


def _distinct_convolutions(captured: Captured) -> list[fx.Node]:
    found = {
        str((node.target, fx.map_arg((node.args, node.kwargs), lambda n: n.meta["val"]))): node
        for node in captured.graph.nodes
        if getattr(node.target, "overloadpacket", None) in _CONVOLUTIONS
        and node.meta["val"].dtype == torch.float32
    }
    return list(found.values())


def _is_exact(captured: Captured, conv: fx.Node, batch: int, device: torch.device) -> bool:
    """Whether PyTorch keeps float32's digits. It does not at a size that the model cannot take."""
    sizes = captured.symbols.sizes.values()
    batches: dict[Var | Size, Index] = {size: Index.of(batch) for size in sizes if size.is_batch}

    def number(size: int | torch.SymInt) -> int:
        return captured.symbols.index(size).replace(batches.get).example

    def zeros(node: fx.Node) -> Any:
        if not isinstance(like := node.meta["val"], torch.Tensor):
            return number(like)
        order = sorted(range(like.ndim), key=lambda dim: -number(like.stride()[dim]))
        return torch.empty_permuted([*map(number, like.shape)], order, device=device).zero_()

    assert callable(conv.target)
    try:
        (image, weight, *rest), named = tree_map_only(fx.Node, zeros, (conv.args, conv.kwargs))
        weight[0, 0] = 1
        largest = float(conv.target(image.fill_(_PROBE), weight, *rest, **named).max())
    except (RuntimeError, IndexError, UnsupportedError):
        return False
    return abs(largest - round(largest) * _PROBE) < largest * 2.0**-16


def min_tf32_batch(captured: Captured, device: torch.device) -> int:
    """From this size up to the example's, all that use TF32 at the example's size do so.

    It is 1 if that holds for all sizes, or if none uses TF32 there.
    """
    sizes = captured.symbols.sizes.values()
    least = full = next((size.example for size in sizes if size.is_batch), 1)
    tried = {*_SMALL_BATCHES, *(1 << n for n in range(full.bit_length()))}
    convolutions = _distinct_convolutions(captured) if full > 1 else []
    rounding = [conv for conv in convolutions if not _is_exact(captured, conv, full, device)]
    for batch in sorted((batch for batch in tried if batch < full), reverse=True):
        if any(_is_exact(captured, conv, batch, device) for conv in rounding):
            break
        least = batch
    return least
