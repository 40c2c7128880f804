"""Traces a live module: what its `forward` computes, and which Python values decided that.

Stitching stores the fingerprint of such a trace, and a generated module compares its own with it.
"""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import _disable_current_modes

from stitch_runtime import containers, paths, trees
from stitch_runtime.arguments import bind
from stitch_runtime.overlaps import memory
from stitch_runtime.tracing.effects import Changes, Effects, Lazy
from stitch_runtime.tracing.fingerprint import Fingerprint, Recording, content_hash
from stitch_runtime.tracing.guards import Computed, Guards, Place, form_of
from stitch_runtime.tracing.interface import Interface
from stitch_runtime.tracing.modes import Functions, Operators
from stitch_runtime.tracing.reads import Reads, is_tracing
from stitch_runtime.tracing.sharing import Sharing, sharing_of
from stitch_runtime.tracing.sizes import Branches
from stitch_runtime.weights import Addresses, Watch, unprofiled

__all__ = ["Trace", "Values", "is_tracing", "trace"]

_lock = threading.RLock()

Repeats = Literal["apart", "equal", "identical"]
"""What stands for a tensor that is passed twice: unrelated ones, two of equal value, or one."""


@dataclass(frozen=True)
class Trace:
    guards: Guards
    """They hold for as long as a new trace would end as this one did."""
    index_guards: Guards
    """Those of them that can have decided what was indexed by a tensor, and by what."""
    indexed: set[str]
    """The paths of the module's tensors that had been used by then."""
    error: Exception | None
    fingerprint: Fingerprint
    branches_on_sizes: bool
    reads_layout: bool
    precision_flags: int
    """The TF32 flags that were on at every operator."""
    sharing: Sharing | None
    """None if no result can share memory with another tensor that the caller can reach."""
    result: Any
    """What `forward` returned, with fake tensors."""
    rebound: list[str]
    """The paths of the module's tensors that it replaces by others."""
    overwritten: list[str]
    """Those of them that it also writes to."""
    files: set[str]
    """Those whose code ran."""
    returned: containers.Returned
    asked: frozenset[str]
    """The attributes, such as `requires_grad`, that `forward` looked for on its arguments."""
    flags: Changes
    """As `Effects` has them. They have been undone."""
    lazy: Lazy | None
    """So have these."""
    drop_fakes: Callable[[], None]
    """Empties the caches that `forward` has filled under another tracer."""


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
    varying: Collection[int] = (),
    around: AbstractContextManager[Any] | None = None,
    repeats: Repeats = "apart",
) -> Trace:
    """Run `forward(module, ...)` on fake tensors, and undo whatever it changes in Python.

    Each argument has its own device, and the sizes and strides of `like(argument)`. `varying` has
    the lengths that axes with run-time sizes have in this trace. `around` is entered for the run.
    """

    def attempt(branches: Branches) -> Trace:
        with _lock, _isolated():
            return _Tracer(module, varying, branches, repeats).run(
                forward, args, kwargs, like, around
            )

    attempt = torch.compiler.disable(attempt)
    traced = attempt(Branches())
    # A fixed axis may happen to be as long as one that varies, and be used as only an int can be.
    if "unhashable" in str(traced.error):
        traced = attempt(Branches(may_hash=True))
    if varying and isinstance(traced.error, TypeError | AttributeError):
        traced = attempt(Branches(may_hash=True, are_builtins=True))
    return traced


