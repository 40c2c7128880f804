"""Joins one instance of a generated module to its program, and decides what each call may do."""

import inspect
import os
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stitch_runtime import abi, baked, build, trees
from stitch_runtime.arguments import Arguments
from stitch_runtime.engine import Engine, Frame, Observer, Repeater, Workspaces
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.guards import Snapshot
from stitch_runtime.record import Record
from stitch_runtime.requirements import check_autocast, check_needs, precision_flags


def strict() -> bool:
    return os.environ.get("STITCH_STRICT") == "1"


def target_of(device: torch.device) -> str:
    if device.type == "cpu":
        return build.HOST
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Fused optimizers write parameters without giving them a new version."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version(group["params"])


register_optimizer_step_post_hook(_after_optimizer_step)


class Pair:
    """What all instances of one generated class share."""

    def __init__(self, wrapper: Path, record: Record, original: type[torch.nn.Module]) -> None:
        self.record, self.original = record, original
        self.cuda = wrapper.parent / record.cuda
        self.arguments = Arguments(record, original.forward)
        self.changed_sources = record.changed_sources(wrapper.parent)
        self.namespace = getattr(inspect.unwrap(original.forward), "__globals__", {})
        self.lock = threading.RLock()
        self._libraries: dict[str, Path] = {}
        self._workspaces: WeakValueDictionary[torch.device, Workspaces] = WeakValueDictionary()

    def workspaces(self, device: torch.device) -> Workspaces:
        """The instances take turns, so one workspace for each stream serves them all."""
        return self._workspaces.setdefault(device, Workspaces())

    def library(self, device: torch.device) -> Path:
        """Built from the text on disk at the first call, and kept for the life of the process."""
        target = target_of(device)
        if target not in self._libraries or not self._libraries[target].exists():
            self._libraries[target] = build.build(self.cuda, target)
        return self._libraries[target]


