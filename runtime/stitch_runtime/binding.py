"""Joins one instance of a generated module to its program, and decides what each call may do."""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad

from stitch_runtime import containers, paths, trees
from stitch_runtime.aliasing import Flags
from stitch_runtime.engine import Engine, Frame, Observer
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.format_1_trial import confirm
from stitch_runtime.generated import Call, GeneratedClass, Verdict
from stitch_runtime.held import held_state, rebound_state, weight_of
from stitch_runtime.layouts import ResultLayouts
from stitch_runtime.overlaps import Written, span_of
from stitch_runtime.record import OLD
from stitch_runtime.requirements import check_autocast, check_needs, precision_flags, settings
from stitch_runtime.results import ResultAliases
from stitch_runtime.shortcut import Shortcut, Tensors, suits_shortcut
from stitch_runtime.subclasses import is_wrapper
from stitch_runtime.tracing.sharing import Shared
from stitch_runtime.verdicts import Verdicts
from stitch_runtime.weights import Addresses, Watch, replays
from stitch_runtime.weights.flags import copy_all

GRADIENTS = "gradients are wanted: call it under torch.no_grad() or torch.inference_mode()"
MAX_KNOWN = 16
_requires_grad = attrgetter("requires_grad")


def strict() -> bool:
    return os.environ.get("STITCH_STRICT") == "1"


def check_device(device: torch.device) -> None:
    if device.type != "cuda" and not (device.type == "cpu" and strict()):
        raise NotCompiledError(f"the inputs are on {device}, not on a GPU")


