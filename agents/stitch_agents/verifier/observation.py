"""What one call did, seen the same way on the reference and on the candidate."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils import _pytree as pytree

from stitch_agents.verifier.codes import bits
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_compiler.frontends.origins import is_random, moves_only
from stitch_runtime.paths import resolve

SAMPLE = 1 << 14
KEPT_ELEMENTS = 1 << 24
"""Of a result that is kept, to see whether the next call overwrites it."""
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "resize_")
_BOOKKEEPING = (*_ALLOCATIONS, "dropout", "dropout_", "flatten", "unflatten", "zero_", "fill_")


class UnusableResultError(Exception):
    """`forward` returned something that cannot be compared."""


def _lacks_keys(value: object) -> bool:
    """Whether it is a container that its library registered without names for its parts."""
    node = pytree.SUPPORTED_NODES.get(type(value))
    return node is not None and node.flatten_with_keys_fn is None


def _leaves(value: object, name: str) -> Iterator[tuple[str, Any]]:
    for path, leaf in pytree.tree_flatten_with_path(value, _lacks_keys)[0]:
        if _lacks_keys(leaf):
            parts = pytree.SUPPORTED_NODES[type(leaf)].flatten_fn(leaf)[0]
            named = dict(leaf) if isinstance(leaf, Mapping) else parts
            yield from _leaves(named, name + pytree.keystr(path))
        else:
            yield name + pytree.keystr(path), leaf


def outputs_of(returned: object) -> Tensors:
    """Each tensor or number that was returned, named as the caller would reach it."""
    found = {}
    for name, leaf in _leaves(returned, "output"):
        if type(leaf) in (torch.Tensor, torch.nn.Parameter):
            found[name] = leaf
        elif type(leaf) in (bool, int, float):
            found[name] = torch.tensor(leaf, dtype=torch.float64 if type(leaf) is float else None)
        elif leaf is not None and type(leaf) is not str:
            raise UnusableResultError(f"{name} is a {type(leaf).__name__}, not a plain tensor")
    return found


def held_tensors(module: torch.nn.Module, paths: Iterable[str]) -> Tensors:
    """Those of the paths that lead to a tensor in this module."""
    values = {path: resolve(module, path) for path in paths}
    return {path: value for path, value in values.items() if isinstance(value, torch.Tensor)}


def sample(tensor: torch.Tensor, seed: int, count: int = SAMPLE) -> torch.Tensor:
    """A copy of all of a small tensor, or of evenly spread elements that `seed` picks."""
    tensor, total = bits(tensor), tensor.numel()
    if total <= count:
        return tensor.detach().flatten().clone()
    return torch.take(tensor.detach(), _picks(total, seed, count, tensor.device))


@lru_cache(4)
def _picks(total: int, seed: int, count: int, device: torch.device) -> torch.Tensor:
    """A model's layers have few sizes."""
    return (torch.arange(count, device=device) * (total // count - 1 | 1) + seed % total) % total


def memory_orders(tensors: Tensors) -> dict[str, list[int]]:
    """Each tensor's axes, from the outermost in memory to the innermost."""
    return {
        name: [*(range(t.ndim) if t.is_contiguous() else t.dim_order())]
        for name, t in tensors.items()
    }


def laid_out(tensor: torch.Tensor, layout: str, example_order: Sequence[int]) -> torch.Tensor:
    """A private copy: "dense", "transposed", "sliced" and misaligned, or in the "example" order."""
    shape = list(tensor.shape)
    if layout in ("transposed", "example"):
        order = example_order if layout == "example" else range(tensor.ndim)[::-1]
        empty = torch.empty_permuted(shape, [*order], dtype=tensor.dtype, device=tensor.device)
        return empty.copy_(tensor)
    if layout == "sliced" and shape:
        padded = tensor.new_zeros([*shape[:-1], shape[-1] + 3])
        return padded[..., 1:-2].copy_(tensor)
    return tensor.clone(memory_format=torch.contiguous_format)


@cache
def _works(name: str) -> bool:
    """Whether an ATen operator computes, as against viewing, copying, allocating or drawing."""
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or name in _BOOKKEEPING:
        return False
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    return not any(moves_only(op) or is_random(op) for op in overloads)


def _count(event: Any) -> int:
    namespace, _, name = event.name.partition("::")
    return int(_works(name)) if namespace == "aten" else sum(map(_count, event.cpu_children))


@contextmanager
def counting_operators(counts: list[int]) -> Iterator[None]:
    """Append how many operators PyTorch ran, on any thread, before decomposing them."""
    everywhere = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    with profile(activities=[ProfilerActivity.CPU], experimental_config=everywhere) as trace:
        yield
    counts.append(sum(_count(event) for event in trace.events() or () if event.cpu_parent is None))


@contextmanager
def peak_memory(device: torch.device, peaks: list[int]) -> Iterator[None]:
    """On a GPU, append the most bytes that PyTorch held beyond those that it held before."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    yield
    peaks.append(torch.cuda.max_memory_allocated(device) - before)


def shares_memory(tensor: torch.Tensor, others: Mapping[str, torch.Tensor]) -> bool:
    memory = tensor.untyped_storage().data_ptr()
    return any(other.untyped_storage().data_ptr() == memory for other in others.values())
