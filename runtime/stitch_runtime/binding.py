"""Joins one instance of a generated module to its program, and decides what each call may do."""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad

from stitch_runtime import abi, paths, trees
from stitch_runtime.aliasing import Flags
from stitch_runtime.engine import Engine, Frame, Observer, Repeater
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.generated import Call, GeneratedClass
from stitch_runtime.layouts import ResultLayouts
from stitch_runtime.record import Record
from stitch_runtime.requirements import check_autocast, check_needs, precision_flags, settings
from stitch_runtime.results import ResultAliases
from stitch_runtime.verdicts import Verdicts
from stitch_runtime.weights import Addresses, Watch, replays
from stitch_runtime.weights.flags import copy_all

GRADIENTS = "gradients are wanted: call it under torch.no_grad() or torch.inference_mode()"
_requires_grad = attrgetter("requires_grad")


def strict() -> bool:
    return os.environ.get("STITCH_STRICT") == "1"


def check_device(device: torch.device) -> None:
    if device.type != "cuda" and not (device.type == "cpu" and strict()):
        raise NotCompiledError(f"the inputs are on {device}, not on a GPU")


@dataclass
class _Usual:
    """The form of the last call that had only tensors, and what was found out about it."""

    form: object
    names: list[str]
    sizes: dict[str, int]
    repeat: Repeater | None = None


@dataclass
class _Prepared:
    """The weights that the engine was given."""

    epoch: int
    addresses: Addresses
    watch: Watch | None
    """Of those that were copied. One that the steps read where it lies cannot go stale."""
    index_addresses: Addresses
    index_watch: Watch | None
    """The same for the weights that lead up to the last index."""