@dataclass(eq=False, slots=True)
class _Known:
    """A form of call that has been checked in full."""

    shortcut: Shortcut
    verdicts: list[Verdict]
    sharing: list[Shared]
    is_as_built: bool
    """Whether the result needs none of eager's aliases or containers."""
    may_launch_early: bool
    wants_gradients: bool
    may_launch_first: bool
    """Even before its context is checked, until that has once wasted a launch."""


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
    known: list[_Known] = field(default_factory=list)
    """The most recently used first."""

    def is_current(self) -> bool:
        return not self.addresses.have_moved() and (self.watch is None or self.watch.is_current())

    def catch_up(self, watch: Watch, engine: Engine) -> None:
        """After a replayed graph. It comes before the launch, which a comparison would wait for."""
        now = replays.count()
        if self.addresses.storages.is_same() and watch.is_untouched():
            has_prepared = engine.prepare_again()
            if has_prepared or watch.is_current():
                for each in filter(None, (watch, self.index_watch)):
                    each.pass_over_replays(now, has_compared=not has_prepared)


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
        self._flags, self._layouts = Flags(generated), ResultLayouts(generated)
        self._aliases = ResultAliases(generated)

    def __reduce__(self) -> tuple[Any, ...]:
        return (str, ())

    @property
    def prepared_bytes(self) -> int:
        return self._engine.example.prepared_bytes if self._engine else 0

    def trust(self) -> None:
        """Take the module for the one that was stitched, with no trace, now and later.

        It is for a module whose source Stitch wrote and that no user holds. Its `forward` returns
        no alias and sets no flag, and its tensors are not rebound. Writes to them are noticed.
        """
        self._verdicts.is_trusted = True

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

    def release_if_moved(self, module: torch.nn.Module) -> None:
        with self._lock:
            held, device = self._prepared, self._engine and self._engine.device
            # A tensor subclass moves by getting other inner tensors.
            has_left = any(is_wrapper(p) and p.device != device for p in module.parameters())
            if held is None or has_left or held.addresses.have_moved():
                self._engine, self._prepared, self._state = None, None, {}
                self._verdicts.clear()

    def call(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        observer: Observer | None = None,
    ) -> Any:
        with self._lock:
            held = self._prepared
            if held and not observer and held.epoch == self._verdicts.epoch:
                for known in held.known:
                    tensors = known.shortcut.match(args, kwargs)
                    if tensors is None:
                        continue
                    early = None
                    if (  # as `_is_safe_early`, in line since the GPU is idle until then
                        known.may_launch_first
                        and held.addresses.storages.is_same()
                        and not (held.watch and held.watch.is_behind())
                    ):
                        early = known.shortcut.launch(tensors)
                    if not known.shortcut.is_in_context():
                        known.may_launch_first, early = False, None
                        continue
                    if (arguments := self._repeat(module, held, known, tensors, early)) is None:
                        del early  # its memory is free for the next try
                        break
                    result = known.shortcut.result(arguments)
                    if known.is_as_built:
                        return result
                    call = Call(args, kwargs, {}, {})
                    return self._as_eager(module, call, known.verdicts, known.sharing, result)
            return self._call_in_full(module, self.generated.call(args, kwargs), observer)

    def _repeat(
        self,
        module: torch.nn.Module,
        held: _Prepared,
        known: _Known,
        tensors: Tensors,
        early: Tensors | None,
    ) -> Tensors | None:
        """The program's arguments after its launch. None if the call must be checked in full.

        `early` has them if it has been launched already.
        """
        assert self._engine is not None
        if known is not held.known[0]:
            held.known.remove(known)
            held.known.insert(0, known)
        if early is None:
            if held.watch and held.watch.is_behind():
                held.catch_up(held.watch, self._engine)
            if known.may_launch_early and self._is_safe_early(module, held, known):
                early = known.shortcut.launch(tensors)
        for verdict in known.verdicts:
            if verdict.guards.change(module) or verdict.guards.has_exchanged:
                return None
            if verdict.asked and verdict.unusual(tensors):
                return None
        if known.wants_gradients and any(map(_requires_grad, self._engine.given)):
            return None
        if not held.is_current():
            return None
        return known.shortcut.launch(tensors) if early is None else early

    def _is_safe_early(self, module: torch.nn.Module, held: _Prepared, known: _Known) -> bool:
        """To launch before the module is checked, so that checking overlaps with the GPU's work.

        The result is dropped if the module has changed. That is safe where the program only writes
        fresh outputs. But an index out of range ends the CUDA context, and may be valid in a table
        that has grown. So whatever leads up to the last index is checked first.
        """
        if not held.addresses.storages.is_same():  # sharding frees them
            return False
        return not self.generated.may_trap or (
            not any(verdict.index_guards.change(module) for verdict in known.verdicts)
            and not held.index_addresses.have_moved()
            and (held.index_watch is None or held.index_watch.is_current())
        )

    def _call_in_full(self, module: torch.nn.Module, call: Call, observer: Observer | None) -> Any:
        generated, device = self.generated, self._check_context(module, call.inputs)
        verdicts = self._check(module, call, device)
        engine = self._ready(module, device)
        if generated.unconfirmed:
            confirm(generated, module, call, engine, self._state)
        self._verdicts.fill_caches(module, call, verdicts)
        # Before the run, which may reshape an argument in place.
        sharing = self._aliases.of(module, call) if self._verdicts.returns_aliases else []
        frame = self._run(module, call, observer)
        returns, namespace = generated.record.returns, generated.namespace
        result = built = trees.build(returns, frame.tensor, call.sizes, device, namespace)
        if frame.has_input_copies or engine.has_weight_copies:
            result = self._layouts.apply(module, call, result)
        held = self._prepared
        flags = verdicts[-1].flags if verdicts else {}
        for (place, key), value in flags.items():
            place.put(key, value)
        is_usual = frame.layout.runs > 1 and result is built and not (observer or flags)
        if held and is_usual and suits_shortcut(generated, call, frame):
            self._learn(held, call, frame, verdicts, sharing)
        return self._as_eager(module, call, verdicts, sharing, result)

    def _as_eager(
        self,
        module: torch.nn.Module,
        call: Call,
        verdicts: list[Verdict],
        sharing: list[Shared],
        result: Any,
    ) -> Any:
        result = self._aliases.apply(sharing, module, call, result) if sharing else result
        if verdicts and (returned := verdicts[-1].returned):
            given = self.generated.containers_of(call) if returned.arguments else []
            return containers.hand_back(result, returned, given)
        return result

    def _learn(
        self,
        held: _Prepared,
        call: Call,
        frame: Frame,
        verdicts: list[Verdict],
        sharing: list[Shared],
    ) -> None:
        assert self._engine is not None
        alike = (each.shortcut for each in held.known if each.shortcut.is_in_context())
        if not any(shortcut.match(call.args, call.kwargs) for shortcut in alike):
            shortcut = Shortcut(self.generated, self._engine, call, self._state, frame)
            wants_gradients = torch.is_grad_enabled()
            is_early = bool(verdicts) and not (shortcut.writes or wants_gradients)
            is_as_built = not (sharing or (verdicts and verdicts[-1].returned))
            facts = is_as_built, is_early, wants_gradients, is_early and not self.generated.may_trap
            held.known.insert(0, _Known(shortcut, verdicts, sharing, *facts))
            del held.known[MAX_KNOWN:]

    def tune(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        call = self.generated.call(args, kwargs)
        with self._lock, torch.no_grad():
            self._check(module, call, device := self._check_context(module, call.inputs))
            self._ready(module, device).tune(call.sizes)

    def _run(self, module: torch.nn.Module, call: Call, observer: Observer | None) -> Frame:
        record, engine, inputs = self.generated.record, self._engine, call.inputs | self._state
        assert engine is not None
        flags, untouched = self._flags.of(module, call, engine.device)
        inputs.update((path, rebound_state(module, path, engine)) for path in record.rebound)
        olds = {path + OLD: paths.resolve(module, path) for path in record.rebound}
        targets = {k: v for k, v in inputs.items() if k not in (*record.rebound, *untouched)} | olds
        written = [name for name in record.updates if name in targets]
        changed = {name.removesuffix(OLD) for name in written}
        _check_unshared({*changed, *engine.written}, inputs, engine)
        frame = engine.run(inputs | flags, call.sizes, observer)
        if self._prepared and engine.capturing():
            replays.note_capture(self)
        if written:
            updates = [frame.tensor(record.updates[name]) for name in written]
            copy_all([targets[name] for name in written], updates)
        for path in record.rebound:
            paths.assign(module, path, frame.tensor(record.updates[path]))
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

    def _check(self, module: torch.nn.Module, call: Call, device: torch.device) -> list[Verdict]:
        """Raises if the module is not what was compiled."""
        return self._verdicts.check(module, call, (device, precision_flags(), settings()))

    def _ready(self, module: torch.nn.Module, device: torch.device) -> Engine:
        """The engine, with current weights."""
        flags = precision_flags() & self._verdicts.allowed_flags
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

        weights = [
            weight_of(record, module, info, device) for info in engine.example.declared("weight")
        ]
        state = held_state(record, engine.example)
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
            if engine is None:
                return
            if held and held.watch and held.watch.is_behind():
                held.catch_up(held.watch, engine)
            if held is None or (held.watch and not held.watch.is_current()):
                self._prepare(engine, engine.given, held.epoch if held else -1)
            engine.enter_stream()

    def after_harmless_replay(self) -> None:
        held = self._prepared
        for watch in filter(None, (held.watch, held.index_watch) if held else ()):
            watch.replays += 1


def _check_unshared(written: set[str], inputs: Mapping[str, torch.Tensor], engine: Engine) -> None:
    if written:
        others = (span_of(name, tensor) for name, tensor in inputs.items() if name not in written)
        memory = Written(span_of(name, inputs[name]) for name in written)
        memory.check((*others, *engine.weight_spans))
