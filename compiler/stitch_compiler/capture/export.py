"""Exports a module with its batch size left open, and says what each input and output is."""

import inspect
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any, Literal

import torch
from torch import fx
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from stitch_compiler.capture.origins import name_nodes, user_frame
from stitch_compiler.capture.sizes import Axes, Symbols, batch_guesses
from stitch_compiler.capture.tensors import identity, tensor_paths
from stitch_compiler.errors import CaptureError
from stitch_compiler.ir.graph import Origin
from stitch_compiler.ir.index import Size
from stitch_runtime import arguments, trees
from stitch_runtime.record import Tree

MAX_LITERAL = 4096
"""Elements in a tensor that is written into the wrapper, because the module does not hold it."""


@dataclass(frozen=True)
class Call:
    """The arguments of one call, with their tensors named after the parameters that take them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]

    @staticmethod
    def of(module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Call":
        signature = inspect.signature(module.forward)
        bound = signature.bind(*args, **kwargs)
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

    def with_tensors(self, new: Mapping[str, torch.Tensor]) -> "Call":
        swaps = {id(old): new.get(name, old) for name, old in self.tensors.items()}
        parts = (self.args, self.kwargs, self.named)
        return Call(*pytree.tree_map_only(torch.Tensor, lambda old: swaps[id(old)], parts))

    def resized(self, axes: Axes, sizes: Mapping[str, int]) -> "Call":
        """With uninitialised tensors of other sizes, in the same memory order."""
        new = {}
        for name, old in self.tensors.items():
            shape = [sizes.get(axes.get((name, d), ""), size) for d, size in enumerate(old.shape)]
            order = old.dim_order() if 1 not in old.shape[1:] else range(old.ndim)
            new[name] = torch.empty_permuted(shape, [*order], dtype=old.dtype, device=old.device)
        return self.with_tensors(new)


@dataclass(frozen=True)
class Placeholder:
    name: str
    kind: Literal["argument", "state", "weight", "literal"]
    literal: torch.Tensor | None = None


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

    def name(self, node: fx.Node) -> str:
        return (self.placeholders.get(node) or self.origins[node]).name

    def argument_trees(self) -> dict[str, Tree]:
        names = {id(tensor): name for name, tensor in self.example.tensors.items()}

        def leaf(value: object) -> Tree:
            if not isinstance(value, torch.Tensor):
                raise CaptureError(f"An argument of type {type(value).__name__} is not supported.")
            name = names[id(value)]
            shape = [self.axes.get((name, d), size) for d, size in enumerate(value.shape)]
            return {"tensor": name, "dtype": str(value.dtype).split(".")[1], "shape": shape}

        return {name: trees.spell(value, leaf) for name, value in self.example.named.items()}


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


def _explain(error: Exception, module: torch.nn.Module) -> CaptureError:
    frames = [
        (frame.filename, frame.lineno or 1) for frame in traceback.extract_tb(error.__traceback__)
    ]
    where = user_frame(frames) or class_location(module)
    if "DataDependent" in type(error).__name__:
        advice = "Use torch.where, or stitch the submodules on either side of this line."
        return CaptureError(f"This line depends on a tensor's values. {advice}", *where)
    cause = next(iter(str(error).strip().splitlines()), "")
    message = f"forward failed while being captured: {type(error).__name__}: {cause}"
    return CaptureError(message, *where)


def _export(module: torch.nn.Module, example: Call, axes: Axes) -> Captured | None:
    """None if `forward` fixes the first of the axes, or one that was traced at another size."""
    given = {name: example.tensors[tensor].shape[axis] for (tensor, axis), name in axes.items()}
    traced = example.resized(axes, {name: max(size, 2) for name, size in given.items()})
    dynamic = ShapesCollection()
    for name, tensor in traced.tensors.items():
        dynamic[tensor] = {axis: Dim.AUTO for owner, axis in axes if owner == name}
    shapes: Any = dynamic if axes else None
    program = torch.export.export(
        module, traced.args, traced.kwargs, dynamic_shapes=shapes, strict=False
    ).run_decompositions({})

    placeholders = _placeholders(program, module, traced)
    fakes = {p.name: node.meta["val"] for node, p in placeholders.items()}
    sizes: dict[Any, Size] = {}
    found: dict[tuple[str, int], str] = {}
    environment = None
    for (tensor_name, axis), name in axes.items():
        size = fakes[tensor_name].shape[axis]
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
            environment = size.node.shape_env
            repeats = sum(known.name.startswith(name) for known in sizes.values())
            unique = f"{name}_{repeats + 1}" if repeats else name
            found[tensor_name, axis] = sizes.setdefault(
                size.node.expr, Size(unique, given[name])
            ).name
        elif (
            not found
            or (isinstance(size, torch.SymInt) and not size.node.expr.is_Integer)
            or int(size) != given[name]
        ):
            return None

    taken = {placeholder.name for placeholder in placeholders.values()}
    origins = name_nodes(program.graph, module, taken, class_location(module))
    returns, updates = _outputs(program, placeholders)
    symbols = Symbols(sizes, environment)
    return Captured(
        module, example, program.graph, symbols, found, placeholders, origins, returns, updates
    )


def _placeholders(
    program: ExportedProgram, module: torch.nn.Module, call: Call
) -> dict[fx.Node, Placeholder]:
    signature = program.graph_signature
    changed = {spec.target for spec in signature.output_specs}
    names = {id(tensor): name for name, tensor in call.tensors.items()}
    leaves = iter(pytree.tree_leaves((call.args, call.kwargs)))
    paths = tensor_paths(module)
    found = {}
    for node, spec in zip(
        program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
    ):
        if spec.kind == InputKind.USER_INPUT:
            if name := names.get(id(next(leaves))):
                found[node] = Placeholder(name, "argument")
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            found[node] = Placeholder(
                str(spec.target), "state" if spec.target in changed else "weight"
            )
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            tensor: Any = program.constants[str(spec.target)]
            if held := paths.get(identity(tensor)):
                found[node] = Placeholder(held[0], "state" if spec.target in changed else "weight")
            elif tensor.numel() <= MAX_LITERAL and not tensor.is_complex():
                count = sum(placeholder.kind == "literal" for placeholder in found.values())
                found[node] = Placeholder(f"literal:{count}", "literal", tensor)
            else:
                raise CaptureError(
                    f"forward uses a {list(tensor.shape)} tensor that the module does not hold. "
                    "Make it an attribute or a buffer."
                )
        else:
            raise CaptureError(
                "forward has side effects, or uses objects, that cannot be captured."
            )
    # An argument may share its name with a parameter, but every tensor needs its own.
    held_names = {p.name for p in found.values() if p.kind != "argument"}
    if clash := held_names & set(names.values()):
        raise CaptureError(f"forward's argument {min(clash)} has the name of a weight. Rename one.")
    return found


def _outputs(
    program: ExportedProgram, placeholders: Mapping[fx.Node, Placeholder]
) -> tuple[Any, dict[str, fx.Node]]:
    signature = program.graph_signature
    nodes = dict(
        zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    )
    by_target = {nodes[node].target or node.name: p.name for node, p in placeholders.items()}
    results: Any = program.graph.output_node().args[0]
    returned, updates = [], {}
    for result, spec in zip(results, signature.output_specs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(result)
        else:
            updates[by_target[spec.target]] = result
    return pytree.tree_unflatten(returned, program.call_spec.out_spec), updates


def capture(module: torch.nn.Module, example: Call, axes: Axes | None = None) -> Captured:
    """The module as a functional graph. Without `axes`, the batch axis is inferred."""
    for path, part in module.named_modules():
        if part._forward_hooks or part._forward_pre_hooks:
            raise CaptureError(
                f"{path or 'The module'} has forward hooks, which a CUDA program cannot call. "
                "Remove them while stitching.",
                *class_location(module),
            )
    guesses = [axes] if axes is not None else [*batch_guesses(module, example.tensors), {}]
    with quietly():
        for guess in guesses:
            try:
                captured = _export(module, example, guess)
                if captured and (axes is None or captured.axes.keys() == axes.keys()):
                    return captured
            except CaptureError:
                raise
            except Exception as error:
                if guess is guesses[-1]:
                    raise _explain(error, module) from error
    raise CaptureError("forward fixes an axis that was to vary.", *class_location(module))
