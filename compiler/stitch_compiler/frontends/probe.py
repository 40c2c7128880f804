"""Traces `forward` as its generated module will, to learn what `torch.export` does not report.

That is its fingerprint, whether it changes anything in Python, and whether it does the same at
sizes 0 and 1, which export assumes away.
"""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stitch_compiler.errors import CaptureError
from stitch_runtime import trees
from stitch_runtime.errors import AssignmentError, NotCompiledError
from stitch_runtime.tracing import Trace, trace


@dataclass(frozen=True)
class Probe:
    trace: Trace
    calls: list[tuple[object, ...]]
    """Each torch function called, with its float arguments and the ranks of its results."""
    shapes: list[list[int]]
    """Of the tensors returned."""
    optional: set[int]
    """The calls that do nothing where the run-time sizes are 1."""

    def is_repeated_by(self, smaller: "Probe") -> bool:
        matched = 0
        for number, call in enumerate(self.calls):
            if smaller.calls[matched : matched + 1] == [call]:
                matched += 1
            elif number not in self.optional:
                return False
        return matched == len(smaller.calls)


class _Recorder(TorchFunctionMode):
    def __init__(self, varying: Container[int]) -> None:
        self._varying = varying
        self.optional: set[int] = set()
        self.calls: list[tuple[object, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        ranks = [t.ndim for t in trees.tensors_in(result)]
        if ranks:
            if self._only_widens(func, args, result):
                self.optional.add(len(self.calls))
            floats = [repr(x) for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, float)]
            self.calls.append((getattr(func, "__name__", ""), floats, ranks))
        return result

    def _only_widens(self, func: Any, args: Any, result: Any) -> bool:
        """Whether it expands to a run-time size, which transformers skips where that is 1."""
        if func is not torch.Tensor.expand or args[0].ndim != result.ndim:
            return False
        sizes = zip(args[0].shape, result.shape, strict=True)
        return all(old == new or new in self._varying for old, new in sizes)


def refusal_of(error: AssignmentError) -> CaptureError:
    return CaptureError(
        f"{error}, which a CUDA program cannot do. "
        "Keep state in a tensor of fixed size, fill a cache in __init__, or return the value.",
        *error.place or (),
    )


def probe(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    varying: Collection[int] = (),
) -> Probe:
    recorder = _Recorder(varying)
    seen = trace(type(module).forward, module, args, kwargs, varying=varying, around=recorder)
    if isinstance(seen.error, AssignmentError):
        raise refusal_of(seen.error)
    if isinstance(seen.error, NotCompiledError):
        raise CaptureError(f"{seen.error}, which a CUDA program cannot call.")
    if seen.error:
        raise seen.error
    trees.register_dataclasses(seen.result)
    tensors = [leaf for leaf in pytree.tree_leaves(seen.result) if isinstance(leaf, torch.Tensor)]
    return Probe(
        seen, recorder.calls, [list(tensor.shape) for tensor in tensors], recorder.optional
    )
