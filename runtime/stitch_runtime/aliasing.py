"""Whether `contiguous()`, `reshape()`, `to()` and their like copy, as strides and devices decide.

It shows only when a later in-place write reaches, or misses, the other tensor. A program for which
it does takes one truth value for each such call, so it is right for every layout of its arguments.
The calls are told apart by their order in `forward`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from stitch_runtime.errors import NotCompiledError
from stitch_runtime.generated import Call, GeneratedClass
from stitch_runtime.overlaps import memory
from stitch_runtime.tracing import trace

MAX_LAYOUTS = 256
_RESHAPES = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}
_MOVES = {"cpu", "cuda", "type_as"}
_PLACES = (torch.memory_format, torch.device, str, torch.Tensor)


def flag_name(call: int) -> str:
    """Of the program's input that says whether this call returns an alias."""
    return f"aliased:{call}"


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "").partition(".")[0]


def viewed_or_copied(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], result: object
) -> torch.Tensor | None:
    """The call's operand, if the result is an alias of it for some layouts and else a copy."""
    source = next(iter((*args, *kwargs.values())), None)
    if not (isinstance(source, torch.Tensor) and isinstance(result, torch.Tensor)):
        return None
    name = name_of(function)
    converts = name in ("to", "type", "as_tensor", "asarray", "float", "double", "half", "bfloat16")
    places = converts and any(isinstance(given, _PLACES) for given in (*args[1:], *kwargs.values()))
    may_alias = name in _RESHAPES or name in _MOVES or places
    return source if may_alias and source.dtype == result.dtype else None


class _Outcomes(TorchFunctionMode):
    def __init__(self) -> None:
        self.is_alias: list[bool] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (source := viewed_or_copied(func, args, kwargs or {}, result)) is not None:
            if isinstance(result, FakeTensor) and not isinstance(source, FakeTensor):  # a weight
                source = result.fake_mode.from_tensor(source)
            self.is_alias.append(memory(source) == memory(result))
        return result


class Flags:
    """Finds the flags for each layout of the arguments, by running `forward` on fake tensors."""

    def __init__(self, generated: GeneratedClass) -> None:
        self._generated, self._record = generated, generated.record.aliasing
        self._outcomes: dict[object, list[bool]] = {}
        self._truths: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def forget(self) -> None:
        """For when the module has changed."""
        self._outcomes.clear()

    def _is_alias(self, module: torch.nn.Module, call: Call) -> list[bool]:
        key = tuple((t.shape, t.stride(), t.device) for t in call.inputs.values())
        if key not in self._outcomes:
            if len(self._outcomes) >= MAX_LAYOUTS:
                del self._outcomes[next(iter(self._outcomes))]
            seen = _Outcomes()
            trace(self._generated.original.forward, module, call.args, call.kwargs, around=seen)
            self._outcomes[key] = seen.is_alias
        return self._outcomes[key]

    def of(
        self, module: torch.nn.Module, call: Call, device: torch.device
    ) -> tuple[dict[str, torch.Tensor], list[str]]:
        """The program's flags, and the arguments that this call leaves as they are."""
        record = self._record
        if "calls" not in record:
            return {}, []
        is_alias = self._is_alias(module, call)
        if len(is_alias) != record["calls"] or any(
            is_alias[number] != assumed for number, assumed in record["assumed"].items()
        ):
            raise NotCompiledError(
                "with these strides, an in-place write reaches other tensors than it did"
            )
        if device not in self._truths:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise NotCompiledError("its first call is being captured in a CUDA graph")
            self._truths[device] = (
                torch.tensor(False, device=device),
                torch.tensor(True, device=device),
            )
        flagged = record["flagged"]
        flags = {flag_name(number): self._truths[device][is_alias[number]] for number in flagged}
        return flags, [] if any(is_alias[number] for number in flagged) else record["untouched"]
