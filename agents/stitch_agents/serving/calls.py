"""Sends the calls of a model, and of its parts, through Dynamo."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.fx.experimental import _config

from stitch_agents.serving.backend import Backend, Graph, Unchecked, Untrue
from stitch_agents.serving.buffers import separate
from stitch_agents.serving.rehearsal import first_difference
from stitch_agents.serving.store import Options
from stitch_agents.serving.summary import Abandoned, Call, Summary, thread
from stitch_runtime.binding import GRADIENTS, check_device
from stitch_runtime.dropin import may_leave_graph
from stitch_runtime.errors import NotCompiledError, StitchError
from stitch_runtime.tracing import is_tracing

MAX_SIGNATURES = 32
_DYNAMO: Any = torch._dynamo.config
_SHAPES: Any = _config
# These patch in a tenth of the time that `patch` takes, and each call needs them.
_set_dynamo = _DYNAMO._make_closure_patcher(
    recompile_limit=MAX_SIGNATURES,
    specialize_float=True,  # else each would be an input that is read back on the CPU
    skip_nnmodule_hook_guards=False,  # else a hook that is added later would be skipped
)
# Sizes that are equal by chance, as a batch and a count of heads may be, stay apart.
_set_shapes = _SHAPES._make_closure_patcher(use_duck_shape=False)


def _enter(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def _reason(error: Exception) -> str:
    lines = str(getattr(error, "inner_exception", error)).strip().splitlines() or [
        type(error).__name__
    ]
    places = re.findall(r'File "(?:.*/)?(.+)", line (\d+)', str(error))
    return lines[0] + "".join(f", at {file}:{line}" for file, line in places[-1:])


class Served:
    """Stands where `Module.compile` puts its function, so copies and pickles start without it."""

    def __init__(self, module: torch.nn.Module, backend: Backend) -> None:
        self.module, self.backend = module, backend
        self._break: str | None = None
        """Why Dynamo cannot trace the module as one graph."""
        self.rehearsed: set[object] = set()
        """The kinds of `generate()` whose programs have been started."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.is_serving or is_tracing() or not may_leave_graph():
            return self.module._call_impl(*args, **kwargs)
        return self._serve(args, kwargs)

    def _compiled(self, is_whole: bool) -> Callable[..., Any]:
        """Dynamo keeps its graphs, and counts them, for each code object."""
        own = FunctionType(_enter.__code__.replace(), globals())
        compiled: Callable[..., Any] = torch.compile(
            own, backend=replace(self.backend, is_whole=is_whole), dynamic=True, fullgraph=is_whole
        )
        return compiled

    @cached_property
    def _whole(self) -> Callable[..., Any]:
        return self._compiled(is_whole=True)

    @cached_property
    def _in_parts(self) -> Callable[..., Any]:
        lenient: Callable[..., Callable[..., Any]] = torch._dynamo.config.patch(
            suppress_errors=True
        )
        return lenient(self._compiled(is_whole=False))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _serve(self, args: Any, kwargs: Any) -> Any:
        thread.is_serving = True
        try:
            with self.backend.summary.counting() as call:
                return self._run(call, args, kwargs)
        finally:
            thread.is_serving = False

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
        try:
            if not torch.cuda.is_initialized():
                check_device(torch.device("cpu"))
        except NotCompiledError as error:
            return str(error)
        return None

    def _check(self, graph: Graph, args: Any, kwargs: Any) -> None:
        """If eager PyTorch raises, so does the call, and the next one is checked."""
        graph.is_unchecked = False
        calls = (_enter, self._whole)
        try:
            with self.backend.summary.rehearsing():
                graph.difference = first_difference(
                    self.module, (args, kwargs), calls, graph.tolerance
                )
        except (torch.OutOfMemoryError, Unchecked, Abandoned, Untrue):
            pass  # there is no room for the copies, or Dynamo tells them from the arguments
        except BaseException:
            graph.is_unchecked = True
            raise

    def _run_traced(self, call: Call, args: Any, kwargs: Any) -> Any:
        if self._break:
            self.backend.summary.miss(call, self._break)
            return self._in_parts(self.module, args, kwargs)
        graphs = call.graphs
        try:
            result = self._whole(self.module, args, kwargs)
        except Unchecked as new:
            graph = new.graph
        else:
            separate(call.superseded)
            if call.graphs == graphs:
                self.backend.summary.miss(call, "Dynamo gave no graph for it")
            return result
        if thread.doubt is not None:
            thread.doubt.settle()
        self._check(graph, args, kwargs)
        return self._run_traced(call, args, kwargs)

    def _run(self, call: Call, args: Any, kwargs: Any) -> Any:
        failure = None
        if (cause := self._obstacle()) is None:
            undo_dynamo, undo_shapes = _set_dynamo(), _set_shapes()
            try:
                return self._run_traced(call, args, kwargs)
            # These are raised before any of the call has run.
            except Untrue as untrue:
                cause = str(untrue)
            except FailOnRecompileLimitHit:
                cause = f"it has had more than {MAX_SIGNATURES} signatures"
            except TorchDynamoException as error:
                cause = failure = f"Dynamo cannot trace it as one graph ({_reason(error)})"
                call.has_compiled = True
            finally:
                undo_shapes()
                undo_dynamo()
        self.backend.summary.miss(call, cause)
        result = _enter(self.module, args, kwargs)
        self._break = self._break or failure  # only now is it known not to be the caller's mistake
        return result


def serve(model: torch.nn.Module, options: Options) -> None:
    """A part is served where it is called from outside, as `generate()` calls an encoder."""
    backend = Backend(options, Summary(type(model).__name__), integers={}, is_as_eager=True)
    for part in model.modules():
        if part is model or part._modules:
            part._compiled_call_impl = Served(part, backend)


def stop_serving(model: torch.nn.Module) -> None:
    for part in model.modules():
        if isinstance(part._compiled_call_impl, Served):
            del part._compiled_call_impl


def summary_of(model: torch.nn.Module) -> Summary:
    served = model._compiled_call_impl
    if not isinstance(served, Served):
        raise StitchError(f"This {type(model).__name__} was not given to stitch() without example.")
    return served.backend.summary
