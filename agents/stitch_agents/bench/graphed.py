"""Makes a module's CUDA graph that is safe to replay beside other settings."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def twin(module: torch.nn.Module) -> torch.nn.Module:
    """Has the same tensors, but what `forward` assigns stays its own. A deep copy can fail."""
    other = object.__new__(type(module))
    parts = {name: part if part is None else twin(part) for name, part in module._modules.items()}
    vars(other).update(vars(module), _buffers=dict(module._buffers), _modules=parts)
    return other


class KeptCasts(TorchDispatchMode):
    """Holds the copies of weights that autocast caches, and frees when its context ends."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.casts: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_cast = func in (torch.ops.aten._to_copy.default, torch.ops.aten.to.dtype)
        if is_cast and isinstance(args[0], torch.nn.Parameter):
            self.casts.append(result)
        return result


class Graphed:
    """Replays in place, with no copy of the inputs or outputs: the least that a graph can cost."""

    def __init__(
        self, call: Callable[[], object], module: torch.nn.Module, *, is_eager: bool
    ) -> None:
        stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        kept = KeptCasts()
        with torch.cuda.stream(stream):
            with kept if is_eager else nullcontext():  # a compiler would trace the mode
                call()
            call()
        # A graph holds only addresses. `forward` may let go of state that the graph reads, and
        # torch.compile frees cuBLAS's workspaces, so the graph must get one from its own pool.
        self._held = (module, twin(module), kept.casts)
        torch._C._cuda_clearCublasWorkspaces()
        with torch.cuda.graph(self._graph, stream=stream):
            call()

    def __call__(self) -> None:
        self._graph.replay()
