"""Exports a module, with its batch size and any other axes that were asked for left open."""

import inspect
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import cached_property, partial
from io import StringIO
from typing import Any

import torch
from torch import fx
from torch.export import Dim, ShapesCollection
from torch.utils import _pytree as pytree

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.functional import functional
from stitch_compiler.frontends.origins import name_nodes, user_frame
from stitch_compiler.frontends.probe import probe
from stitch_compiler.frontends.quantised import activation_roundings, merge_repeats
from stitch_compiler.frontends.signature import (
    Placeholder,
    outputs_of,
    placeholders_of,
)
from stitch_compiler.frontends.sizes import Axes, Symbols, open_sizes
from stitch_compiler.frontends.subclasses import failing_subclass
from stitch_compiler.frontends.tracer import Tracer, is_about_values
from stitch_compiler.ir.graph import Origin
from stitch_runtime import arguments, trees
from stitch_runtime.record import AliasRecord, Tree

LARGE_EXAMPLE = 1 << 28
"""Bytes of example inputs from which a capture keeps their form alone."""


@dataclass(frozen=True)
class Call:
    """The arguments of one call, with their tensors named after the parameters that take them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]
    device: torch.device | None = None
    """Where it is traced, if not where the module's weights are."""

    @staticmethod
    def of(module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Call":
        trees.register_dataclasses((args, dict(kwargs)))
        signature = inspect.signature(module.forward)
        bound = signature.bind(*args, **kwargs)
        for name, parameter in signature.parameters.items():  # or it would become a constant
            if name not in bound.arguments and [*trees.tensors_in(parameter.default)]:
                bound.arguments[name] = parameter.default
        # Each place gets a tensor object of its own, so that it can be told by identity.
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, torch.Tensor.detach, (bound.args, bound.kwargs)
        )
        return Call(args, dict(kwargs), arguments.bind(signature, args, kwargs))

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {
            name + pytree.keystr(path): leaf
            for name, value in self.named.items()
            for path, leaf in pytree.tree_flatten_with_path(value)[0]
            if isinstance(leaf, torch.Tensor)
        }

    def form(self, spell: Callable[[str, torch.Tensor], Tree]) -> dict[str, Tree]:
        """Each parameter's value as a tree, in which `spell` gives the tensors."""
        names = {id(tensor): name for name, tensor in self.tensors.items()}

        def leaf(name: str, value: object) -> Tree:
            if not isinstance(value, torch.Tensor):
                raise CaptureError(
                    f"The argument {name} is of type {type(value).__name__}, and a CUDA program "
                    "takes only tensors and plain values. Pass its tensors, or call without it."
                )
            return spell(names[id(value)], value)

        return {name: trees.spell(given, partial(leaf, name)) for name, given in self.named.items()}

    def with_tensors(self, new: Mapping[str, torch.Tensor]) -> "Call":
        swaps = {id(old): new.get(name, old) for name, old in self.tensors.items()}
        parts = (self.args, self.kwargs, self.named)
        args, kwargs, named = pytree.tree_map_only(torch.Tensor, lambda old: swaps[id(old)], parts)
        return Call(args, kwargs, named, self.device)

    def lightened(self) -> "Call":
        """Without the values, if those are large."""
        tensors = self.tensors
        if sum(tensor.nbytes for tensor in tensors.values()) <= LARGE_EXAMPLE:
            return self
        return self.with_tensors({name: tensor.to("meta") for name, tensor in tensors.items()})

    def resized(self, axes: Axes, sizes: Mapping[str, int], module: torch.nn.Module) -> "Call":
        """With uninitialised tensors of other sizes, in the same memory order, for this module."""
        held = (t.device for t in (*module.parameters(), *module.buffers()))
        device = self.device or next(held, None)
        new = {}
        for name, old in self.tensors.items():
            shape = [sizes.get(axes.get((name, d), ""), size) for d, size in enumerate(old.shape)]
            order = old.dim_order() if 1 not in old.shape[1:] else range(old.ndim)
            where = device or ("cuda" if torch.is_autocast_enabled("cuda") else "cpu")
            new[name] = torch.empty_permuted(shape, [*order], dtype=old.dtype, device=where)
        return self.with_tensors(new)


