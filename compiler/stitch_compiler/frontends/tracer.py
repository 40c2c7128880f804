"""Runs `torch.export` so that the graph does what eager PyTorch does, or else refuses."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.export import ExportedProgram

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.aliasing import Aliasing, AliasTracer, check_operator
from stitch_compiler.frontends.impurity import ImpurityWatch
from stitch_compiler.frontends.origins import (
    is_model_file,
    is_users_file,
    model_frames,
    stack_trace,
)
from stitch_compiler.frontends.subclasses import unwrapping
from stitch_compiler.frontends.substitutes import namespaces, tracing
from stitch_compiler.frontends.tensors import (
    attributes_as_buffers,
    buffers_of,
    dropping_new_attributes,
    store_rebound,
)

MAX_NODES = 20_000


def check_count(nodes: int) -> None:
    if nodes >= MAX_NODES:
        raise CaptureError(
            f"forward has more than {MAX_NODES:,} operators and weights. "
            "Stitch the part that repeats, with --submodule."
        )


@contextmanager
def _recording(outside: FrameType | None) -> Iterator[list[fx.Node]]:
    """Yields the operators as they are traced, and gives each its lines. Refuses far too many."""
    create, operators = fx.Graph.create_node, list[fx.Node]()

    def record(graph: fx.Graph, *args: Any, **kwargs: Any) -> fx.Node:
        check_count(len(graph.nodes))
        node = create(graph, *args, **kwargs)
        if node.op == "call_function":
            check_operator(node)
            node.stack_trace = stack_trace(model_frames(inspect.currentframe(), outside))
            operators.append(node)
        return node

    with mock.patch.object(fx.Graph, "create_node", record):
        yield operators


@contextmanager
def _calling_through(
    module: torch.nn.Module, keywords: Iterable[str], run: Callable[..., Any]
) -> Iterator[None]:
    """Has export call `run(forward, *args, **kwargs)`.

    What goes to `**kwargs` is shown as parameters, since export can otherwise leave no size open.
    """
    forward = module.forward
    signature = inspect.signature(forward)
    named = {p.name: p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD}
    kind = inspect.Parameter.KEYWORD_ONLY
    if further := [inspect.Parameter(name, kind) for name in keywords if name not in named]:
        signature = inspect.Signature([*named.values(), *further])
    is_running = False

    def outermost(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running:
            return forward(*args, **kwargs)
        is_running = True
        try:
            return run(forward, args, kwargs)
        finally:
            is_running = False

    outermost.__signature__ = signature  # type: ignore[attr-defined]
    with mock.patch.object(module, "forward", outermost):
        yield


@contextmanager
def _seeming_eager(
    variables: list[dict[str, Any]], is_misled: Callable[[str], bool]
) -> Iterator[None]:
    """`torch.compiler.is_compiling()` is false for the files that `is_misled` picks."""

    def answer(truth: Callable[[], bool]) -> bool:
        frame = sys._getframe(1)
        while frame.f_code.co_name == "is_compiling" and frame.f_back:  # torch's other names for it
            frame = frame.f_back
        return not is_misled(frame.f_code.co_filename) and truth()

    with ExitStack() as stack:
        for truth in (torch.compiler.is_compiling, torch.compiler.is_exporting):
            for names in (*variables, vars(torch.compiler)):
                if names.get(truth.__name__) is truth:
                    stack.callback(names.__setitem__, truth.__name__, truth)
                    names[truth.__name__] = functools.partial(answer, truth)
        yield


@contextmanager
def keeping_precision_flags() -> Iterator[None]:
    """Export turns cuDNN off and on again through `set_flags`.

    That also reads `allow_tf32`, which raises once `fp32_precision` is set, and overwrites both.
    """
    cudnn: Any = torch.backends.cudnn
    set_all = cudnn.set_flags

    def set_flags(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return set_all(*args, **kwargs)
        was_enabled = cudnn.enabled
        torch._C._set_cudnn_enabled(args[0])
        return (was_enabled,)

    with mock.patch.object(cudnn.m, "set_flags", set_flags):
        yield


@dataclass(frozen=True)
class _Trace:
    program: ExportedProgram
    aliasing: Aliasing
    watch: ImpurityWatch

    def is_like(self, other: "_Trace") -> bool:
        def contents(trace: _Trace) -> list[object]:
            constants = trace.program.constants.values()
            values = [repr(c.tolist()) for c in constants if isinstance(c, torch.Tensor)]
            return [str(trace.program.graph), values, trace.watch.states]

        return contents(self) == contents(other)


@dataclass
class Tracer:
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    shapes: Any
    names: list[str]
    """Of the tensors among the arguments."""
    drop_fakes: Callable[[], None]

    def _once(
        self, is_misled: Callable[[str], bool], known: Aliasing, *, finds_line: bool = False
    ) -> _Trace:
        module, variables = self.module, list(namespaces(self.module))
        attributes = [vars(part) for part in module.modules()]
        watch = ImpurityWatch([*variables, *attributes], finds_line=finds_line)

        def run(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            aliases.begin(self.names, (args, kwargs), [*module.parameters(), *module.buffers()])
            watching = watch.watching(inspect.currentframe())
            buffers = buffers_of(module)
            with wrapped_again(), _seeming_eager(variables, is_misled), aliases, watching:
                result = forward(*args, **kwargs)
            aliases.finish((args, kwargs, result, buffers, [*module.buffers()]))
            return store_rebound(module, buffers, aliases.written, result)

        with (
            dropping_new_attributes(module),
            tracing(module),
            attributes_as_buffers(module),
            unwrapping(module) as wrapped_again,
            _calling_through(module, self.kwargs, run),
            _recording(inspect.currentframe()) as operators,
            ExitStack() as stack,
        ):
            stack.callback(self.drop_fakes)
            aliases = AliasTracer(operators, known)
            program = torch.export.export(
                module, self.args, dict(self.kwargs), dynamic_shapes=self.shapes, strict=False
            )
        return _Trace(program, aliases.found, watch)

    def export(self) -> tuple[ExportedProgram, Aliasing]:
        is_misled: Callable[[str], bool] = is_model_file
        try:
            first = self._once(is_misled, Aliasing())
        except Exception as error:
            # A library may ask so as to skip a check of values. Its two paths are compared later.
            if not is_about_values(error):
                raise
            is_misled = is_users_file
            first = self._once(is_misled, Aliasing())
        if first.watch.has_drawn:
            second = self._once(is_misled, Aliasing(), finds_line=True)
            if not second.is_like(first):  # as it is where `forward` seeds its generator
                raise CaptureError(
                    "This line draws random numbers from NumPy or Python, which a CUDA program "
                    "would keep as constants. Draw them with torch, or pass them in.",
                    *second.watch.place or (),
                )
        if first.aliasing.written - first.aliasing.fixed:
            second = self._once(is_misled, first.aliasing)
            if first.aliasing.flagged:
                return second.program, first.aliasing
        return first.program, first.aliasing


def is_about_values(error: Exception) -> bool:
    return any(word in type(error).__name__ for word in ("DataDependent", "Unbacked"))
