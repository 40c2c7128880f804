"""Stands in for functions that compute what can be compiled, in a way that cannot be traced."""

import operator
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import _meta_registrations
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional
from torch.nn.modules import transformer
from torch.utils import _pytree as pytree

from stitch_compiler.frontends.origins import is_torch_file, is_users_file
from stitch_compiler.frontends.recurrent import keeping_layers_whole
from stitch_compiler.frontends.tensors import derived_weights_local
from stitch_runtime import paths

_embedding_bag = functional.embedding_bag
_max_pool1d, _adaptive_avg_pool1d = torch.max_pool1d, functional.adaptive_avg_pool1d
_DATA: Any = torch.Tensor.data


def _length(value: Any) -> Any:
    """Python's `len` makes an int of a run-time size, which fixes it."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def namespaces(root: torch.nn.Module) -> Iterator[dict[str, Any]]:
    """The globals of the user's files, and of those of other libraries that hold a `forward`."""
    for names in map(paths.namespace, map(type, root.modules())):
        if not is_torch_file(names.get("__file__") or ""):
            yield names
    for names in [getattr(module, "__dict__", {}) for module in sys.modules.copy().values()]:
        if isinstance(file := names.get("__file__"), str) and is_users_file(file):
            yield names


def _data(tensor: torch.Tensor) -> Any:
    """Tracing loses sight of what is read or written through `.data`."""
    return tensor.detach() if is_fake(tensor) else _DATA.__get__(tensor)


def _is_said_causal(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    """PyTorch reads the mask's values to find out. The mask alone gives the same result."""
    return is_causal is True


def _bags(
    input: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> torch.Tensor:
    """Bags of one size are a reduction. PyTorch hides that in offsets."""
    is_plain = offsets is None and max_norm is None and padding_idx is None
    if not (is_plain and input.ndim == 2 and per_sample_weights is None and mode != "max"):
        options = (max_norm, norm_type, scale_grad_by_freq, mode, sparse, per_sample_weights)
        return _embedding_bag(input, weight, offsets, *options, include_last_offset, padding_idx)
    rows = functional.embedding(input, weight)
    return rows.sum(1) if mode == "sum" else rows.mean(1)


def _is_open(*sizes: object) -> bool:
    return any(isinstance(size, torch.SymInt) for size in pytree.tree_leaves(sizes))


def _pool_as_image(x: torch.Tensor, *geometry: Any, **named: Any) -> torch.Tensor:
    """The 1-D operator fixes its input's length, and the 2-D one does not."""
    if len(geometry) != 5 or not _is_open(x.shape[-1]):
        return _max_pool1d(x, *geometry, **named)
    kernel, stride, padding, dilation = (pytree.tree_leaves(each) for each in geometry[:4])
    window = ([1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation])
    return torch.max_pool2d(x.unsqueeze(-2), *window, geometry[4]).squeeze(-2)


def _average_as_image(input: torch.Tensor, output_size: Any) -> torch.Tensor:
    """The 1-D operator fixes its result's length."""
    if not _is_open(output_size):
        return _adaptive_avg_pool1d(input, output_size)
    size: Any = [1, *pytree.tree_leaves(output_size)]
    return functional.adaptive_avg_pool2d(input.unsqueeze(-2), size).squeeze(-2)


def _zero_padding(
    encoder: Any, layer: Any, args: object, kwargs: dict[str, Any], output: torch.Tensor
) -> torch.Tensor:
    """Untraced, an encoder drops padding if all of it is at the ends, and gives zeros there."""
    mask = kwargs.get("src_key_padding_mask")
    if (
        mask is None
        or kwargs.get("src_mask") is not None
        or output.ndim != 3
        or layer.training
        or torch.is_autocast_enabled()
        or not (encoder.use_nested_tensor and torch.backends.mha.get_fastpath_enabled())
    ):
        return output
    padding = mask != 0
    if encoder.mask_check:
        padding = padding & ((padding.cumsum(1) > 0) == padding).all()
    return output.masked_fill(padding[..., None], 0)


@contextmanager
def tracing(root: torch.nn.Module) -> Iterator[None]:
    """For every run of `forward` on fake tensors."""
    with ExitStack() as stack:
        for names in namespaces(root):
            if "len" not in names:
                names["len"] = _length
                stack.callback(names.pop, "len")
        for part in root.modules():
            if isinstance(part, torch.nn.TransformerEncoder) and len(part.layers):
                hook = partial(_zero_padding, part)
                stack.enter_context(part.layers[-1].register_forward_hook(hook, with_kwargs=True))
        stack.enter_context(
            mock.patch.object(transformer, "_detect_is_causal_mask", _is_said_causal)
        )
        stack.enter_context(mock.patch.object(functional, "embedding_bag", _bags))
        stack.enter_context(mock.patch.object(functional, "adaptive_avg_pool1d", _average_as_image))
        stack.enter_context(mock.patch.object(torch, "max_pool1d", _pool_as_image))
        # torch 2.11 asks whether a pool's stride divides the size, and so fixes that remainder.
        stack.enter_context(mock.patch.object(_meta_registrations, "div_rtn", operator.floordiv))
        stack.enter_context(mock.patch.object(torch.Tensor, "data", property(_data, _DATA.__set__)))
        # A compiled kernel would read a fake tensor's memory.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(derived_weights_local(root))
        stack.enter_context(keeping_layers_whole(root))
        yield