@dataclass(frozen=True)
class Captured:
    module: torch.nn.Module
    example: Call
    graph: fx.Graph
    symbols: Symbols
    axes: Axes
    placeholders: dict[fx.Node, Placeholder]
    origins: dict[fx.Node, Origin]
    returns: Any
    """What `forward` returns, with graph nodes in place of tensors."""
    updates: dict[str, fx.Node]
    """The new value of each argument or state tensor that `forward` changes."""
    aliasing: AliasRecord

    @cached_property
    def roundings(self) -> list[list[fx.Node]]:
        """The operators of each place where an activation is quantised."""
        inputs = {n for n, each in self.placeholders.items() if each.kind in ("argument", "state")}
        return activation_roundings(self.graph, inputs)

    @cached_property
    def assumed(self) -> dict[object, Any]:
        """What `assumptions` has found, by the settings under which it traced."""
        return {}

    def name(self, node: fx.Node) -> str:
        return (self.placeholders.get(node) or self.origins[node]).name

    def argument_trees(self) -> dict[str, Tree]:
        def leaf(name: str, tensor: torch.Tensor) -> Tree:
            shape = [self.axes.get((name, d), size) for d, size in enumerate(tensor.shape)]
            return {"tensor": name, "dtype": str(tensor.dtype).split(".")[1], "shape": shape}

        return self.example.form(leaf)


@contextmanager
def quietly() -> Iterator[None]:
    """PyTorch's tracers log, warn and print about failures that we report or recover from."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def class_location(module: torch.nn.Module) -> tuple[str, int]:
    code = inspect.unwrap(type(module).forward).__code__
    return code.co_filename, code.co_firstlineno


def _frames(error: Exception) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__)]


def place_of(error: Exception, module: torch.nn.Module) -> tuple[str, int]:
    return user_frame(_frames(error)) or class_location(module)


def explain(error: Exception, module: torch.nn.Module) -> CaptureError:
    where = place_of(error, module)
    cause = next(iter(str(error).strip().splitlines()), "")
    if kind := failing_subclass(error):
        message = f"The weight format {kind} is not supported here: tracing it raised {cause:.200}"
        return CaptureError(message, *where)
    if is_about_values(error):
        advice = "Use torch.where in place of a branch, or a mask in place of a selection."
        if any("/torch/distributions/" in file for file, _ in _frames(error)):
            advice = "Give the distribution validate_args=False."
        return CaptureError(f"This line depends on a tensor's values. {advice}", *where)
    if re.match(r"Constant \S+ is mutated", cause):
        advice = "Make it a buffer."
        return CaptureError(f"forward writes to a tensor that is no attribute. {advice}", *where)
    if unknown := re.match(r"Found <class '(.+?)'> in output", cause):
        advice = "Return tensors and numbers, in tuples, lists, dicts or dataclasses."
        return CaptureError(f"forward returns the type {unknown[1]}. {advice}", *where)
    message = f"forward failed while being captured: {type(error).__name__}: {cause}"
    return CaptureError(message, *where)


def _export(
    module: torch.nn.Module, example: Call, axes: Axes, drop_fakes: Callable[[], None]
) -> Captured | None:
    """None if `forward` fixes the first of the axes, or one that was traced at another size."""
    given = {name: example.tensors[tensor].shape[axis] for (tensor, axis), name in axes.items()}
    traced = example.resized(axes, {name: max(size, 2) for name, size in given.items()}, module)
    dynamic = ShapesCollection()
    for name, tensor in traced.tensors.items():
        dynamic[tensor] = {axis: Dim.AUTO for owner, axis in axes if owner == name}
    shapes: Any = dynamic if axes else None
    program, aliasing = Tracer(
        module, traced.args, traced.kwargs, shapes, [*traced.tensors], drop_fakes
    ).export()

    def inspected() -> tuple[dict[fx.Node, Placeholder], tuple[Symbols, Axes] | None]:
        found = placeholders_of(program, module, traced.tensors, (traced.args, traced.kwargs))
        return found, open_sizes(
            {p.name: node.meta["val"] for node, p in found.items()}, axes, given
        )

    if inspected()[1] is None:  # before the dearer half of the work
        return None
    program = functional(program)
    placeholders, known = inspected()
    if known is None:
        return None

    merge_repeats(program.graph)
    taken = {placeholder.name for placeholder in placeholders.values()}
    origins = name_nodes(program.graph, module, taken, class_location(module))
    returns, updates = outputs_of(program, placeholders)
    return Captured(
        module,
        example,
        program.graph,
        *known,
        placeholders,
        origins,
        returns,
        updates,
        aliasing.record(),
    )


def export(
    module: torch.nn.Module, example: Call, axes: Axes, drop_fakes: Callable[[], None]
) -> Captured | None:
    """With these axes left open. None if `forward` does not allow that."""
    try:
        return _export(module, example, axes, drop_fakes)
    except RuntimeError as error:
        if "not a known type" not in str(error):
            raise
    call = example.resized({}, {}, module)
    probe(module, call.args, call.kwargs)  # which registers the dataclasses that it returns
    return _export(module, example, axes, drop_fakes)
