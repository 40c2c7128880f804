"""What all instances of one generated class share, and whether a module is what it computes."""

import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from stitch_runtime import build, containers, format_1, paths, trees
from stitch_runtime.arguments import Arguments
from stitch_runtime.engine import Workspaces
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.last_run import LastRun
from stitch_runtime.record import OLD, STAMP, Record, Traced
from stitch_runtime.requirements import precision_flags
from stitch_runtime.tracing import Trace, trace
from stitch_runtime.tracing.effects import Changes
from stitch_runtime.tracing.guards import Guards

Layout = tuple[tuple[int, ...], bool]
"""A tensor's axes from the outermost in memory, and whether there are gaps between its elements."""
_MAY_TRAP = re.compile(rb"\b(checked|wrapped|__trap|assert)\s*\(")


def target_of(device: torch.device) -> str:
    if device.type == "cpu":
        return build.HOST
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def layout_of(tensor: torch.Tensor) -> Layout:
    if tensor.is_contiguous():
        return tuple(range(tensor.ndim)), False
    order = tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))
    return order, not tensor.permute(order).is_contiguous()


def _laid_out(shape: Sequence[int], layout: Layout) -> torch.Tensor:
    order, has_gaps = layout
    dense = torch.empty_permuted(shape, order, device="meta")
    return torch.empty_strided(shape, [s * (1 + has_gaps) for s in dense.stride()], device="meta")


