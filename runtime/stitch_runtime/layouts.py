"""Gives results the memory order that eager PyTorch would give them.

A program writes the order that eager gave when it was stitched. Eager's follows its operands, so it
differs where the arguments or the weights have since become channels-last, say.
"""

import torch

from stitch_runtime import trees
from stitch_runtime.generated import Call, GeneratedClass, Layout, layout_of
from stitch_runtime.tracing import trace


def _in_order(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    order, has_gaps = layout
    if has_gaps or len(order) != tensor.ndim or tensor.permute(order).is_contiguous():
        return tensor
    new = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return new.copy_(tensor)


class ResultLayouts:
    """Found for each layout of the arguments, by running `forward` on fake tensors."""

    def __init__(self, generated: GeneratedClass) -> None:
        self._forward = generated.original.forward
        self._known: dict[tuple[Layout, ...], list[Layout]] = {}

    def forget(self) -> None:
        """For when the weights have changed."""
        self._known.clear()

    def apply(self, module: torch.nn.Module, call: Call, result: object) -> object:
        if all(sum(size > 1 for size in each.shape) <= 1 for each in trees.tensors_in(result)):
            return result  # it has one order only
        key = tuple(map(layout_of, call.inputs.values()))
        if key not in self._known:
            eager = trace(self._forward, module, call.args, call.kwargs).result
            self._known[key] = [*map(layout_of, trees.tensors_in(eager))]
        pairs = zip(trees.tensors_in(result), self._known[key], strict=False)
        wanted = {id(tensor): (tensor, layout) for tensor, layout in pairs}
        new = {identity: _in_order(*pair) for identity, pair in wanted.items()}
        if all(new[identity] is tensor for identity, (tensor, _) in wanted.items()):
            return result
        return trees.map_tensors(result, lambda tensor: new.get(id(tensor), tensor))