class Binding:
    """Lives in the instance's `__dict__`. A copy or a pickle of the module starts without one."""

    def __init__(self, pair: Pair, module: torch.nn.Module) -> None:
        self.pair = pair
        self.owner = id(module)
        self.fallbacks: Counter[str] = Counter()
        self._lock = pair.lock
        self._engine: Engine | None = None
        self._snapshot: Snapshot | None = None
        self._state: dict[str, torch.Tensor] = {}
        self._last: tuple[object, Repeater | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (str, ())

    @property
    def prepared_bytes(self) -> int:
        return self._engine.example.prepared_bytes if self._engine else 0

    def invalidate(self) -> None:
        """Look at the module afresh, and prepare its weights again, before the next call."""
        with self._lock:
            self._snapshot = None

    def refresh(self, module: torch.nn.Module) -> None:
        with self._lock:
            self._snapshot = None
            if self._engine is not None:
                # If the module no longer matches, its next call says so.
                with torch.no_grad(), suppress(NotCompiledError):
                    self._bind(module, self._engine.device, self._engine.flags)

    def release_if_moved(self) -> None:
        with self._lock:
            if self._snapshot is None or self._snapshot.weights_moved():
                self._snapshot, self._engine, self._state, self._last = None, None, {}, None

    def call(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        observer: Observer | None = None,
    ) -> Any:
        record = self.pair.record
        with self._lock:
            form = None if kwargs or observer else _form(args)
            early = self._repeat_early(form, args)
            inputs, sizes = self.pair.arguments.check(args, kwargs)
            device = self._check_context(module, inputs)
            if not (early or observer):
                early = self._run_early(device, inputs, sizes)
            engine, was_current = self._ready(module, device)
            inputs.update(self._state)
            inputs.update((path, _current(module, path, engine)) for path in record.rebound)
            written = [name for name in record.updates if name not in record.rebound]
            _check_unshared(written, inputs)
            frame = early if early and was_current else engine.run(inputs, sizes, observer)
            if (
                form
                and early is frame
                and not (self._last and self._last[1] and self._last[0] == form)
            ):
                self._last = (form, engine.repeater(frame, args))
            if written:
                updates = [frame.tensor(record.updates[name]) for name in written]
                torch._foreach_copy_([inputs[name] for name in written], updates)
            for path in record.rebound:
                owner, _, name = path.rpartition(".")
                setattr(module.get_submodule(owner), name, frame.tensor(record.updates[path]))
        return trees.build(record.returns, frame.tensor, sizes, engine.device, self.pair.namespace)

    def tune(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        inputs, sizes = self.pair.arguments.check(args, kwargs)
        with self._lock, torch.no_grad():
            self._ready(module, self._check_context(module, inputs))[0].tune(sizes)

    def _repeat_early(self, form: object, args: tuple[Any, ...]) -> Frame | None:
        """As `_run_early`, but before any check, if the call has the form of the last one."""
        if not (self._last and self._snapshot) or torch.is_grad_enabled():
            return None
        last_form, repeat = self._last
        return repeat(args) if repeat and form == last_form else None

    def _run_early(
        self, device: torch.device, inputs: Mapping[str, torch.Tensor], sizes: Mapping[str, int]
    ) -> Frame | None:
        """Launch before the module is checked, so that checking overlaps with the GPU's work.

        The result is dropped if the module has changed. That is safe where the program only writes
        fresh outputs, and its weights are still where they were.
        """
        engine, snapshot, record = self._engine, self._snapshot, self.pair.record
        if (
            not (engine and snapshot)
            or record.updates
            or record.fallbacks
            or engine.device != device
        ):
            return None
        if torch.is_grad_enabled() or engine.capturing() or not engine.owns_weights():
            return None
        return engine.run(inputs, sizes)

    def _ready(self, module: torch.nn.Module, device: torch.device) -> tuple[Engine, bool]:
        """The engine with current weights, and whether it had them already.

        Raises if the module is not what was compiled.
        """
        flags = precision_flags()
        engine, snapshot = self._engine, self._snapshot
        if engine and snapshot and (engine.device, engine.flags) == (device, flags):
            if torch.is_grad_enabled() and snapshot.wants_gradients():
                raise NotCompiledError(_GRADIENTS)
            if snapshot.holds(module):
                return engine, True
        return self._bind(module, device, flags), False

    def _check_context(
        self, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]
    ) -> torch.device:
        if self.pair.changed_sources:
            raise NotCompiledError(f"{self.pair.changed_sources[0]} changed after it was stitched")
        if torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state():
            raise NotCompiledError("the call is being traced or transformed")
        devices = {tensor.device for tensor in inputs.values() or module.state_dict().values()}
        if len(devices) != 1:
            raise NotCompiledError("the inputs are not on one device")
        (device,) = devices
        if device.type != "cuda" and not (device.type == "cpu" and strict()):
            raise NotCompiledError(f"the inputs are on {device}, not on a GPU")
        check_autocast(self.pair.record, device)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs.values()):
            raise NotCompiledError(_GRADIENTS)
        return device

    def _bind(self, module: torch.nn.Module, device: torch.device, flags: int) -> Engine:
        record = self.pair.record
        self._snapshot = self._last = None
        snapshot = Snapshot(module, record)
        if torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()):
            raise NotCompiledError(_GRADIENTS)  # before anything is built or prepared in vain
        engine = self._engine
        if engine is None or (engine.device, engine.flags) != (device, flags):
            check_needs(record, device, flags)
            library, workspaces = self.pair.library(device), self.pair.workspaces(device)
            engine = self._engine = Engine(library, record, device, flags, workspaces)

        def read(info: abi.TensorInfo) -> torch.Tensor:
            if info.name in record.constants:
                values = trees.build(record.constants[info.name], _no_tensor, {}, device)
                literal = torch.tensor(values, dtype=getattr(torch, info.dtype), device="cpu")
                return literal.reshape(info.shape)
            return _checked(snapshot.follow(module, module, info.name), info, device)

        weights = [read(info) for info in engine.example.declared("weight")]
        state = (info for info in engine.example.declared("input") if info.name in record.state)
        self._state = {info.name: read(info) for info in state}
        snapshot.seal(module, weights, list(self._state.values()))
        if torch.is_grad_enabled() and snapshot.wants_gradients():
            raise NotCompiledError(_GRADIENTS)
        engine.prepare(weights)
        # Under the caller's graph capture, preparation was recorded and has not run.
        self._snapshot = None if engine.capturing() else snapshot
        return engine


_GRADIENTS = "gradients are wanted: call it under torch.no_grad() or torch.inference_mode()"


def _form(args: tuple[Any, ...]) -> object:
    """Equal for two calls that one launch would suit. None unless all are ordinary tensors."""
    plain = (type(a) is torch.Tensor and torch._C._has_storage(a) and not a.is_nested for a in args)
    if not all(plain) or "STITCH_POISON" in os.environ:
        return None
    return [(a.shape, a.stride(), a.dtype, a.device, a.is_neg(), a.is_conj()) for a in args]


def _no_tensor(name: str) -> torch.Tensor:
    raise KeyError(name)


def _checked(value: object, info: abi.TensorInfo, device: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or type(value.data) is not torch.Tensor:
        raise NotCompiledError(f"{info.name} is {baked.describe(value)}, not a plain tensor")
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
    value = baked.resolve(module, path)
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
