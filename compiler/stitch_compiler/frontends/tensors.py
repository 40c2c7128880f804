"""Finds where in a module a tensor is kept, and shows export those that it would miss."""

from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from stitch_compiler.errors import CaptureError
from stitch_runtime import trees
from stitch_runtime.hooks import derived_weights
from stitch_runtime.overlaps import memory
from stitch_runtime.paths import held_tensors
from stitch_runtime.record import OLD


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for a tensor and the alias of it that export hands back."""
    return (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype)


def tensor_paths(root: torch.nn.Module) -> dict[tuple[object, ...], list[str]]:
    """Every dotted path to each tensor, by `identity`: through lists, dicts and objects too."""
    paths = defaultdict(list)
    for path, tensor in held_tensors(root):
        paths[identity(tensor)].append(path)
    return dict(paths)


@contextmanager
def attributes_as_buffers(root: torch.nn.Module) -> Iterator[None]:
    """Export lets `forward` change a buffer, but not a tensor that is a plain attribute."""
    plain = [
        (module, name, value)
        for module in root.modules()
        for name, value in vars(module).items()
        if type(value) is torch.Tensor and not hasattr(type(module), name)
    ]
    for module, name, value in plain:
        del vars(module)[name]
        torch.nn.Module.register_buffer(module, name, value, persistent=False)
    try:
        yield
    finally:
        for module, name, value in plain:
            delattr(module, name)
            vars(module)[name] = value


@contextmanager
def dropping_new_attributes(root: torch.nn.Module) -> Iterator[None]:
    """Export leaves behind those that `forward` adds, with fake tensors in them.

    New hooks go too, since an attribute may be what says that they are there.
    """
    tables: list[dict[Any, Any]] = [
        table for m in root.modules() for table in (vars(m), m._forward_hooks, m._forward_pre_hooks)
    ]
    known = [(table, set(table)) for table in tables]
    try:
        yield
    finally:
        for attributes, names in known:
            for name in attributes.keys() - names:
                del attributes[name]


def buffers_of(root: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(root.named_buffers(remove_duplicate=False))


def store_rebound(
    root: torch.nn.Module, before: dict[str, torch.Tensor], written: Container[int], result: Any
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Ends a trace with a write for each buffer that was replaced.

    Export adds those itself only for the root's own buffers, and not from an argument or a buffer.
    Gives the result, and the last value of each replaced tensor whose memory was `written`.
    """
    after, names = buffers_of(root), dict[int, str]()
    for path, old in before.items():
        first = names.setdefault(id(old), path)
        is_replaced = any(after.get(name) is not old for name in (first, path))
        if first != path and (is_replaced or memory(old) in written):
            raise CaptureError(
                f"forward changes a tensor that the module holds as both {first} and {path}. "
                "Keep it, or the submodule that has it, under one name."
            )
    rebound = {
        path: new.clone()
        for path, new in after.items()
        if (old := before.get(path, new)) is not new
        and (old.dtype, old.shape) == (new.dtype, new.shape)
    }
    left = {
        path + OLD: old.clone()
        for path in rebound
        if memory(old := before[path]) in written and _place(old) != _place(after[path])
    }
    olds = {memory(before[path]) for path in rebound}
    if not olds.isdisjoint(map(memory, trees.tensors_in(result))):
        result = trees.map_tensors(result, lambda t: t.clone() if memory(t) in olds else t)
    for path, new in rebound.items():
        if "." in path:
            before[path].copy_(new)
        else:
            setattr(root, path, new)
    return result, left


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return memory(tensor), tensor.storage_offset(), tensor.stride()


def _drop_derived(module: torch.nn.Module, *_: object) -> None:
    for name in derived_weights(module):
        vars(module).pop(name, None)


@contextmanager
def derived_weights_local(root: torch.nn.Module) -> Iterator[None]:
    """A weight that a hook works out lasts only for its module's call, and so is no state."""
    with ExitStack() as stack:
        for module in filter(derived_weights, root.modules()):
            held = {name: vars(module)[name] for name in derived_weights(module)}
            stack.callback(vars(module).update, held)
            _drop_derived(module)
            stack.enter_context(module.register_forward_hook(_drop_derived))
        yield