class Binding:
    """Lives in the instance's `__dict__`. A copy or a pickle of the module starts without one."""

    def __init__(self, generated: GeneratedClass, module: torch.nn.Module) -> None:
        self.generated = generated
        self.owner = id(module)
        self.fallbacks: Counter[str] = Counter()
        self.is_frozen = False
        self._lock = generated.lock
        self._verdicts = Verdicts(generated)
        self._engine: Engine | None = None
        self._prepared: _Prepared | None = None
        self._state: dict[str, torch.Tensor] = {}
        self._usual: _Usual | None = None
        self._flags, self._layouts = Flags(generated), ResultLayouts(generated)
        self._aliases = ResultAliases(generated)

    def __reduce__(self) -> tuple[Any, ...]:
        return (str, ())

    @property
    def prepared_bytes(self) -> int:
        return self._engine.example.prepared_bytes if self._engine else 0

    def invalidate(self) -> None:
        """Prepare the weights again before the next call."""
        with self._lock:
            self._prepared = None

    def refresh(self, module: torch.nn.Module) -> None:
        with self._lock:
            self._prepared = None
            self._verdicts.update(module)
            self._forget_traces()
            if self._engine is not None:
                # If the module no longer matches, its next call says so.
                with torch.no_grad(), suppress(NotCompiledError):
                    self._bind(module, self._engine.device, self._engine.flags)

    def release_if_moved(self) -> None:
        with self._lock:
            held = self._prepared
            if held is None or held.addresses.have_moved():
                self._engine, self._prepared, self._state, self._usual = None, None, {}, None
                self._verdicts.clear()

    def call(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        observer: Observer | None = None,
    ) -> Any:
        generated, record = self.generated, self.generated.record
        with self._lock:
            form, usual, early = None if kwargs or observer else _form(args), self._usual, None
            held = self._prepared
            if form and usual and usual.form == form:
                call = Call(args, kwargs, dict(zip(usual.names, args, strict=True)), usual.sizes)
                if usual.repeat and self._may_launch_early(module, call):
                    early = usual.repeat(args)
            else:
                call = generated.call(args, kwargs)
                usual = self._usual = _usual(form, call) if form else None
            inputs, sizes, engine = call.inputs, call.sizes, self._engine
            device = self._check_context(module, inputs)
            is_waiting = not (early or observer)
            if (
                is_waiting
                and engine
                and engine.device == device
                and self._may_launch_early(module, call)
            ):
                early = engine.run(inputs, sizes)
                if usual:
                    usual.repeat = engine.repeater(early, args)
            engine = self._ready(module, call, device)
            # Before the run, which may reshape an argument in place.
            sharing = self._verdicts.returns_aliases and self._aliases.of(module, call)
            frame = early if early and self._prepared is held else self._run(module, call, observer)
            namespace = generated.namespace
            result = trees.build(record.returns, frame.tensor, sizes, engine.device, namespace)
            if frame.has_copies:
                result = self._layouts.apply(module, call, result)
            return self._aliases.apply(sharing, module, call, result) if sharing else result

    def tune(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        call = self.generated.call(args, kwargs)
        with self._lock, torch.no_grad():
            self._ready(module, call, self._check_context(module, call.inputs)).tune(call.sizes)

    def _may_launch_early(self, module: torch.nn.Module, call: Call) -> bool:
        """Before the module is checked, so that checking overlaps with the GPU's work.

        The result is dropped if the module has changed. That is safe where the program only writes
        fresh outputs. But an index out of range ends the CUDA context, and may be valid in a table
        that has grown. So whatever leads up to the last index is checked first.
        """
        record, engine, held = self.generated.record, self._engine, self._prepared
        has_effects = record.updates or record.fallbacks or record.aliasing
        if not (engine and held) or has_effects or torch.is_grad_enabled() or engine.capturing():
            return False
        if not held.addresses.storages.is_same():  # sharding frees them
            return False
        return not self.generated.may_trap or (
            self._verdicts.index_alike(module, call, (engine.device, engine.flags, settings()))
            and not held.index_addresses.have_moved()
            and (held.index_watch is None or held.index_watch.is_current())
        )

    def _run(self, module: torch.nn.Module, call: Call, observer: Observer | None) -> Frame:
        record, engine, inputs = self.generated.record, self._engine, call.inputs
        assert engine is not None
        flags, untouched = self._flags.of(module, call, engine.device)
        inputs.update(self._state)
        inputs.update((path, _current(module, path, engine)) for path in record.rebound)
        written = [name for name in record.updates if name not in (*record.rebound, *untouched)]
        _check_unshared(written, inputs)
        frame = engine.run(inputs | flags, call.sizes, observer)
        if self._prepared and engine.capturing():
            replays.note_capture(self)
        if written:
            updates = [frame.tensor(record.updates[name]) for name in written]
            copy_all([inputs[name] for name in written], updates)
        for path in record.rebound:
            owner, _, name = path.rpartition(".")
            setattr(module.get_submodule(owner), name, frame.tensor(record.updates[path]))
        for name, method, axes in record.aliasing.get("reshaped", ()):
            getattr(inputs[name], method)(*axes)
        return frame

    def _check_context(
        self, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]
    ) -> torch.device:
        if torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state():
            raise NotCompiledError("the call is being traced or transformed")
        if forward_ad._current_level >= 0:
            raise NotCompiledError("forward-mode gradients are wanted")
        devices = {tensor.device for tensor in inputs.values() or module.state_dict().values()}
        if len(devices) != 1:
            raise NotCompiledError("the inputs are not on one device")
        (device,) = devices
        check_device(device)
        check_autocast(self.generated.record, device)
        if torch.is_grad_enabled():
            weights = self._engine.given if self._engine and self._prepared else module.parameters()
            if any(map(_requires_grad, (*inputs.values(), *weights))):
                raise NotCompiledError(GRADIENTS)
        return device

    def _ready(self, module: torch.nn.Module, call: Call, device: torch.device) -> Engine:
        """The engine, with current weights. Raises if the module is not what was compiled."""
        flags = precision_flags()
        self._verdicts.check(module, call, (device, flags, settings()))
        flags &= self._verdicts.allowed_flags
        engine, held = self._engine, self._prepared
        if engine and held and engine.flags == flags and engine.device == device:
            is_moved = held.epoch != self._verdicts.epoch or held.addresses.have_moved()
            if not is_moved:
                is_current = held.watch is None or held.watch.is_current()
                return engine if is_current else self._bind(module, device, flags)
        self._forget_traces()
        return self._bind(module, device, flags)

    def _forget_traces(self) -> None:
        """For when the module's tensors may lie otherwise. New values alone change no trace."""
        self._flags.forget()
        self._layouts.forget()
        self._aliases.forget()

    def _bind(self, module: torch.nn.Module, device: torch.device, flags: int) -> Engine:
        generated, record = self.generated, self.generated.record
        self._prepared = None
        engine = self._engine
        if engine is None or (engine.device, engine.flags) != (device, flags):
            check_needs(record, device, flags)
            library, workspaces = generated.library(device), generated.workspaces(device)
            engine = self._engine = Engine(library, record, device, flags, workspaces)
            self._usual = None

        weights = [
            weight_of(record, module, info, device) for info in engine.example.declared("weight")
        ]
        state = (info for info in engine.example.declared("input") if info.name in record.state)
        self._state = {info.name: weight_of(record, module, info, device) for info in state}
        if torch.is_grad_enabled() and any(map(_requires_grad, weights)):
            raise NotCompiledError(GRADIENTS)
        self._prepare(engine, weights, self._verdicts.epoch)
        return engine

    def _prepare(self, engine: Engine, weights: list[torch.Tensor], epoch: int) -> None:
        copied = engine.prepare(weights)
        if engine.capturing():  # preparation was recorded, and has not run
            return
        names = (info.name.lstrip(".") for info in engine.example.declared("weight"))
        indexed = {slot for slot, name in enumerate(names) if name in self.generated.indexed}
        watch, index_watch = (
            Watch([weights[slot] for slot in slots]) if slots and not self.is_frozen else None
            for slots in (copied, copied & indexed)
        )
        index_addresses = Addresses([weights[slot] for slot in indexed])
        self._prepared = _Prepared(epoch, Addresses(weights), watch, index_addresses, index_watch)

    def was_written(self) -> bool:
        held = self._prepared
        return held is None or (held.watch is not None and not held.watch.is_untouched())

    def before_replay(self) -> None:
        """A graph reads weights where they lay at capture, as one of the original would."""
        with self._lock:
            held, engine = self._prepared, self._engine
            if engine and (held is None or (held.watch and not held.watch.is_current())):
                self._prepare(engine, engine.given, held.epoch if held else -1)

    def after_harmless_replay(self) -> None:
        if self._prepared and self._prepared.watch:
            self._prepared.watch.replays += 1


