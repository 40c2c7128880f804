"""Has export trace through weights that are tensor subclasses, down to their inner tensors."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from stitch_runtime import paths
from stitch_runtime.subclasses import is_wrapper, plain_tensors, rewrapped

_proxy_call = proxy_tensor.proxy_call


def _through_wrappers(mode: Any, op: Any, is_early: bool, args: Any, kwargs: Any) -> Any:
    """Export meets an operator before the dispatcher would have handed it to a subclass.

    torchao's own operators are written out too: they take no float64, and hide their rounding.
    """
    wrapper = next(filter(is_wrapper, pytree.tree_leaves((args, kwargs))), None)
    if wrapper is not None or op.namespace == "torchao":
        with mode:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if wrapper is not None:
                return type(wrapper).__torch_dispatch__(op, (type(wrapper),), args, kwargs)
    return _proxy_call(mode, op, is_early, args, kwargs)


def _holder(wrapper: object) -> torch.nn.Module:
    """A module with the inner tensors as its buffers, by their names."""
    holder = torch.nn.Module()
    for path, tensor in plain_tensors({"": wrapper}).items():
        *outer, name = path.split(".")[1:]
        owner: Any = holder
        for part in outer:
            owner = owner._modules.setdefault(part, torch.nn.Module())
        owner._buffers[name] = tensor
    return holder


@contextmanager
def _moved(name: str, source: dict[str, Any], target: dict[str, Any], new: Any) -> Iterator[None]:
    """The entry leaves one table, and `new` stands in the other. Both keep their order."""
    with mock.patch.dict(source), mock.patch.dict(target, {name: new}):
        del source[name]
        yield


@contextmanager
def unwrapping(root: torch.nn.Module) -> Iterator[Callable[[], AbstractContextManager[Any]]]:
    """Shows export the inner tensors as buffers, under their own paths.

    It yields the context for `forward`, in which export's stand-ins for them are wrapped again.
    """
    wrappers = [
        (module, table, name, value)
        for module in root.modules()
        for table in (module._parameters, module._buffers, vars(module))
        for name, value in table.items()
        if is_wrapper(value)
    ]

    @contextmanager
    def wrapped_again() -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(proxy_tensor, "proxy_call", _through_wrappers))
            for module, table, name, value in wrappers:
                new = rewrapped(name, value, partial(paths.resolve, module))
                stack.enter_context(_moved(name, module._modules, table, new))
            yield

    with ExitStack() as stack:
        for module, table, name, value in wrappers:
            stack.enter_context(_moved(name, table, module._modules, _holder(value)))
        yield wrapped_again if wrappers else nullcontext


def failing_subclass(error: BaseException) -> str | None:
    """The name of the tensor subclass in whose own code the error arose, if it did in one's."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        kind = frame.f_locals.get("cls")
        if "__torch_" in frame.f_code.co_name and hasattr(kind, "__tensor_flatten__"):
            return str(getattr(kind, "__name__", kind))
    return None
