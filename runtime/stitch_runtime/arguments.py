"""Checks a call's arguments against the record, and reads the run-time sizes from them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stitch_runtime import containers, trees
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.record import Record, Tree


def bind(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Every parameter's value, by name, with defaults filled in. `signature` lacks `self`."""
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


class Arguments:
    def __init__(self, record: Record, forward: Callable[..., Any]) -> None:
        self._record = record
        _, *parameters = inspect.signature(forward).parameters.values()
        self._signature = inspect.Signature(parameters)
        plain = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self.shapes = {leaf["tensor"]: leaf["shape"] for leaf in record.argument_tensors()}
        self._positional = tuple(p.name for p in parameters) if plain else None
        kinds = (each for each in containers.within(record.arguments) if type(each) is dict)
        self._has_objects = any("fields" in each for each in kinds)

    def unbind(self, values: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that give the parameters these values."""
        bound = self._signature.bind_partial()
        bound.arguments.update(values)
        return bound.args, bound.kwargs

    def values(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Each parameter's, by its name."""
        if not kwargs and self._positional and len(args) == len(self._positional):
            return dict(zip(self._positional, args, strict=True))
        return bind(self._signature, args, kwargs)

    def check(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
        """The tensors by their names in the program, and the sizes."""
        values = self.values(args, kwargs)
        if values.keys() != self._record.arguments.keys():
            raise NotCompiledError("forward's parameters have changed")
        found: list[tuple[Tree, torch.Tensor]] = []
        for name, tree in self._record.arguments.items():
            trees.match(tree, values[name], name, found)

        if self._has_objects and (attribute := containers.beyond_constructor(values)):
            raise NotCompiledError(f"{attribute} is not what its constructor would make it")

        sizes: dict[str, int] = {}
        for leaf, tensor in found:
            _check_tensor(leaf, tensor, sizes)
        for name, (least, greatest) in self._record.sizes.items():
            if sizes[name] < least or (greatest is not None and sizes[name] > greatest):
                limits = f"{least} or more" if greatest is None else f"{least} to {greatest}"
                raise NotCompiledError(f"{name} is {sizes[name]}, and was compiled for {limits}")
        for condition in self._record.conditions:
            if not trees.holds(condition, sizes):
                raise NotCompiledError(f"the sizes do not meet the condition {condition}")
        return {leaf["tensor"]: tensor for leaf, tensor in found}, sizes


def _check_tensor(leaf: Tree, tensor: torch.Tensor, sizes: dict[str, int]) -> None:
    name = leaf["tensor"]
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise NotCompiledError(f"{name} is not a dense tensor")
    if tensor.dtype is not getattr(torch, leaf["dtype"]):
        raise NotCompiledError(f"{name} is {tensor.dtype}, and was compiled as {leaf['dtype']}")
    expected = [
        sizes.setdefault(size, given) if isinstance(size, str) else size
        for size, given in zip(leaf["shape"], tensor.shape, strict=False)
    ]
    if len(expected) != len(leaf["shape"]) or expected != list(tensor.shape):
        shape = ", ".join(map(str, leaf["shape"]))
        raise NotCompiledError(f"{name} has another shape than the ({shape}) it was compiled for")
