"""Makes results share memory as eager PyTorch's do, so that a caller's write reaches as far.

A program writes each result to a tensor of its own. Those that eager returns as an argument, a
tensor of the module's, another result or a view of any of these are exchanged for just that.
"""

from dataclasses import replace

import torch

from stitch_runtime import paths, trees
from stitch_runtime.aliasing import MAX_LAYOUTS
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.generated import Call, GeneratedClass, layout_of
from stitch_runtime.tracing import trace
from stitch_runtime.tracing.sharing import Shared, View


def _view_of(base: torch.Tensor, view: View, dtype: torch.dtype) -> torch.Tensor:
    offset = (int(base.storage_offset()) * base.itemsize + view.start) // dtype.itemsize
    if base.dtype is dtype and not (base.is_conj() or base.is_neg()):
        plain = base.as_strided(view.shape, view.strides, offset)
    else:
        empty = base.new_empty(0, dtype=dtype)
        plain = empty.set_(base.untyped_storage(), offset, view.shape, view.strides)
    signed = torch._neg_view(plain) if view.is_neg else plain
    return signed.conj() if view.is_conj else signed


def _gathered(shared: Shared, tensors: list[torch.Tensor]) -> torch.Tensor:
    """A tensor at the start of a storage that holds all these results. Often one of them is."""
    for view in shared.views:
        tensor = tensors[view.result]
        is_whole = tensor.nbytes == shared.nbytes and not (view.start or layout_of(tensor)[1])
        if is_whole and tensor.stride() == view.strides and not (view.is_conj or view.is_neg):
            return tensor
    base = tensor.new_empty(-(-shared.nbytes // tensor.itemsize))
    for view in shared.views:
        tensor = tensors[view.result]
        unexpanded = tuple(slice(None if stride else 1) for stride in view.strides)
        _view_of(base, view, tensor.dtype)[unexpanded].copy_(tensor[unexpanded])
    return base


class ResultAliases:
    """Found by running `forward` on fake tensors: once for each layout of the arguments, and for
    each shape too if there are views."""

    def __init__(self, generated: GeneratedClass) -> None:
        self._forward, self._state = generated.original.forward, generated.record.rebound
        self._known: dict[object, list[Shared]] = {}
        self._rebound: list[str] = []

    def forget(self) -> None:
        """For when the module has changed."""
        self._known.clear()

    def of(self, module: torch.nn.Module, call: Call) -> list[Shared]:
        """Before the call, since a result may be a tensor of the module's that it replaces."""
        state = {path: paths.resolve(module, path) for path in self._state}
        given = [*trees.tensors_in((call.args, dict(call.kwargs), state))]
        devices = [tensor.device for tensor in trees.tensors_in(state)]
        # An argument is known by its place in the call, which the order of keywords decides.
        layouts = (*call.kwargs, *devices, *map(layout_of, given))
        exact = (*call.kwargs, *devices, *((t.shape, t.stride()) for t in given))
        known = self._known.get(layouts) or self._known.get((exact, None))
        if known is None:
            seen = trace(self._forward, module, call.args, call.kwargs)
            if seen.error:
                raise NotCompiledError("forward cannot be traced for these arguments")
            known, self._rebound = seen.sharing.storages if seen.sharing else [], seen.rebound
            if len(self._known) >= MAX_LAYOUTS:
                del self._known[next(iter(self._known))]
            # At a size of 1, a call that copies at other sizes may return its operand.
            is_general = known and min(call.sizes.values(), default=2) > 1
            is_general = is_general and not any(shared.has_views for shared in known)
            self._known[layouts if is_general else (exact, None)] = known
        return [
            replace(shared, source=state[shared.source])
            if isinstance(shared.source, str) and shared.source in state
            else shared
            for shared in known
        ]

    def apply(
        self, storages: list[Shared], module: torch.nn.Module, call: Call, result: object
    ) -> object:
        given = [*trees.tensors_in((call.args, dict(call.kwargs)))]
        tensors = [*trees.tensors_in(result), *(paths.resolve(module, p) for p in self._rebound)]
        for shared in storages:
            source = shared.source
            if source is None:
                base = _gathered(shared, tensors) if shared.has_views else None
            elif isinstance(source, str):
                base = paths.resolve(module, source)
            else:
                base = given[source] if isinstance(source, int) else source
            for view in shared.views:
                if view.same_as not in (-1, view.result):
                    tensors[view.result] = tensors[view.same_as]
                elif base is not None:
                    dtype = tensors[view.result].dtype
                    tensors[view.result] = base if view.same_as < 0 else _view_of(base, view, dtype)
        remaining = iter(tensors)
        result = trees.map_tensors(result, lambda _: next(remaining))
        for path, tensor in zip(self._rebound, remaining, strict=True):
            paths.assign(module, path, tensor)
        return result
