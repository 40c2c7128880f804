"""Sends the calls of a model, and of its parts, through Dynamo."""

import builtins
import gc
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from textwrap import shorten
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._guards import TracingContext
from torch.fx.experimental import _config

from stitch_agents.serving.answers import answering_as_eager
from stitch_agents.serving.backend import Backend, Declined, Due, Graph
from stitch_agents.serving.buffers import separate
from stitch_agents.serving.guards import Scope
from stitch_agents.serving.images import steady_images, with_fixed_sizes
from stitch_agents.serving.memos import Memos
from stitch_agents.serving.patches import Patches
from stitch_agents.serving.rehearsal import (
    Forecast,
    Uncopyable,
    first_difference,
    holds_any,
    watching_padding,
)
from stitch_agents.serving.store import Options
from stitch_agents.serving.summary import Abandoned, Call, Summary, thread
from stitch_agents.serving.traces import Trace, Traces
from stitch_compiler.frontends.origins import is_library_file
from stitch_runtime.binding import GRADIENTS, check_device
from stitch_runtime.dropin import may_leave_graph
from stitch_runtime.errors import NotCompiledError, StitchError
from stitch_runtime.hooks import has_global_hooks
from stitch_runtime.tracing import is_tracing

MAX_SIGNATURES = 32
MAX_NOVELTIES = 4
"""From then on only every 64th such call is traced."""
MAX_RETRIES = 2
"""Of a trace that failed in a call which set something up, as transformers does its hooks."""
COMPARED = "Dynamo's graph was being compared with it, and it could not be run twice"
_DYNAMOS = (FailOnRecompileLimitHit, TorchDynamoException)
_SHAPES: Any = _config
_SETTINGS = {
    "recompile_limit": MAX_SIGNATURES,
    "specialize_float": True,  # else each would be an input that is read back on the CPU
    "skip_nnmodule_hook_guards": False,  # else a hook that is added later would be skipped
    "skip_guards_on_constant_func_defaults": False,  # a later process may have others
    "run_gc_after_compile": False,
}


