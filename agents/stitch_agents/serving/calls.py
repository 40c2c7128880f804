"""Sends the calls of a model, and of its parts, through Dynamo."""

import re
from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.fx.experimental import _config

from stitch_agents.serving.backend import Backend
from stitch_agents.serving.store import Options
from stitch_agents.serving.summary import Call, Summary, thread
from stitch_runtime.binding import GRADIENTS, check_device
from stitch_runtime.dropin import may_leave_graph
from stitch_runtime.errors import NotCompiledError, StitchError
from stitch_runtime.tracing import is_tracing

MAX_SIGNATURES = 32
_SHAPES: Any = _config
_SETTINGS = {
    "recompile_limit": MAX_SIGNATURES,
    "specialize_float": True,  # else each would be an input that is read back on the CPU
    "skip_nnmodule_hook_guards": False,  # else a hook that is added later would be skipped
}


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

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.is_serving or is_tracing() or not may_leave_graph():
            return self.module._call_impl(*args, **kwargs)
        return self._serve(args, kwargs)

    def _compiled(self, **options: Any) -> Callable[..., Any]:
        """Dynamo keeps its graphs, and counts them, for each code object."""
        own = FunctionType(_enter.__code__.replace(), globals())
        compiled: Callable[..., Any] = torch.compile(
            own, backend=self.backend, dynamic=True, **options
        )
        return compiled

    @cached_property
    def _whole(self) -> Callable[..., Any]:
        return self._compiled(fullgraph=True)

    @cached_property
    def _in_parts(self) -> Callable[..., Any]:
        lenient: Callable[..., Callable[..., Any]] = torch._dynamo.config.patch(
            suppress_errors=True
        )
        return lenient(self._compiled())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _serve(self, args: Any, kwargs: Any) -> Any:
        thread.is_serving = True
        try:
            with self.backend.summary.counting() as call:
                return self._run(call, args, kwargs)
        finally:
            thread.is_serving = False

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

    def _run(self, call: Call, args: Any, kwargs: Any) -> Any:
        summary, failure = self.backend.summary, None
        if (cause := self._obstacle()) is None:
            # Sizes that are equal by chance, as a batch and a count of heads may be, stay apart.
            with torch._dynamo.config.patch(_SETTINGS), _SHAPES.patch(use_duck_shape=False):
                if self._break:
                    summary.miss(call, self._break)
                    return self._in_parts(self.module, args, kwargs)
                try:
                    result = self._whole(self.module, args, kwargs)
                    if not call.graphs:
                        summary.miss(call, "Dynamo gave no graph for it")
                    return result
                # These are raised before any of the call has run.
                except FailOnRecompileLimitHit:
                    cause = f"it has had more than {MAX_SIGNATURES} signatures"
                except TorchDynamoException as error:
                    cause = failure = f"Dynamo cannot trace it as one graph ({_reason(error)})"
                    call.has_compiled = True
        summary.miss(call, cause)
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
