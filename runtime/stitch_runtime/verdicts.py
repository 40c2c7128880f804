"""Remembers, for one instance, in which settings its `forward` is the one that was stitched."""

import torch

from stitch_runtime.errors import NotCompiledError
from stitch_runtime.generated import Call, GeneratedClass, Verdict, layout_of
from stitch_runtime.lazy_caches import LazyCaches

_PATIENCE, _RETRY_EVERY = 8, 64


class Verdicts:
    """All that stand have seen the same tensors in the module, as of one `epoch`."""

    def __init__(self, generated: GeneratedClass) -> None:
        self.epoch = 0
        """Rises whenever the module may hold other tensors than before."""
        self.allowed_flags, self.returns_aliases = ~0, False
        """As all that stand have it."""
        self.is_trusted = False
        self._generated = generated
        self._known: dict[object, Verdict] = {}
        self._caches = LazyCaches(generated)
        self._unfilled: list[Verdict] = []
        """Those that say that `forward` fills a cache, until that has been done."""
        self._change: str | None = None
        """Why the last ones were dropped."""
        self._refusals = 0
        """How many calls in a row found a refusal outdated."""

    def clear(self) -> None:
        self._known.clear()
        self._unfilled.clear()
        self.allowed_flags, self.returns_aliases = ~0, False
        self.epoch += 1

    def check(self, module: torch.nn.Module, call: Call, settings: object) -> list[Verdict]:
        """Those that say that the program computes what `forward` would in this call, or raises."""
        if self.is_trusted:
            return []
        if change := self._caches.change(module):
            self._caches.forget()
            self.clear()
            self._change = change
        self._caches.check_sizes(call)
        found, tensors = [], call.inputs.values()
        # A record leaves these open, and `forward` can tell: `a is b`, and a list from a tuple.
        containers = self._generated.containers_of(call)
        identities, kinds = [*map(id, tensors)], map(type, containers)
        settings = (settings, *map(identities.index, identities), *kinds)
        for index in self._generated.traces_for(call.sizes):
            found.append(self._check(module, call, (settings, index, None)))
            if found[-1].reads_layout:
                layouts = tuple(map(layout_of, tensors))
                found.append(self._check(module, call, (settings, index, layouts)))
        for name in filter(None, (verdict.unusual(tensors) for verdict in found)):
            raise NotCompiledError(f"an argument has {name}, which forward asks about")
        if found[-1].returned.arguments:
            changeable = [id(each) for each in containers if not isinstance(each, tuple)]
            if len({*changeable}) < len(changeable):
                raise NotCompiledError("a list, dict or dataclass is passed twice, and returned")
        return found

    def fill_caches(self, module: torch.nn.Module, call: Call, found: list[Verdict]) -> None:
        """For a call that will run the program. Adds to `found` what must hold of the caches."""
        if due := [verdict for verdict in self._unfilled if verdict in found]:
            self._caches.fill(module, call, any(verdict.has_sized_caches for verdict in due))
            self._unfilled = [verdict for verdict in self._unfilled if verdict not in due]
            self._accept_caches()
        found[:0] = self._caches.verdicts

    def _accept_caches(self) -> None:
        for verdict in self._known.values():
            verdict.guards.accept(self._caches.owners)

    def _check(
        self, module: torch.nn.Module, call: Call, key: tuple[object, int, object]
    ) -> Verdict:
        verdict = self._known.get(key)
        if verdict is None or verdict.guards.change(module) or verdict.guards.has_exchanged:
            self._refusals = self._refusals + 1 if verdict and verdict.refusal else 0
            # A number that changes in every call must not add a trace to each call of the original.
            if self._refusals <= _PATIENCE or self._refusals % _RETRY_EVERY == 0:
                self.update(module)
            if key not in self._known:
                with self._caches.hidden():
                    new = self._generated.judge(module, call, key[1], bool(key[2]))
                self._known[key] = new
                self._unfilled += [new] * new.fills_caches
                self._accept_caches()
                self.allowed_flags &= ~new.withheld_flags
                self.returns_aliases |= new.returns_aliases
            verdict = self._known[key]
        if verdict.refusal:
            raise NotCompiledError(verdict.refusal + (f" ({self._change})" if self._change else ""))
        self._refusals = 0
        return verdict

    def update(self, module: torch.nn.Module) -> None:
        guards = [verdict.guards for verdict in self._known.values()]
        change = next(filter(None, (each.change(module) for each in guards)), None)
        if change or not guards:
            self.clear()
            self._change = change or self._change
        for each in guards:
            self.epoch += each.has_exchanged
            each.has_exchanged = False
