"""Repeats a call of a form that has been checked in full, with the least work on the host.

Its loops over tensors run in C. `TensorGuards` is what Dynamo checks arguments with: it compares
each one's class, type, device, sizes, strides and dispatch keys, which tell of autocast, inference
mode, transforms and tracers too.
"""

import math
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch.autograd import forward_ad

from stitch_runtime import trees
from stitch_runtime.engine import Engine, Frame, mark_written
from stitch_runtime.generated import Call, GeneratedClass
from stitch_runtime.glance import Glance
from stitch_runtime.overlaps import Written, span_of
from stitch_runtime.requirements import autocast_state, precision_flags, settings
from stitch_runtime.tracing.guards import PLAIN, same

Tensors = Sequence[torch.Tensor]

MAX_RUNS = 16
_guards: Any = torch._C._dynamo.guards
_environment: Mapping[bytes, bytes] = vars(os.environ)["_data"]
_data_ptr = torch.Tensor.data_ptr


def _pick(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _context(autocast_device: str | None) -> tuple[object, ...]:
    """What a call depends on, beyond its arguments, its module and its dispatch keys."""
    return (
        precision_flags(),
        settings(),
        forward_ad._current_level,
        _environment.get(b"STITCH_STRICT"),
        _environment.get(b"STITCH_POISON"),
        autocast_device and autocast_state(autocast_device),
    )


def suits_shortcut(generated: GeneratedClass, call: Call, frame: Frame) -> bool:
    """Whether one launch was all of it, on arguments that are tensors and plain values."""
    record, values = generated.record, (*call.args, *call.kwargs.values())
    return (
        all(isinstance(value, (torch.Tensor, *PLAIN)) for value in values)
        and any(isinstance(value, torch.Tensor) for value in values)
        and not (record.fallbacks or record.updates or frame.has_input_copies)
        and not (record.aliasing.get("flagged") or record.aliasing.get("reshaped"))
        and 0 not in call.sizes.values()
        and "STITCH_POISON" not in os.environ
    )


class Shortcut:
    def __init__(
        self,
        generated: GeneratedClass,
        engine: Engine,
        call: Call,
        state: Mapping[str, torch.Tensor],
        frame: Frame,
    ) -> None:
        """`frame` is that of `call`, and `state` has the module's tensors among its arguments."""
        self._engine, self._layout = engine, frame.layout
        values = (*call.args, *call.kwargs.values())
        self._count, self._keywords = len(call.args), tuple(call.kwargs)
        self._constants = [(n, v) for n, v in enumerate(values) if not torch.is_tensor(v)]
        self._tensors_of = _pick([n for n, v in enumerate(values) if torch.is_tensor(v)])
        self._state = tuple(state.values())
        self._state_addresses = [*map(_data_ptr, self._state)]
        self._state_glance = Glance(self._state) if state else None
        tensors = self._tensors_of(values)
        self._check = _guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        self._autocast = engine.device.type if "autocast" in generated.record.served else None
        self._context = _context(self._autocast)

        slots = frame.layout.arguments
        outputs = [info for info in slots if info.role == "output"]
        self._outputs = [
            (tuple(o.shape), tuple(o.strides), getattr(torch, o.dtype)) for o in outputs
        ]
        names = [*_names(generated, call), *(info.name for info in outputs), *state]
        self._in_slots = _pick([names.index(info.name) for info in slots])
        self._pack = struct.Struct(f"{len(slots)}P").pack
        self._runs: dict[tuple[int, ...], Callable[[], int]] = {}
        """By the stream, and the addresses of the workspace and of the call's own tensors."""
        self._result = _builder(generated, call, [info.name for info in slots], engine.device)

        written, read = ([i.slot for i in slots if i.role == role] for role in ("state", "input"))
        self.writes = bool(written)
        self._written, self._read = _pick(written), _pick(read)
        spans = tuple(span_of(i.name, t) for i, t in zip(slots, frame.arguments, strict=True))
        self._lengths, self._names = ([span[n] for span in spans] for n in (1, 2))
        self._read_lengths, self._read_names = self._read(self._lengths), self._read(self._names)
        self._last_written: tuple[tuple[int, ...], Written] | None = None

    def match(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensors | None:
        """The call's tensors, if it has this form, whatever its context."""
        if len(args) != self._count or (tuple(kwargs) if kwargs else ()) != self._keywords:
            return None
        tensors = (*args, *kwargs.values()) if kwargs else args
        if self._constants:
            for place, constant in self._constants:
                if not same(tensors[place], constant):
                    return None
            tensors = self._tensors_of(tensors)
        if self._check(*tensors) and (self._state_glance is None or self._state_glance.is_same()):
            return tensors
        return None

    def is_in_context(self) -> bool:
        return _context(self._autocast) == self._context

    def launch(self, tensors: Tensors) -> Tensors | None:
        """The program's arguments. None if nothing was launched, since more must be done first."""
        engine = self._engine
        place = engine.place(self._layout)
        if place is None:
            return None
        workspace, stream = place
        fresh = (*tensors, *engine.allocate(self._outputs))
        key = (stream, _data_ptr(workspace), *map(_data_ptr, fresh))
        run = self._runs.get(key) or self._bind_run(key)
        if run is None:
            return None
        if self.writes:
            mark_written(self._written(self._in_slots(fresh + self._state)))
        if run():
            raise engine.context.failure()
        return self._in_slots(fresh + self._state)

    def _bind_run(self, key: tuple[int, ...]) -> Callable[[], int] | None:
        """After the checks that depend on addresses alone."""
        stream, workspace, *starts = key
        if math.gcd(*starts) % 16:
            return None
        addresses, layout = self._in_slots(starts + self._state_addresses), self._layout
        if self.writes:
            self._check_unshared(addresses)
        if len(self._runs) >= MAX_RUNS:
            self._runs.clear()
        given = layout.sizes, self._pack(*addresses), workspace, layout.schedule[0], stream
        run = self._runs[key] = self._engine.context.bound_run(*given)
        return run

    def result(self, arguments: Tensors) -> Any:
        return self._result(arguments)

    def _check_unshared(self, addresses: Sequence[int]) -> None:
        starts = self._written(addresses)
        if self._last_written is None or self._last_written[0] != starts:
            lengths, names = self._written(self._lengths), self._written(self._names)
            written = Written(zip(starts, lengths, names, strict=True))
            written.check(self._engine.weight_spans)
            self._last_written = starts, written
        others = zip(self._read(addresses), self._read_lengths, self._read_names, strict=False)
        self._last_written[1].check(others)


def _names(generated: GeneratedClass, call: Call) -> list[str]:
    """The program's name for each tensor of the call, though one be passed twice."""
    args, kwargs = trees.map_tensors((call.args, dict(call.kwargs)), torch.Tensor.detach)
    names = {id(tensor): name for name, tensor in generated.call(args, kwargs).inputs.items()}
    return [names[id(tensor)] for tensor in trees.tensors_in((args, kwargs))]


def _builder(
    generated: GeneratedClass, call: Call, names: list[str], device: torch.device
) -> Callable[[Tensors], Any]:
    """What makes the result from the program's arguments, which have these names."""
    returns, slots = generated.record.returns, {name: slot for slot, name in enumerate(names)}
    sizes, namespace = call.sizes, generated.namespace
    parts = returns if type(returns) is tuple else (returns,)
    if all(isinstance(part, dict) and "tensor" in part for part in parts):
        places = [slots[part["tensor"]] for part in parts]
        return _pick(places) if parts is returns else itemgetter(*places)
    return lambda given: trees.build(returns, lambda n: given[slots[n]], sizes, device, namespace)
