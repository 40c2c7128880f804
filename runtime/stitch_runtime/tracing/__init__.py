"""Traces a live module: what its `forward` computes, and which Python values decided that.

Stitching stores the fingerprint of such a trace, and a generated module compares its own with it.
"""

import gc
import inspect
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from stitch_runtime import paths, trees
from stitch_runtime.arguments import bind
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.hooks import derived_weights
from stitch_runtime.tracing.fingerprint import Fingerprint, Recording, content_hash
from stitch_runtime.tracing.guards import Computed, Guards, Place, same
from stitch_runtime.tracing.modes import Functions, Operators
from stitch_runtime.tracing.reads import Reads, is_tracing
from stitch_runtime.tracing.sizes import Branches
from stitch_runtime.weights import Addresses, Watch, unprofiled

__all__ = ["AssignmentError", "Trace", "is_tracing", "trace"]

_lock = threading.RLock()


class AssignmentError(NotCompiledError):
    """`forward` keeps state in Python, which a program cannot do."""

    def __init__(self, message: str, place: tuple[str, int] = ("", 0)) -> None:
        super().__init__(message)
        self.place = place


@dataclass(frozen=True)
class Trace:
    guards: Guards
    """They hold for as long as a new trace would end as this one did."""
    error: Exception | None
    fingerprint: Fingerprint
    branches_on_sizes: bool
    reads_layout: bool
    result: Any
    """What `forward` returned, with fake tensors."""
    rebound: list[str]
    """The paths of the module's tensors that it replaces by others."""
    files: set[str]
    """Those whose code ran."""


@contextmanager
def _isolated() -> Iterator[None]:
    """Hidden from the caller's modes, profiler and autocast cache, with no operator decomposed."""
    with ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for context in (_disable_current_modes, unprofiled, torch._C._AutoDispatchBelowAutograd):
            stack.enter_context(context())
        # A compiled kernel would read a fake tensor's memory.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def trace(
    forward: Callable[..., Any],
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    like: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    varying: Container[int] = (),
    around: AbstractContextManager[Any] | None = None,
) -> Trace:
    """Run `forward(module, ...)` on fake tensors, and undo whatever it changes in Python.

    Each argument has its own device, and the sizes and strides of `like(argument)`. `varying` has
    the lengths that axes with run-time sizes have in this trace. `around` is entered for the run.
    """

    def attempt(branches: Branches) -> Trace:
        with _lock, _isolated():
            return _Tracer(module, varying, branches).run(forward, args, kwargs, like, around)

    attempt = torch.compiler.disable(attempt)
    traced = attempt(Branches())
    # A fixed axis may happen to be as long as one that varies, and be used as a key.
    return attempt(Branches(may_hash=True)) if "unhashable" in str(traced.error) else traced


