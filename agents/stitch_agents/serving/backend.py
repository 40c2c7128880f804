"""The backend of `torch.compile`, which `stitch()` uses too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from stitch_agents.serving.program import Program
from stitch_agents.serving.store import Options, SizesError
from stitch_agents.serving.summary import Call, Summary
from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.dynamo import Standalone, standalone
from stitch_compiler.frontends.origins import is_users_file
from stitch_runtime.binding import check_device
from stitch_runtime.errors import NotCompiledError

_ASKS_IF_COMPILING = {"is_compiling", "is_dynamo_compiling"}
MAX_FIXED = 4
"""Programs of one graph for sizes that its general program does not take."""
COMPILED = Summary("torch.compile")
"""Of the graphs that users compile themselves. Each run of one counts as a call."""


def _refuse_branches_on_compiling() -> None:
    """Dynamo takes the side that eager does not. Libraries keep both sides equal, and rely on that
    to be traced at all, but nothing shows that the user's own code does."""
    for code in TracingContext.get_traced_code() or ():
        if is_users_file(code.co_filename) and not _ASKS_IF_COMPILING.isdisjoint(code.co_names):
            raise CaptureError(f"{code.co_qualname} asks whether it is being compiled")


@dataclass(eq=False)
class Backend:
    options: Options
    summary: Summary
    integers: dict[str, int] | None = None
    """The first value of each, where Dynamo leaves them all open whether they change or not."""
    is_as_eager: bool = False
    """Whether results must be eager's. Those of `torch.compile` are its graph's."""

    def varies(self, name: str, value: int) -> bool:
        return self.integers is None or self.integers.setdefault(name, value) != value

    def __call__(self, traced: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        if self.is_as_eager:
            _refuse_branches_on_compiling()
        return _Graph(traced, self).run


class _Graph:
    """Dynamo's guards decide which calls come here."""

    def __init__(self, traced: fx.GraphModule, backend: Backend) -> None:
        self._traced, self._backend = traced, backend
        self._graph: Standalone | None = None
        self._refusal: str | None = None
        self._programs: dict[object, Program] = {}
        self._is_new = True
        try:
            self._graph = standalone(traced, backend.varies)
        except CaptureError as error:
            self._refusal = str(error)

    def run(self, *inputs: Any) -> Any:
        summary = self._backend.summary
        with summary.counting() as call:
            call.has_compiled |= self._is_new
            call.graphs += 1
            self._is_new, cause = False, self._refusal
            try:
                if graph := self._graph:
                    return graph.finish(*inputs, *self._launch(graph, inputs, call))
            except NotCompiledError as miss:
                cause = str(miss)
            if cause:
                summary.miss(call, cause)
            return self._traced(*inputs)

    def _launch(self, graph: Standalone, inputs: Sequence[Any], call: Call) -> Any:
        check_device(graph.device)
        with torch.no_grad():
            arguments = graph.arguments_among(inputs)
            try:
                return self._program(graph, None).run(inputs, arguments, call)
            except SizesError:  # as in the one step at which a sliding window becomes full
                shapes = tuple(tuple(tensor.shape) for tensor in arguments)
                if shapes not in self._programs and len(self._programs) > MAX_FIXED:
                    raise
                return self._program(graph, shapes).run(inputs, arguments, call)

    def _program(self, graph: Standalone, shapes: object) -> Program:
        if shapes not in self._programs:
            self._programs[shapes] = Program(graph, self._backend.options, shapes)
        return self._programs[shapes]


def compile_graph(
    traced: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point. `options` may have the `out` and the `precision` of `stitch()`."""
    return Backend(Options.of(**options or {}), COMPILED)(traced, inputs)