class _Tracer:
    def __init__(
        self, module: torch.nn.Module, varying: Container[int], branches: Branches, repeats: Repeats
    ):
        self._module, self._repeats = module, repeats
        self._held = [*paths.held_tensors(module)]
        self._recording = Recording({id(t): path for path, t in self._held[::-1]}, branches)
        self._reads = Reads(module)
        self._operators = Operators(self._recording, self._reads.note_indexing)
        self._functions = Functions(self._operators, varying, self._reads)

    def run(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        like: Callable[[torch.Tensor], torch.Tensor],
        around: AbstractContextManager[Any] | None,
    ) -> Trace:
        module, recording, reads = self._module, self._recording, self._reads
        tensors_given: list[torch.Tensor] = []

        def call(context: AbstractContextManager[Any] | None = None) -> tuple[Any, Interface]:
            given, named, parameters = self._arguments(forward, args, kwargs, like)
            tensors_given[:] = trees.tensors_in((given, named))
            interface = Interface(parameters)
            for kind in {*map(type, containers.within(parameters))}:
                reads.reach(kind)
            with context or nullcontext(), self._operators.fakes, self._operators, self._functions:
                result = reads.run(forward, module, *given, **named)
            with self._operators.fakes:
                interface.check(result, vars(torch.empty(0)))
            return result, interface

        effects = Effects(module, reads, self._operators)
        error, fingerprint, result, sharing = None, Fingerprint("", []), None, None
        returned = containers.Returned()
        try:
            result, interface = call(around)
        except Exception as failure:
            error = failure
        try:
            is_unsettled = effects.after_first_run()
            if error is None:
                unseen = _fast_paths(module) + _moved(result, (args, dict(kwargs)))
                fingerprint = recording.fingerprint((result, effects.rebound, unseen))
                kept = [*trees.tensors_in((result, effects.rebound))]
                held = dict(self._held[::-1])
                sharing = sharing_of(kept, tensors_given, held, self._operators)
            if is_unsettled:
                with suppress(Exception):
                    call()
                effects.after_second_run()
            if error is None:
                returned = interface.returned(result, effects.outlives)
            if effects.lazy and _share_memory(result, [*effects.lazy.changes.values()]):
                sharing = sharing or Sharing([])
        finally:
            effects.undo()
            self._operators.release()
        reads.narrow(effects.unguarded)
        tensors = list(self._tensor_places())
        return Trace(
            Guards(module, reads.own, [*reads.places, *tensors], reads.objects, self._lone()),
            Guards(module, reads.own, *reads.before_indexing(tensors)),
            set(recording.held[: recording.held_by_last_index]),
            reads.refusal or error or effects.error,
            fingerprint,
            bool(recording.branches.tests),
            self._functions.reads_layout,
            self._operators.precision_flags,
            sharing,
            result,
            [*effects.rebound],
            effects.overwritten,
            {code.co_filename for code in reads.codes},
            returned,
            frozenset(name for tensor in tensors_given for name in reads.asked_of(tensor)),
            effects.flags,
            effects.lazy,
            effects.drop_fakes,
        )

    def _arguments(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        like: Callable[[torch.Tensor], torch.Tensor],
    ) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
        """With fake tensors: those by position, those by keyword, and all by their parameters."""
        firsts: dict[int, torch.Tensor] = {}
        equals: dict[int, torch.Tensor] = {}

        def argument(tensor: torch.Tensor) -> torch.Tensor:
            model = like(tensor)
            with self._operators.fakes:
                form = {"dtype": tensor.dtype, "device": tensor.device}
                fake = torch.empty_strided(model.shape, model.stride(), **form)  # type: ignore[arg-type]
            first = fake if self._repeats == "apart" else firsts.setdefault(id(tensor), fake)
            given = first if self._repeats == "identical" else fake
            equals[id(given)] = first
            return given

        given, named = trees.map_tensors((args, dict(kwargs)), argument)
        parameters = bind(inspect.signature(forward), (None, *given), named)
        if next(iter(parameters.values()), ()) is None:  # `self`, unless `*args` took it
            del parameters[next(iter(parameters))]
        numbers: dict[int, int] = {}
        for number, tensor in enumerate(trees.tensors_in(parameters)):
            number = numbers.setdefault(id(equals.get(id(tensor), tensor)), number)
            self._recording.source(tensor, f"argument {number}", varies=True)
        return given, named, parameters

    def _lone(self) -> dict[int, bool]:
        """For each tensor that was in reach, whether another could take its place unnoticed."""
        held, reached = Counter(id(tensor) for _, tensor in self._held), self._reads.tensors
        if self._functions.reads_layout:
            return {}
        guarded = {*self._recording.literals, *map(id, self._formal())}
        return {k: held[k] == reached[k] == 1 and k not in guarded for k in {*held, *reached}}

    def _formal(self) -> Iterator[torch.Tensor]:
        """The tensors of which only the shape, type or device counted. No program holds them."""
        valued = self._operators.valued | self._recording.literals.keys()
        return (tensor for key, tensor in self._functions.met.items() if key not in valued)

    def _tensor_places(self) -> Iterator[Place]:
        for tensor in self._recording.literals.values():
            yield Computed("a tensor outside the module", Values(tensor))
        for tensor in self._formal():
            yield Computed("the form of a tensor", partial(form_of, tensor))


def _fast_paths(module: torch.nn.Module) -> list[object]:
    """With these an untraced encoder gives zeros at padding, as its program then does."""
    encoders = (part for part in module.modules() if isinstance(part, torch.nn.TransformerEncoder))
    is_on = torch.backends.mha.get_fastpath_enabled()
    return [each.use_nested_tensor and is_on and (each.mask_check,) for each in encoders]


def _share_memory(first: object, second: object) -> bool:
    return bool({*map(memory, trees.tensors_in(first))} & {*map(memory, trees.tensors_in(second))})


def _moved(result: object, arguments: object) -> list[object]:
    """Which results are not on the arguments' device, as a program's always are."""
    devices = {tensor.device for tensor in trees.tensors_in(arguments)}
    results = enumerate(trees.tensors_in(result))
    return [n for n, tensor in results if devices and tensor.ndim and tensor.device not in devices]


class Values:
    """Gives a hash of a tensor's values, and reads them only after a write."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._known: tuple[Watch, Addresses, object] | None = None

    def __call__(self) -> object:
        if self._known is None or not self._known[0].is_current() or self._known[1].have_moved():
            with unprofiled():
                values = content_hash(self._tensor), form_of(self._tensor)
            self._known = Watch([self._tensor]), Addresses([self._tensor]), values
        return self._known[2]
