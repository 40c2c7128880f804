"""The backend of `torch.compile`, which `stitch()` uses too."""

import math
import weakref
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from stitch_agents.serving import rehearsal
from stitch_agents.serving.answers import has_asked
from stitch_agents.serving.buffers import Buffers, Caches
from stitch_agents.serving.memos import written_memo
from stitch_agents.serving.patches import Code, Patches
from stitch_agents.serving.program import Program
from stitch_agents.serving.repeats import Repeat
from stitch_agents.serving.store import Options, SizesError, Suited
from stitch_agents.serving.summary import Abandoned, Call, Summary, thread
from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.dynamo import Standalone, standalone
from stitch_compiler.frontends.dynamo.views import reveal_writes, tensors_of
from stitch_runtime.binding import check_device
from stitch_runtime.errors import NotCompiledError

RECHECK_FACTOR = 16
"""A graph whose code knew that it was traced is compared with eager at these powers of calls."""
MAX_FIXED = 4
"""Programs of one graph for sizes that its general program does not take."""
BATCHES = (8, 16)
"""The kernels for few rows suit a batch up to one of these, so each range has its own program."""
COMPILED = Summary("torch.compile")
"""Of the graphs that users compile themselves. Each run of one counts as a call."""


@dataclass(eq=False)
class Backend:
    options: Options
    summary: Summary
    integers: dict[str, int | None] | None = None
    """The one value that each has had, or None if it varies. Dynamo leaves them all open."""
    is_whole: bool = False
    """Whether each graph is a whole call, whose caller takes a `Due` or a `Declined`."""
    patches: "weakref.ref[Patches] | None" = None
    """Weak, since Dynamo keeps each backend for good."""

    def varies(self, name: str, value: int, is_length: bool) -> bool:
        """One that has been fixed stays so when a length reaches it, as a sliding window does."""
        if self.integers is None:
            return True
        if self.integers.setdefault(name, None if is_length else value) != value:
            self.integers[name] = None
        return self.integers[name] is None

    def is_worth_compiling(self, graph: fx.Graph) -> bool:
        """Between a model's graph breaks, work on integers alone only lays out its inputs."""
        tensors = (tensor for node in graph.nodes for tensor in tensors_of(node))
        is_fragment = self.integers is not None and not self.is_whole
        return not is_fragment or any(tensor.is_floating_point() for tensor in tensors)

    def __call__(self, traced: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return Graph(Facts.of(traced, self), self, traced).run


class Due(BaseException):
    """Raised by the graph of a whole call that must be compared with eager before it runs."""

    def __init__(self, graph: "Graph", inputs: Sequence[Any]) -> None:
        self.graph, self.inputs = graph, inputs


class Declined(BaseException):
    """Raised by one that leaves the call to eager PyTorch, before any of it has run."""

    def __init__(self, cause: str | None) -> None:
        """There is no cause in a rehearsal."""
        self.cause = cause


@dataclass(frozen=True)
class Facts:
    """All that is needed of a graph of Dynamo's to serve it."""

    standalone: Standalone | None
    refusal: str | None
    writes_only_arguments: bool
    can_rehearse: bool
    tolerance: float
    has_asked: bool
    """Whether its code asked if it was being traced, and so may agree with eager only at times."""
    code: Code

    @staticmethod
    def of(traced: fx.GraphModule, backend: Backend) -> "Facts":
        made, refusal = None, written_memo(traced.graph)
        reveal_writes(traced.graph)
        try:
            if not refusal and backend.is_worth_compiling(traced.graph):
                made = standalone(traced, backend.varies, grows=backend.is_whole)
        except CaptureError as error:
            refusal = str(error)
        is_contained = rehearsal.writes_only_arguments(traced.graph)
        can_rehearse = backend.is_whole and is_contained and rehearsal.changes_only_arguments()
        tolerance = rehearsal.tolerance_of(traced.graph)
        return Facts(
            made, refusal, is_contained, can_rehearse, tolerance, has_asked(), Code.traced()
        )


class Graph:
    """Dynamo's guards decide which calls come here."""

    def __init__(
        self, facts: Facts, backend: Backend, traced: fx.GraphModule | None = None
    ) -> None:
        """One that an earlier process has stored is not `traced`."""
        self.facts, self._backend, self.traced = facts, backend, traced
        if backend.patches and (patches := backend.patches()):
            patches.add(facts.code)
        self.runs = 0
        self._due: float = 0 if backend.is_whole else math.inf
        self.is_being_checked = False
        self.difference: str | None = None
        """How its results differed from eager's."""
        self._programs: dict[object, Program] = {}
        growth = facts.standalone and facts.standalone.growth
        self._caches = Caches(growth) if growth else None

    @property
    def is_due(self) -> bool:
        return self.runs >= self._due

    def note_check(self, difference: str | None) -> None:
        is_final = difference or self.facts.refusal or not self.facts.has_asked
        self._due = math.inf if is_final else max(self.runs, 1) * RECHECK_FACTOR
        if difference:
            self.difference = f"Dynamo's graph and eager PyTorch differ in {difference}"
            if self.runs:
                self.difference += f", as they may have in its {self.runs} earlier calls"

    def run(self, *inputs: Any) -> Any:
        if repeat := thread.catching_up:
            assert self._caches and self.facts.standalone
            grown = (*self._caches.grown(repeat.buffers, repeat.count), *repeat.integers())
            return self.facts.standalone.finish(*inputs, *grown, *repeat.results)
        if thread.call is None:
            with self._backend.summary.counting():
                return self.run(*inputs)
        call, cause, graph = thread.call, self.facts.refusal, self.facts.standalone
        if self.is_due and not self.is_being_checked:
            raise Due(self, inputs)
        if self.difference:
            raise Declined(self.difference)
        call.graphs += 1
        if thread.is_rehearsing and (self.traced or not self.is_being_checked):
            return self._rehearse(inputs)
        call.has_compiled |= not self.runs
        self.runs += not self.is_being_checked
        try:
            if graph:
                return self._launch(graph, inputs, call)
        except NotCompiledError as miss:
            cause = str(miss)
        if cause and self._backend.is_whole:
            raise Declined(cause)
        if cause:
            self._backend.summary.miss(call, cause)
        elif thread.doubt is not None:
            thread.doubt.settle()
        assert self.traced is not None
        return self.traced(*inputs)

    def _rehearse(self, inputs: Sequence[Any]) -> Any:
        if not self.facts.can_rehearse:
            raise Abandoned
        graph = self.facts.standalone
        if graph and not (program := self._general(graph, inputs)).has_started:
            with suppress(NotCompiledError):
                check_device(graph.device)
                stand_ins = self._caches.buffers_for(inputs, []).stand_ins if self._caches else {}
                program.start(inputs, graph.arguments_among(inputs, stand_ins))
        if not (self.is_being_checked and self.traced):
            raise Declined(None)
        return self.traced(*inputs)

    def _launch(self, graph: Standalone, inputs: Sequence[Any], call: Call) -> Any:
        """A call in doubt is launched first, unless its writes could be seen."""
        check_device(graph.device)
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self._launch(graph, inputs, call)
        caches, doubt = self._caches, thread.doubt
        if graph.checks and not graph.checks.hold(inputs):
            raise NotCompiledError("an assertion about its arguments fails")
        buffers = caches and caches.buffers_for(inputs, call.superseded)
        arguments = graph.arguments_among(inputs, buffers.stand_ins if buffers else {})
        may_hide = self.facts.writes_only_arguments
        if graph.written and doubt is not None and not (may_hide and doubt.is_private):
            doubt.settle()
        results = self._run_program(graph, inputs, arguments, call)
        if doubt is not None:
            doubt.settle()
        if not (caches and buffers):
            return graph.finish(*inputs, *results)
        grown = (*caches.grown(buffers), *buffers.growth.integers(inputs, 0))
        is_plain = not (graph.written or graph.checks or graph.asserts)
        if doubt is not None and doubt.is_undisturbed and is_plain:
            doubt.repeat = Repeat(self, buffers, inputs, results)
        return graph.finish(*inputs, *grown, *results)

    def run_again(self, inputs: Sequence[Any], buffers: Buffers, call: Call) -> Any:
        """Only the program, on buffers that are ready for it."""
        graph = self.facts.standalone
        assert graph is not None
        self.runs += 1
        arguments = graph.arguments_among(inputs, buffers.stand_ins)
        return self._run_program(graph, inputs, arguments, call)

    def _run_program(
        self,
        graph: Standalone,
        inputs: Sequence[Any],
        arguments: tuple[torch.Tensor, ...],
        call: Call,
    ) -> Any:
        try:
            return self._general(graph, inputs).run(inputs, arguments, call)
        except SizesError:  # as in the one step at which a sliding window becomes full
            shapes = tuple(tuple(tensor.shape) for tensor in arguments)
            fixed = sum(isinstance(key, tuple) for key in self._programs)
            if shapes not in self._programs and fixed >= MAX_FIXED:
                raise
            return self._program(graph, shapes).run(inputs, arguments, call)

    def _general(self, graph: Standalone, inputs: Sequence[Any]) -> Program:
        return self._program(graph, bisect_left(BATCHES, sum(graph.rows(inputs))))

    def _program(self, graph: Standalone, sizes: Suited) -> Program:
        if sizes not in self._programs:
            self._programs[sizes] = Program(graph, self._backend.options, sizes)
        return self._programs[sizes]


def compile_graph(
    traced: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point. `options` may have the `out` and the `precision` of `stitch()`."""
    return Backend(Options.of(**options or {}), COMPILED)(traced, inputs)