class _Tracer:
    def __init__(self, module: torch.nn.Module, varying: Container[int], branches: Branches):
        self._module = module
        names = {id(tensor): path for path, tensor in [*paths.held_tensors(module)][::-1]}
        self._recording = Recording(names, branches)
        self._operators = Operators(self._recording)
        self._functions = Functions(self._operators, varying)
        self._reads = Reads(module)
        self._rebound: dict[str, torch.Tensor] = {}
        self._ignored: list[tuple[Place, Any]] = []
        """What every call changes, and so is not guarded."""

    def run(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        like: Callable[[torch.Tensor], torch.Tensor],
        around: AbstractContextManager[Any] | None,
    ) -> Trace:
        module, recording, reads = self._module, self._recording, self._reads

        def argument(tensor: torch.Tensor) -> torch.Tensor:
            model = like(tensor)
            with self._operators.fakes:
                form = {"dtype": tensor.dtype, "device": tensor.device}
                return torch.empty_strided(model.shape, model.stride(), **form)  # type: ignore[arg-type]

        def call(context: AbstractContextManager[Any] | None = None) -> Any:
            given, named = trees.map_tensors((args, dict(kwargs)), argument)
            parameters = bind(inspect.signature(forward), (module, *given), named)
            for number, tensor in enumerate(trees.tensors_in(parameters)):
                recording.source(tensor, f"argument {number}", varies=True)
            with context or nullcontext(), self._operators.fakes, self._operators, self._functions:
                return reads.run(forward, module, *given, **named)

        error, fingerprint, result = None, Fingerprint("", []), None
        try:
            try:
                result = call(around)
            finally:
                changes = reads.changes()
            lasting = self._sort_out(changes)
            fingerprint = recording.fingerprint((result, self._rebound, _fast_paths(module)))
            if lasting:
                call()
                _check_settled(lasting, reads.changes())
        except Exception as failure:
            error = failure
        finally:
            self._undo()
        if error := reads.refusal or error:
            self._ignored += changes  # or else each call of the original would cause a new trace
        reads.narrow(self._ignored)
        guards = Guards(module, [*reads.places, *self._tensor_places()], reads.objects)
        branches, layout = bool(recording.branches.tests), self._functions.reads_layout
        files = {code.co_filename for code in reads.codes}
        return Trace(guards, error, fingerprint, branches, layout, result, [*self._rebound], files)

    def _sort_out(self, changes: dict[tuple[Place, Any], Any]) -> dict[tuple[Place, Any], Any]:
        """Deals with assignments to modules, and returns the other changes."""
        owners = {id(t): m for m in self._module.modules() for t in (vars(m), m._buffers)}
        others = {}
        for (place, key), new in changes.items():
            owner, old = owners.get(id(place.owner)), place.saved.get(key)
            if owner is None:
                others[place, key] = new
            elif key in derived_weights(owner):
                self._ignored.append((place, key))
            elif torch.is_tensor(old) and torch.is_tensor(new) and _form(old)[:2] == _form(new)[:2]:
                if self._recording.node(new).current != self._recording.node(old).current:
                    self._rebound[place.name(key)] = new
                    self._ignored.append((place, key))
            elif not (key.startswith("_") and type(owner).__module__.startswith("torch.")):
                where = self._reads.assignments.get((id(owner), key), ("", 0))
                raise AssignmentError(f"forward assigns self.{place.name(key)}", where)
        return others

    def _undo(self) -> None:
        for place, key in self._reads.changes():
            place.restore(key)
        for cache in self._reads.caches:
            if any(isinstance(kept, FakeTensor) for kept in _contents(cache)):
                cache.cache_clear()

    def _tensor_places(self) -> Iterator[Place]:
        for tensor in self._recording.literals.values():
            yield Computed("a tensor outside the module", _Literal(tensor))
        for tensor in self._functions.asked.values():
            if not self._recording.knows(tensor):
                yield Computed("the form of a tensor", partial(_form, tensor))


def _contents(cache: object) -> list[Any]:
    return pytree.tree_leaves(gc.get_referents(cache))


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.device


def _check_settled(first: Mapping[Any, Any], second: Mapping[tuple[Place, Any], Any]) -> None:
    """A flag or a cache is set once. What a second call changes again is state."""
    for (place, key), value in second.items():
        if (place, key) in first and not same(value, first[place, key]):
            raise AssignmentError(f"forward changes {place.name(key)}")


def _fast_paths(module: torch.nn.Module) -> list[object]:
    """With these an untraced encoder gives zeros at padding, as its program then does."""
    encoders = (part for part in module.modules() if isinstance(part, torch.nn.TransformerEncoder))
    is_on = torch.backends.mha.get_fastpath_enabled()
    return [each.use_nested_tensor and is_on and (each.mask_check,) for each in encoders]


class _Literal:
    """Gives a hash of a tensor's values, and reads them only after a write."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._known: tuple[Watch, Addresses, object] | None = None

    def __call__(self) -> object:
        if self._known is None or not self._known[0].is_current() or self._known[1].have_moved():
            with unprofiled():
                values = content_hash(self._tensor), _form(self._tensor)
            self._known = Watch([self._tensor]), Addresses([self._tensor]), values
        return self._known[2]
