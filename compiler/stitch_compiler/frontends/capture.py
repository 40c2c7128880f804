"""Captures a module as a functional graph, with as many sizes left open as it allows."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.assumptions import assumptions
from stitch_compiler.frontends.export import (
    Call,
    Captured,
    class_location,
    explain,
    export,
    place_of,
    quietly,
)
from stitch_compiler.frontends.probe import refusal_of
from stitch_compiler.frontends.sizes import Axes, batch_guesses
from stitch_compiler.frontends.tracer import check_count, is_about_values, keeping_precision_flags
from stitch_runtime import containers, trees
from stitch_runtime.errors import AssignmentError
from stitch_runtime.hooks import derived_weights
from stitch_runtime.overlaps import memory
from stitch_runtime.tracing import Trace, trace


def _check_parts(module: torch.nn.Module) -> None:
    for path, part in module.named_modules():
        if any(map(is_lazy, part.parameters(False))):
            raise CaptureError(
                f"{path or 'The module'} is lazy, and has no weights yet. Give it its sizes, or "
                "call the module once in an inputs function.",
                *class_location(module),
            )
        is_packed = any(isinstance(value, torch.ScriptObject) for value in vars(part).values())
        if is_packed and type(part).__module__.startswith("torch.ao."):
            raise CaptureError(
                f"The weight format of torch.ao.quantization is not supported: {path} is packed "
                "for the CPU. Quantise the model with torchao's quantize_.",
                *class_location(module),
            )
        known = len(derived_weights(part)) if path else 0
        if part._forward_hooks or len(part._forward_pre_hooks) > known:
            raise CaptureError(
                f"{path or 'The module'} has forward hooks, which a CUDA program cannot call. "
                "Remove them while stitching.",
                *class_location(module),
            )


class _Counting(TorchFunctionMode):
    """Counts the calls that take new memory, each of which is at least one node of the graph."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if set(map(memory, trees.tensors_in(result))) - set(map(memory, trees.tensors_in(args))):
            self.count += 1
            check_count(self.count)
        return result


def _check_length(module: torch.nn.Module, example: Call) -> Trace:
    """With fixed sizes and no graph, the limit is reached several times sooner than by export."""
    given = example.resized({}, {}, module)
    seen = trace(type(module).forward, module, given.args, given.kwargs, around=_Counting())
    if isinstance(seen.error, CaptureError):
        raise CaptureError(str(seen.error), *place_of(seen.error, module))
    return seen


def _serves_example(captured: Captured) -> bool:
    """An open size is traced at 2 or more, and `forward` may do something else at 1."""
    sizes = {size.name: size.example for size in captured.symbols.sizes.values()}
    if min(sizes.values(), default=2) >= 2:
        return True
    assumed = assumptions(captured)
    return all(sizes[name] >= least for name, (least, _) in assumed.limits.items()) and all(
        trees.holds(condition, sizes) for condition in assumed.conditions
    )


def depends_on_device(module: torch.nn.Module, example: Call, device: torch.device) -> bool:
    """Whether `forward` computes something else there, as it may after a test of `is_cuda`."""

    def fingerprint(where: torch.device) -> str | None:
        held = (*module.named_parameters(), *module.named_buffers())
        moved = {name: tensor.detach().to(where) for name, tensor in held}
        call = replace(example, device=where).resized({}, {}, module)
        with quietly(), _reparametrize_module(module, moved, tie_weights=True):
            seen = trace(type(module).forward, module, call.args, call.kwargs)
        return None if seen.error else seen.fingerprint.digest

    _check_parts(module)
    return fingerprint(device) not in (None, fingerprint(torch.device("cpu")))


def capture(
    module: torch.nn.Module, example: Call, axes: Axes | None = None, is_traced: bool = False
) -> Captured:
    """`axes` are left open, and so is the batch axis if it can be.

    Not so if the module `is_traced`: written from a graph, with its sizes and its length settled.
    """
    _check_parts(module)
    if attribute := containers.beyond_constructor(example.named):
        message = (
            f"The argument's {attribute} is not what its constructor makes of the other fields, so "
            "the argument cannot be rebuilt. Move that step out of __post_init__."
        )
        raise CaptureError(message, *class_location(module))
    example, wanted = example.lightened(), dict(axes or {})
    is_known = is_traced or "batch" in wanted.values()
    batches = [] if is_known else batch_guesses(module, example.tensors, wanted)
    guesses = [*(wanted | dict(batch) for batch in batches), wanted]
    is_open = False
    with quietly(), keeping_precision_flags():
        first = None if is_traced else _check_length(module, example)
        first_error, drop_fakes = (first.error, first.drop_fakes) if first else (None, lambda: None)
        for guess in guesses:
            if is_open and guess is not wanted:  # the batch axis was found, and must stay fixed
                continue
            try:
                captured = export(module, example, guess, drop_fakes)
                is_open = captured is not None and set(wanted.values()) <= set(
                    captured.axes.values()
                )
                if captured and is_open and _serves_example(captured):
                    return captured
            except CaptureError as error:
                if error.file:
                    raise
                raise CaptureError(str(error), *place_of(error, module)) from None
            except Exception as error:
                if guess is guesses[-1] and isinstance(first_error, AssignmentError):
                    raise refusal_of(first_error) from error  # export's own error says less
                if guess is guesses[-1] or is_about_values(error):
                    raise explain(error, module) from error
    listed = ", ".join(f"axis {axis} of {name}" for name, axis in wanted)
    message = f"forward fixes a size that was to vary ({listed})."
    if is_open:
        message = (
            f"forward does something else where a size that was to vary is 1 ({listed}). "
            "Make the first example longer."
        )
    raise CaptureError(message, *class_location(module))
