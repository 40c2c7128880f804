"""Counts the operations and bytes of each site, from the shapes of the operators that it runs."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from stitch_profiles.marks import Site, Stack
from stitch_profiles.records import Work

MAX_OPERATORS = 12
_FREE = ("empty", "new_empty", "_unsafe_view", "resize_", "set_", "_local_scalar_dense", "lift")
_LOOKUPS = ("embedding", "index", "index_select", "gather", "take")
_MOVES = (*_LOOKUPS, "clone", "copy_", "_to_copy", "cat", "stack")
_FUSED_LAYERS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
_RECURRENT = ("_cudnn_rnn", "mkldnn_rnn_layer")


def tensor_bytes(shape: Iterable[int], strides: Iterable[int], itemsize: int) -> int:
    """An expanded axis is read once."""
    sizes = zip(shape, strides, strict=True)
    return itemsize * math.prod(size for size, stride in sizes if stride or not size)


def _bytes(tensor: torch.Tensor) -> int:
    return tensor_bytes(tensor.shape, tensor.stride(), tensor.element_size())


def _tensors(tree: Any) -> list[torch.Tensor]:
    tensors = (leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]


def _matmul_flops(func: Any, args: Any, kwargs: Any, result: Any) -> float:
    """0 for an operator that multiplies no matrices."""
    name, given = func.overloadpacket.__name__, _tensors(args)
    if "scaled_dot_product" in name and "backward" not in name and len(given) >= 3:
        query, key, value = given[:3]
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        scores = math.prod(query.shape[:-1]) * key.shape[-2] / (2 if named.get("is_causal") else 1)
        return 2.0 * scores * (query.shape[-1] + value.shape[-1])
    if name in _RECURRENT:
        weights = _tensors(args[1]) if name == "_cudnn_rnn" else given[1:3]
        return 2.0 * math.prod(given[0].shape[:-1]) * sum(w.numel() for w in weights if w.ndim == 2)
    if name in _FUSED_LAYERS:
        elements = sum(tensor.numel() for tensor in given[1:] if tensor.ndim == 2)
        tokens = math.prod(given[0].shape[:-1])
        return 2.0 * tokens * (elements + 2 * given[0].shape[-2] * given[0].shape[-1])
    formula = flop_registry.get(func.overloadpacket)
    return float(formula(*args, **kwargs, out_val=result)) if formula else 0.0


def _arithmetic(name: str, dtype: torch.dtype) -> str:
    if dtype is not torch.float32:
        return "float64" if dtype is torch.float64 else "half"
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    switch = cudnn.conv if "conv" in name else cudnn.rnn if name in _RECURRENT else matmul
    return "tf32" if switch.fp32_precision == "tf32" else "float32"


class FlopCounter(TorchDispatchMode):
    """Unlike PyTorch's own, it knows grouped-query attention and never fails the program."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = Counter[str]()
        """Of matmuls, convolutions and attention, by operator."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with suppress(Exception):
            self.flops[str(func)] += int(_matmul_flops(func, args, kwargs or {}, result))
        return result


@dataclass
class _Tally:
    matmuls: float = 0
    others: float = 0
    bytes: float = 0
    least_bytes: float = 0
    arithmetic: str = "scalar"
    operators: dict[str, None] = field(default_factory=dict)


class Counting(TorchDispatchMode):
    """Tallies operators under the site that `stack` is at."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stack = stack
        self._tallies: dict[Site, _Tally] = {}
        self._site = Site()
        # What this visit to the site has touched, with the bytes of each write that is unread.
        self._touched: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with suppress(Exception):  # an operator that cannot be counted must not fail the program
            self._count(func, args, kwargs or {}, result)
        return result

    def _count(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, written = func.overloadpacket.__name__, _tensors(result)
        if (
            func.is_view
            or torch.Tag.inplace_view in func.tags
            or name.startswith(_FREE)
            or not written
        ):
            return
        self._add(name, _tensors((args, kwargs)), written)
        tally = self._tallies[self._site]
        if flops := _matmul_flops(func, args, kwargs, result):
            tally.matmuls += flops
            tally.arithmetic = _arithmetic(name, written[0].dtype)
        elif name not in _MOVES:
            tally.others += max(tensor.numel() for tensor in [*written, *_tensors(args)[:1]])

    def _add(self, name: str, read: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        if self._site != self._stack.site:
            self._site = self._stack.site
            self._touched.clear()
        tally = self._tallies.setdefault(self._site, _Tally())
        if len(tally.operators) < MAX_OPERATORS:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in read[:4] or written[:1])
            tally.operators[f"{name.strip('_')}({shapes})"] = None
        limit = _bytes(written[0]) if name in _LOOKUPS else math.inf
        for tensor in read[name == "copy_" :]:
            size, storage = min(_bytes(tensor), limit), tensor.untyped_storage()
            tally.bytes += size
            # One kernel would read an input once, and keep in registers what it makes and uses.
            tally.least_bytes += -self._touched[storage] if storage in self._touched else size
            self._touched[storage] = 0
        for tensor in written:
            tally.bytes += _bytes(tensor)
            tally.least_bytes += _bytes(tensor)
            self._touched[tensor.untyped_storage()] = _bytes(tensor)

    def work(self) -> dict[Site, Work]:
        return {
            site: Work(
                t.matmuls or t.others, t.bytes, t.least_bytes, t.arithmetic, tuple(t.operators)
            )
            for site, t in self._tallies.items()
        }


def count(stack: Stack, call: Callable[[], object]) -> dict[Site, Work]:
    with Counting(stack) as counting:
        call()
    work: dict[Site, Work] = counting.work()
    return work