@dataclass(frozen=True)
class Call:
    """A call whose arguments suit the record."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    inputs: dict[str, torch.Tensor]
    sizes: dict[str, int]


@dataclass(frozen=True, eq=False)
class Verdict:
    guards: Guards
    """It stands while these hold."""
    index_guards: Guards
    refusal: str | None
    reads_layout: bool
    withheld_flags: int = 0
    """The TF32 flags that `forward` turns off, if only for a while."""
    returns_aliases: bool = False
    returned: containers.Returned = field(default_factory=containers.Returned)
    asked: frozenset[str] = frozenset()
    flags: Changes = field(default_factory=dict)
    """As a `Trace` has these three."""
    fills_caches: bool = False
    has_sized_caches: bool = False

    def unusual(self, tensors: Collection[torch.Tensor]) -> str | None:
        """An attribute that `forward` looks for, and that the traced arguments lacked."""
        for name in self.asked:
            usual = {"requires_grad": False, "grad": None}.get(name, paths.MISSING)
            if any(getattr(tensor, name, usual) is not usual for tensor in tensors):
                return name
        return None


class GeneratedClass:
    def __init__(self, wrapper: Path, record: Record, original: type[torch.nn.Module]) -> None:
        self.record, self.original = record, original
        self.cuda = wrapper.parent / record.cuda
        self.arguments = Arguments(record, original.forward)
        self.namespace = paths.namespace(original)
        self.last_run = LastRun(self.cuda)
        self.lock = threading.RLock()
        self.indexed: set[str] = set()
        """The paths of the tensors that `forward` had used by its last index."""
        self.may_trap = True
        """Whether some input could end the CUDA context, as an index out of range does."""
        self.unconfirmed: list[str] = []
        """For format 1: files that may have changed unseen, until results have been compared."""
        self.refusal: str | None = None
        """If those differed."""
        self._libraries: dict[str, Path] = {}
        self._workspaces: WeakValueDictionary[torch.device, Workspaces] = WeakValueDictionary()

    def workspaces(self, device: torch.device) -> Workspaces:
        """The instances launch one at a time, so one workspace for each stream serves them all."""
        return self._workspaces.setdefault(device, Workspaces())

    def library(self, device: torch.device) -> Path:
        """Built from the text on disk at the first call, and kept for the life of the process."""
        target = target_of(device)
        if target not in self._libraries or not self._libraries[target].exists():
            text, *_ = build.read_sources(self.cuda).values()
            stamp = re.search(re.escape(STAMP) + r"\w+", text.decode(errors="replace"))
            if stamp and stamp[0] != self.record.stamp():
                raise NotCompiledError(f"{self.cuda.name} was stitched for another module")
            self._libraries[target] = build.build(self.cuda, target)
            self.may_trap = bool(_MAY_TRAP.search(text))
        return self._libraries[target]

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        return Call(args, kwargs, *self.arguments.check(args, kwargs))

    def containers_of(self, call: Call) -> list[Any]:
        return [*containers.within(self.arguments.values(call.args, call.kwargs))]

    def traces_for(self, sizes: Mapping[str, int]) -> list[int]:
        """Which of the record's traces speak for these sizes. Sizes 0 and 1 may have their own."""
        small = [
            index
            for index, traced in enumerate(self.record.traces)
            if index and all(sizes[name] == n for name, n in traced["sizes"].items() if n < 2)
        ]
        return small or [0]

    def judge(
        self, module: torch.nn.Module, call: Call, index: int = 0, as_laid_out: bool = False
    ) -> Verdict:
        """Trace the module as it was traced at stitching, but on the call's device, and compare."""
        record = self.record
        expected = record.traces[index] if record.traces else format_1.blank_trace(call.sizes)
        models = {}
        for name, tensor in call.inputs.items():
            shape = [expected["sizes"].get(size, size) for size in self.arguments.shapes[name]]
            order = expected.get("orders", {}).get(name, range(len(shape)))
            layout = layout_of(tensor) if as_laid_out else (tuple(order), False)
            models[id(tensor)] = _laid_out(shape, layout)
        forward, varying = self.original.forward, expected["varying"]
        flags = precision_flags()
        run = partial(
            trace, forward, module, call.args, call.kwargs, lambda t: models[id(t)], varying
        )
        seen = run()
        try:
            if not record.traces:
                format_1.check(record, self.cuda.parent, module, self.original)
                self.unconfirmed = format_1.unrecorded(record, self.cuda.parent, seen.files)
                expected["fingerprint"] = seen.fingerprint.digest
                record.traces.extend([] if seen.error else [expected])
            self._compare(module, seen, expected)
            if len(models) < len(call.inputs):
                equal, seen = run(repeats="equal"), run(repeats="identical")
                if seen.error or seen.fingerprint.digest != equal.fingerprint.digest:
                    raise NotCompiledError("forward does something else with a tensor passed twice")
        except NotCompiledError as refusal:
            return Verdict(seen.guards, seen.index_guards, str(refusal), seen.reads_layout)
        self.indexed.update(seen.indexed, *(tied for tied in record.ties if seen.indexed & {*tied}))
        withheld, shares = flags & ~seen.precision_flags, seen.sharing is not None
        return Verdict(
            seen.guards,
            seen.index_guards,
            None,
            seen.reads_layout,
            withheld,
            shares,
            seen.returned,
            seen.asked,
            seen.flags,
            bool(seen.lazy),
            bool(seen.lazy and seen.lazy.is_sized),
        )

    def _compare(self, module: torch.nn.Module, seen: Trace, expected: Traced) -> None:
        if isinstance(seen.error, NotCompiledError):
            raise NotCompiledError(str(seen.error))
        for tied in self.record.ties:
            if len({id(paths.resolve(module, path)) for path in tied}) > 1:
                raise NotCompiledError(f"{' and '.join(tied)} are no longer one tensor")
        if seen.error is None and seen.fingerprint.digest == expected["fingerprint"]:
            for path in seen.overwritten:
                if path in self.record.rebound and path + OLD not in self.record.updates:
                    raise NotCompiledError(f"the program skips a write to {path}: stitch it again")
            return
        if module.training != bool(self.record.served.get("training")):
            mode = "training mode: call .eval()" if module.training else "eval mode"
            raise NotCompiledError(f"the module is in {mode}")
        if seen.error:
            cause = f"{type(seen.error).__name__}: {seen.error}".splitlines()[0]
            raise NotCompiledError(f"forward cannot be traced now ({cause})")
        line = seen.fingerprint.first_difference(expected["trail"])
        where = f", from about {line}" if line else ""
        raise NotCompiledError(f"forward does not compute what was stitched{where}")

    def misfit(self, module: torch.nn.Module) -> str | None:
        """Why the module could not run the program in any call, as far as that can be told."""
        served = self.record.served
        device = next((tensor.device for tensor in module.parameters()), torch.device("cpu"))
        if "autocast" in served or (call := self._example(device)) is None:
            return None
        modes = {part: part.training for part in module.modules()}
        try:
            for part in modes:
                part.training = bool(served.get("training"))
            with torch.no_grad():
                return self.judge(module, call).refusal
        finally:
            for part, training in modes.items():
                part.training = training

    def _example(self, device: torch.device) -> Call | None:
        """A call with uninitialised tensors. None where the record does not tell enough."""
        record = self.record
        least = {name: max(low, 2) for name, (low, _) in record.sizes.items()}
        sizes = record.traces[0]["sizes"] if record.traces else least
        leaves = {leaf["tensor"]: leaf for leaf in record.argument_tensors()}

        def tensor(name: str) -> torch.Tensor:
            one = torch.empty((), dtype=getattr(torch, leaves[name]["dtype"]), device=device)
            return one.expand([sizes.get(size, size) for size in leaves[name]["shape"]])

        values = trees.build({"dict": record.arguments}, tensor, {}, device, self.namespace)
        try:
            return self.call(*self.arguments.unbind(values))
        except NotCompiledError:
            return None