def _form(args: tuple[Any, ...]) -> object:
    """Equal for two calls that one launch would suit. None unless all are ordinary tensors."""
    plain = (type(a) is torch.Tensor and torch._C._has_storage(a) and not a.is_nested for a in args)
    if not all(plain) or "STITCH_POISON" in os.environ:
        return None
    return [(a.shape, a.stride(), a.dtype, a.device, a.is_neg(), a.is_conj()) for a in args]


def _usual(form: object, call: Call) -> _Usual | None:
    given = list(map(id, call.args))
    is_plain = list(map(id, call.inputs.values())) == given
    return _Usual(form, [*call.inputs], call.sizes) if is_plain else None


def weight_of(
    record: Record, module: torch.nn.Module, info: abi.TensorInfo, device: torch.device
) -> torch.Tensor:
    """The module's tensor, or the constant, that the program declares as `info`."""
    if info.name in record.constants:
        values = trees.build(record.constants[info.name], _no_tensor, {}, device)
        literal = torch.tensor(values, dtype=getattr(torch, info.dtype), device="cpu")
        return literal.reshape(info.shape)
    return _checked(paths.resolve(module, info.name), info, device)


def _no_tensor(name: str) -> torch.Tensor:
    raise KeyError(name)


def _checked(value: object, info: abi.TensorInfo, device: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or type(value.data) is not torch.Tensor:
        raise NotCompiledError(f"{info.name} is a {type(value).__name__}, not a plain tensor")
    if value.dtype is not getattr(torch, info.dtype) or list(value.shape) != info.shape:
        raise NotCompiledError(
            f"{info.name} is {value.dtype} {list(value.shape)}, "
            f"and was compiled as {info.dtype} {info.shape}"
        )
    # A plain attribute does not follow .to(), and the original may move it in each call.
    if value.device != device and (isinstance(value, torch.nn.Parameter) or info.role == "input"):
        raise NotCompiledError(f"{info.name} is on {value.device}, and the inputs are on {device}")
    return value


def _current(module: torch.nn.Module, path: str, engine: Engine) -> torch.Tensor:
    """State that `forward` replaces. If it is a plain attribute, `.to()` has left it behind."""
    value = paths.resolve(module, path)
    info = next(info for info in engine.example.declared("input") if info.name == path)
    if isinstance(value, torch.Tensor):
        value = value.detach().to(engine.device)
    return _checked(value, info, engine.device)


def _check_unshared(written: list[str], inputs: Mapping[str, torch.Tensor]) -> None:
    """The program was traced with separate tensors, so it would miss a write through an alias."""
    owners: dict[int, str] = {}
    for name, tensor in inputs.items() if written else ():
        memory = tensor.untyped_storage().data_ptr()
        other = owners.setdefault(memory, name)
        if memory and other != name and (name in written or other in written):
            changed, kept = (name, other) if name in written else (other, name)
            raise NotCompiledError(f"{changed} is changed in place and shares memory with {kept}")