@contextmanager
def without_collections() -> Iterator[None]:
    """They would take a tenth of a trace's time, and a quarter of a stored one's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _tracing(memos: Memos, *, is_whole: bool = True) -> Iterator[None]:
    # Sizes that are equal by chance, as a batch and a count of heads may be, stay apart.
    with (
        torch._dynamo.config.patch(_SETTINGS),
        _SHAPES.patch(use_duck_shape=False),
        answering_as_eager(is_whole=is_whole),
        memos.checking(is_whole=is_whole),
        without_collections() if is_whole else nullcontext(),
    ):
        yield


def _enter(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def _eagerly(graph: Graph, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """For a comparison with the graph."""
    with watching_padding(module, graph.note_check):
        return _enter(module, args, kwargs)


def _enter_in_order(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """Dynamo guards the order of keywords only where it sees them listed."""
    return module._call_impl(*args, **{name: kwargs[name] for name in list(kwargs)})


def _own_enter(module: torch.nn.Module) -> FunctionType:
    """Dynamo keeps its graphs, and counts them, for each code object. It adds to the globals."""
    file = getattr(getattr(module.forward, "__code__", None), "co_filename", "<unknown>")
    code = (_enter if is_library_file(file) and file[0] != "<" else _enter_in_order).__code__
    return FunctionType(code.replace(), {"__name__": __name__, "__builtins__": builtins})


def _reason(error: Exception) -> str:
    lines = str(getattr(error, "inner_exception", error)).strip().splitlines() or [
        type(error).__name__
    ]
    places = re.findall(r'File "(?:.*/)?(.+)", line (\d+)', str(error))
    place = "".join(f", at {file}:{line}" for file, line in places[-1:])
    return shorten(lines[0], 120, placeholder=" ...") + place


def _extent(module: torch.nn.Module) -> int:
    """How many attributes, buffers and hooks it has, in all its parts."""
    tables = (
        (vars(m), m._buffers, m._forward_hooks, m._forward_pre_hooks) for m in module.modules()
    )
    return sum(len(table) for each in tables for table in each)


def _is_another_thread_compiling() -> bool:
    """PyTorch has one flag for the process, and libraries take other paths while it is set."""
    is_set = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
    return is_set and not torch.compiler.is_exporting() and TracingContext.try_get() is None


def _is_being_compiled() -> bool:
    """Into a graph that must hold the whole call."""
    return not (may_leave_graph() or _is_another_thread_compiling())


class _Driver(BaseException):
    """The module cannot be traced, and may be calling the `generate()` of a part."""


class Served:
    """Stands where `Module.compile` puts its function, so copies and pickles start without it."""

    def __init__(self, module: torch.nn.Module, backend: Backend, patches: Patches) -> None:
        self.module, self.backend, self._patches = module, backend, patches
        self._break: str | None = None
        """Why Dynamo cannot trace the module as one graph."""
        self._retries = 0
        self._is_driver = False
        """Whether it is left to eager PyTorch, so that its parts' calls are served as wholes."""
        self.rehearsed: set[object] = set()
        """The kinds of `generate()` whose programs have been started."""
        self._patched = 0
        """How many patches there had been when its traces began."""
        self._novelties = 0
        """Calls in a row that no trace held for, and that could not be run twice."""
        self._extent = 0
        """The module's, when those began."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.is_serving or is_tracing() or _is_being_compiled() or self._is_driver:
            return self.module._call_impl(*args, **kwargs)
        try:
            return self._serve(args, kwargs)
        except _Driver:
            pass
        result = self.module._call_impl(*args, **kwargs)
        self._is_driver = True  # only now is it known not to be the caller's mistake
        return result

    @cached_property
    def _traces(self) -> Traces:
        return Traces(self.module, replace(self.backend, is_whole=True), _own_enter(self.module))

    @cached_property
    def _in_parts(self) -> Callable[..., Any]:
        lenient: Callable[..., Callable[..., Any]] = torch._dynamo.config.patch(
            suppress_errors=True
        )
        return lenient(
            torch.compile(_own_enter(self.module), backend=replace(self.backend), dynamic=True)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _serve(self, args: Any, kwargs: Any) -> Any:
        thread.is_serving = True
        try:
            self._drop_outdated()
            with self.backend.summary.counting() as call:
                return self._run(call, args, kwargs)
        finally:
            thread.is_serving = False
            self._patches.watch()

    def _drop_outdated(self) -> None:
        """Dynamo keeps its graphs by code object and by backend, so new ones start without any."""
        if (count := self._patches.count()) != self._patched:
            self._patched, self._break = count, None
            for name in ("_traces", "_in_parts"):
                vars(self).pop(name, None)

    def is_whole(self) -> bool:
        """Whether a call from here would be served as one graph, as far as is known."""
        is_outside = not (thread.is_serving or is_tracing() or torch.compiler.is_compiling())
        return is_outside and not (self._break or self._obstacle())

    def _obstacle(self) -> str | None:
        """What rules out every graph, so that such calls stay exactly as they were."""
        if torch.is_grad_enabled() and any(p.requires_grad for p in self.module.parameters()):
            return GRADIENTS
        if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
            return "the call is being traced or transformed"
        if has_global_hooks():
            return "a forward hook is registered for all modules"
        try:
            if not torch.cuda.is_initialized():
                check_device(torch.device("cpu"))
        except NotCompiledError as error:
            return str(error)
        return None

    def _check(self, due: Due, function: Callable[..., Any], scope: Scope) -> bool:
        """Whether it could be compared with eager on copies. If eager raises, so does the call."""
        graph = due.graph
        written = graph.facts.standalone.written if graph.facts.standalone else ()
        if holds_any(self.module, [due.inputs[place] for place in written]):
            return False  # an argument that is the module's own would not be copied
        graph.is_being_checked = True
        # There may be no room for the copies, or Dynamo may tell them from the arguments.
        skipping = suppress(torch.OutOfMemoryError, Uncopyable, Due, Declined, Abandoned)
        try:
            with self.backend.summary.rehearsing(), skipping:
                arguments = scope["args"], scope["kwargs"]
                calls = partial(_eagerly, graph), function
                graph.note_check(
                    first_difference(self.module, arguments, calls, graph.facts.tolerance)
                )
                return True
        finally:
            graph.is_being_checked = False
        return False

    def _run_beside(self, call: Call, due: Due, scope: Scope) -> Any:
        """A call that must run only once is eager's, and the graph has to foretell it."""
        if thread.is_rehearsing:
            raise Abandoned
        graph, summary = due.graph, self.backend.summary
        assert graph.traced is not None
        try:
            forecast = Forecast(graph.traced, due.inputs, scope)
        except Exception as error:  # if it is the caller's mistake, eager will say so
            raise Declined(f"Dynamo's graph could not be run ({_reason(error)})") from None
        result = _eagerly(graph, **scope)
        call.graphs += 1
        self._novelties += not graph.runs
        graph.note_check(forecast.first_difference(result, graph.facts.tolerance))
        if graph.difference:
            summary.miss(call, graph.difference)
        else:
            summary.note(call, COMPARED)
        return result

    def _run_checked(self, call: Call, due: Due, trace: Trace | None, scope: Scope) -> Any:
        call.has_compiled, graph = True, due.graph
        if thread.doubt is not None:
            thread.doubt.settle()
        trace = trace or self._traces.adopt(graph, scope)
        function = trace.function if trace else self._traces.through_dynamo
        if graph.facts.refusal:
            graph.note_check(None)
        elif not graph.traced:
            if not self._check(due, function, scope) or graph.difference:
                self._traces.discard(graph)  # that may be its program's rounding: trace it again
                return self._run_whole(call, scope)
        elif not (graph.facts.can_rehearse and self._check(due, function, scope)):
            return self._run_beside(call, due, scope)
        elif trace and graph.facts.standalone and not (graph.difference or graph.runs):
            self._traces.save(trace, scope)
        due.inputs = ()  # or a cache's old tensors would seem to be held
        return function(**scope)

    def _learn(self, call: Call, scope: Scope) -> Any:
        """For a call that no trace holds for yet."""
        if self._extent != (extent := _extent(self.module)):  # as when a hook is removed
            self._extent, self._novelties = extent, 0
        if self._novelties >= MAX_NOVELTIES and self._novelties % 64:
            self._novelties += 1
            raise Declined("each call changes Python that it reads, as a counter or a list does")
        images = steady_images(self.backend, **scope)
        if stored := self._traces.load(scope):
            return stored.function(**scope)
        graphs = call.graphs
        try:
            with with_fixed_sizes(images):
                return self._traces.through_dynamo(**scope)
        except Exception as error:  # not all that Dynamo lets out are of its own classes
            if call.graphs > graphs or isinstance(error, _DYNAMOS):
                raise
            raise TorchDynamoException(str(error) or type(error).__name__) from error

    def _run_whole(self, call: Call, scope: Scope) -> Any:
        loop = thread.doubt if thread.doubt is not None and thread.doubt.is_undisturbed else None
        trace = None
        if loop is not None:
            trace, loop.last = loop.last, None
        if not (trace and trace.holds_for_arguments(scope)):
            trace = self._traces.find(scope)
        try:
            if trace:
                result = trace.function(**scope)
                if loop is not None and trace.graph.facts.can_rehearse:
                    loop.last = trace
            else:
                with _tracing(self._patches.memos):
                    result = self._learn(call, scope)
            self._novelties = 0
            return result
        except Due as raised:
            due = raised.with_traceback(None)
        with _tracing(self._patches.memos):
            return self._run_checked(call, due, trace or self._traces.find(scope), scope)

    def _run_traced(self, call: Call, args: Any, kwargs: Any) -> Any:
        if self._break:
            self.backend.summary.miss(call, self._break)
            with _tracing(self._patches.memos, is_whole=False):
                return self._in_parts(self.module, args, kwargs)
        graphs = call.graphs
        result = self._run_whole(call, {"module": self.module, "args": args, "kwargs": kwargs})
        separate(call.superseded)
        if call.graphs == graphs:
            self.backend.summary.miss(call, "Dynamo gave no graph for it")
        return result

    def _run(self, call: Call, args: Any, kwargs: Any) -> Any:
        failure = None
        if _is_another_thread_compiling():
            if thread.doubt is not None:
                thread.doubt.settle()
            self.backend.summary.note(call, "another thread was compiling")
            return _enter(self.module, args, kwargs)
        if (cause := self._obstacle()) is None:
            try:
                return self._run_traced(call, args, kwargs)
            # These are raised before any of the call has run.
            except Declined as declined:
                cause = declined.cause
            except FailOnRecompileLimitHit:
                cause = f"it has had more than {MAX_SIGNATURES} signatures"
            except TorchDynamoException as error:
                if any(hasattr(type(part), "generate") for part in [*self.module.modules()][1:]):
                    raise _Driver from None
                cause = failure = f"Dynamo cannot trace it as one graph ({_reason(error)})"
                call.has_compiled = True
        if cause:
            self.backend.summary.miss(call, cause)
        before = failure and _extent(self.module)
        result = _enter(self.module, args, kwargs)
        if failure:  # only now is it known not to be the caller's mistake
            has_set_up = _extent(self.module) != before and self._retries < MAX_RETRIES
            self._break, self._retries = None if has_set_up else failure, self._retries + 1
        return result


def serve(model: torch.nn.Module, options: Options) -> None:
    """A part is served where it is called from outside, as `generate()` calls an encoder."""
    patches = Patches(model)
    backend = Backend(
        options, Summary(type(model).__name__), integers={}, patches=weakref.ref(patches)
    )
    for part in model.modules():
        if part is model or part._modules:
            part._compiled_call_impl = Served(part, backend, patches)


def stop_serving(model: torch.nn.Module) -> None:
    for part in model.modules():
        if isinstance(part._compiled_call_impl, Served):
            del part._compiled_call_impl


def summary_of(model: torch.nn.Module) -> Summary:
    served = model._compiled_call_impl
    if not isinstance(served, Served):
        raise StitchError(f"This {type(model).__name__} was not given to stitch() without example.")
    return served.backend.summary
