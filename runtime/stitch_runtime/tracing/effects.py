"""Sorts out what `forward` changed in Python while it was traced, and undoes it."""

import gc
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any, cast

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from stitch_runtime import containers, trees
from stitch_runtime.errors import AssignmentError
from stitch_runtime.hooks import derived_weights
from stitch_runtime.paths import MISSING, resolve
from stitch_runtime.tracing.guards import PLAIN, Place, same
from stitch_runtime.tracing.modes import Operators
from stitch_runtime.tracing.reach import file_of
from stitch_runtime.tracing.reads import Reads
from stitch_runtime.tracing.sizes import Tracked
from stitch_runtime.tracing.tape import Recipe

Changes = Mapping[tuple[Place, Any], Any]
"""The new value at each key of each place."""
_SAMENESS = ("eq[", "ne[", "hash[", "text[")


@dataclass(frozen=True)
class Lazy:
    """Tensors that the first call caches, and any plain values that it sets with them."""

    changes: Changes
    recipe: Recipe
    sources: dict[str, torch.Tensor]
    """What they are computed from, by their paths if the module holds them."""
    is_sized: bool
    """Whether they follow a run-time size, and a later call does not test if that is the same."""


class Effects:
    def __init__(self, module: torch.nn.Module, reads: Reads, operators: Operators) -> None:
        self._module, self._reads = module, reads
        self._recording, self._tape = operators.recording, operators.tape
        self._owners = {id(t): m for m in module.modules() for t in (vars(m), m._buffers)}
        hooks = ((m._forward_hooks, m._forward_pre_hooks) for m in module.modules())
        self._own_tables = {*self._owners, *(id(table) for both in hooks for table in both)}
        self.rebound: dict[str, torch.Tensor] = {}
        """The module's tensors that are replaced by others, by their paths."""
        self.overwritten: list[str] = []
        """Those of them that were written to as well."""
        self.unguarded: list[tuple[Place, Any]] = []
        """What every call changes."""
        self.flags: dict[tuple[Place, Any], Any] = {}
        """Plain values that are set once. A call must set them too, since other code may ask."""
        self.error: AssignmentError | None = None
        self.lazy: Lazy | None = None
        self._unexplained: Changes = {}
        self._cached: list[tuple[Place, Any]] = []
        self._steps, self._tests = 0, set[str]()
        """Of the first run."""

    def after_first_run(self) -> bool:
        """Whether a second run must tell state from a flag or a cache, which is set once."""
        changes = self._reads.changes().items()
        self._unexplained = {where: new for where, new in changes if not self._allow(*where, new)}
        self._steps, self._tests = len(self._tape.steps), {*self._recording.branches.tests}
        for cache in self._reads.caches:
            self._check_memoised(cache)
        return bool(self._unexplained)

    def _refuse(self, message: str) -> None:
        self.error = self.error or AssignmentError(message)

    def _check_memoised(self, cache: Any) -> None:
        """An `lru_cache` cannot be filled from outside, so it may hold only constants."""
        if fakes := self._fakes_in(gc.get_referents(cache)):
            recipe = self._tape.recipe(fakes)
            if "site-packages" in file_of(cache):  # its key may be a new mask
                recipe = replace(recipe, reads_arguments=False)
            cause = self._unsteady(recipe) or next(iter(self._sources(recipe)), None)
            if cause:
                self._refuse(f"the lru_cache of {cache.__name__} keeps a value made from {cause}")

    def _fakes_in(self, value: object) -> list[torch.Tensor]:
        """Through any object that `forward` has made."""
        waiting, seen, found = [value], set[int](), list[torch.Tensor]()
        for each in waiting:
            if issubclass(type(each), FakeTensor):
                found.append(cast(torch.Tensor, each))
            elif not (id(each) in seen or self._reads.has_reached(each)):
                seen.add(id(each))
                if type(each) is FunctionType:
                    waiting += (each.__closure__, each.__defaults__)
                elif not issubclass(type(each), (type, ModuleType, Tracked, Logger)):
                    waiting += gc.get_referents(each)
        return found

    def _sources(self, recipe: Recipe) -> dict[str, torch.Tensor]:
        names, reals = self._recording.names, enumerate(recipe.sources.values())
        return {names.get(id(t), f"tensor {n} outside the module"): t for n, t in reals}

    def _unsteady(self, recipe: Recipe) -> str | None:
        """What it reads that would be different in a later call."""
        if recipe.reads_arguments:
            return "the first call's arguments"
        if any(step.draws for step in recipe.steps):
            return "a random draw"
        sources = self._sources(recipe).items()
        state = (p for p, t in sources if p in self.rebound or self._recording.node(t).writes)
        return next((f"{path} before it changes" for path in state), None)

    def _check_cached(self, name: str, value: object, fakes: list[torch.Tensor]) -> None:
        recipe = self._tape.recipe(fakes)
        later = {*map(id, self._tape.steps[self._steps :])}
        is_opaque = {*map(id, fakes)} - {*map(id, trees.tensors_in(value))}
        if any(id(step) in later for step in recipe.steps):
            self._refuse(f"forward creates {name} and changes it in later calls")
        elif cause := self._unsteady(recipe):
            self._refuse(f"forward fills {name} from {cause}")
        elif is_opaque and recipe.sources:
            self._refuse(f"forward fills {name} with an object made from its weights")

    def _lazy(self, cached: Changes) -> Lazy | None:
        """None for constants outside the module, which other instances may share."""
        fakes = self._fakes_in([*cached.values()])
        if {*map(id, fakes)} - {*map(id, trees.tensors_in([*cached.values()]))}:
            return None
        tests = self._recording.branches.tests
        later = tests - self._tests
        is_keyed = any(test.startswith(("hash", "text")) for test in tests)
        # After any other test, as of whether it is long enough, other sizes use what is cached.
        is_tested = (is_keyed or later) and all(test.startswith(_SAMENESS) for test in later)
        recipe = self._tape.recipe(fakes)
        is_sized = not is_tested and any(step.varies for step in recipe.steps)
        is_own = any(resolve(self._module, place.label) is place.owner for place, _ in cached)
        if not (recipe.sources or self.flags or is_sized or is_own):
            return None
        return Lazy({**cached, **self.flags}, recipe, self._sources(recipe), is_sized)

    def _allow(self, place: Place, key: Any, new: Any) -> bool:
        owner = self._owners.get(id(place.owner))
        old: Any = place.saved.get(key)
        if owner is None:
            return False
        if key in derived_weights(owner):
            self.unguarded.append((place, key))
        elif all(map(torch.is_tensor, (old, new))) and _form(old) == _form(new):
            before, after = self._recording.node(old), self._recording.node(new)
            if after.current != before.current or after.writes is not before.writes:
                self.rebound[place.name(key)] = new
                self.overwritten += [place.name(key)] * bool(before.writes)
                self.unguarded.append((place, key))
        elif not (_is_torch_detail(owner, key) or (key in place.saved and _is_equal(old, new))):
            where = self._reads.assignments.get((id(owner), key))
            message = f"forward assigns self.{place.name(key)}"
            self.error = self.error or AssignmentError(message, where)
            return False
        return True

    def after_second_run(self) -> None:
        now, cached = self._reads.changes(), {}
        for (place, key), value in self._unexplained.items():
            leaves = [*_leaves(value)]
            has_size = any(isinstance(leaf, Tracked) for leaf in leaves)
            if has_size or not same(now.get((place, key), now), value):
                self._refuse(f"forward changes {place.name(key)}")
                self.unguarded.append((place, key))
            elif fakes := self._fakes_in(value):
                self._check_cached(place.name(key), value, fakes)
                cached[place, key] = value
            elif value is MISSING or all(type(leaf) in PLAIN for leaf in leaves):
                self.flags[place, key] = value
        if cached and not self.error:
            self.lazy = self._lazy(cached)
            self._cached = [*(self.lazy.changes if self.lazy else cached)]
        if self.lazy:
            self.flags = {}

    def outlives(self, container: object) -> bool:
        """Whether it is there without the call, in the module, a global or a cache."""
        kept = [*self.flags.values(), *map(gc.get_referents, self._reads.caches)]
        is_cached = any(each is container for each in containers.within(kept))
        return self._reads.has_reached(container) or (is_cached and not self._fakes_in(container))

    def undo(self) -> None:
        """A lone change outside the module may be another thread's, and must not be lost."""
        is_alone = threading.active_count() == 1
        for (place, key), new in self._reads.changes().items():
            is_ours = id(place.owner) in self._own_tables or (place, key) in self.unguarded
            if is_alone or is_ours or self._is_traced(new):
                place.restore(key)
            elif (place, key) in self.flags:  # it stays set, and the next call must trace again
                del self.flags[place, key]
                place.saved[key] = object()
        self.drop_fakes()

    def drop_fakes(self) -> None:
        """From the caches that `forward` fills, also after another tracer has run it."""
        for place, key in self._cached:
            if key in place.changes():
                place.restore(key)
        for cache in self._reads.caches:
            if self._is_traced(gc.get_referents(cache)):
                cache.cache_clear()

    def _is_traced(self, value: object) -> bool:
        has_size = any(isinstance(leaf, Tracked) for leaf in pytree.tree_leaves(value))
        return has_size or bool(self._fakes_in(value))


def _leaves(value: object) -> Iterator[object]:
    for leaf in pytree.tree_leaves(value):
        yield from leaf if isinstance(leaf, torch.Size) else [leaf]


def _is_torch_detail(module: torch.nn.Module, name: str) -> bool:
    return name.startswith("_") and type(module).__module__.startswith("torch.")


def _is_equal(old: object, new: object) -> bool:
    (before, structure), (after, new_structure) = map(pytree.tree_flatten, (old, new))
    return structure == new_structure and same(tuple(before), tuple(after))


def _form(tensor: Any) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype
