"""Makes in-place writes reach the tensors that they reach in eager PyTorch, for any strides.

A first trace finds the calls that may or may not copy (see `stitch_runtime.aliasing`) and are
followed by a write. If there are any, a second trace has each of them copy, and carries a write
over to the other tensor, under a run-time flag, when that is next used.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.functional import is_idle_dropout, written_by
from stitch_compiler.frontends.shape_checks import check_written_shape
from stitch_runtime.aliasing import name_of, viewed_or_copied
from stitch_runtime.overlaps import memory
from stitch_runtime.record import AliasRecord
from stitch_runtime.tracing.modes import is_transformed

_USE_COPY = "A CUDA program keeps each tensor in one place, so write to it with copy_."
_READS_NO_VALUES = {"__get__", "size", "dim", "numel", "stride", "is_contiguous"}


@torch.library.custom_op("stitch::aliased", mutates_args=())
def aliased(beside: torch.Tensor, call: int, in_example: bool) -> torch.Tensor:
    """Whether this call returns an alias. It becomes an input of the program."""
    return beside.new_full((), in_example, dtype=torch.bool)


@aliased.register_fake
def _flag(beside: torch.Tensor, *_: object) -> torch.Tensor:
    return beside.new_empty((), dtype=torch.bool)


@dataclass
class Aliasing:
    """What one trace found out about the calls that may or may not copy, by their numbers.

    `AliasRecord` explains the fields that it has too.
    """

    in_example: list[bool] = field(default_factory=list)
    """Whether each returned an alias."""
    written: set[int] = field(default_factory=set)
    """A later write may show whether these did."""
    fixed: set[int] = field(default_factory=set)
    """No flag can serve these, so the program is only for the example's outcome."""
    flagged: set[int] = field(default_factory=set)
    untouched: list[str] = field(default_factory=list)
    reshaped: list[tuple[str, str, list[Any]]] = field(default_factory=list)

    def record(self) -> AliasRecord:
        assumed = {call: self.in_example[call] for call in sorted(self.fixed & self.written)}
        record = AliasRecord(reshaped=self.reshaped) if self.reshaped else AliasRecord()
        if assumed or self.flagged:
            record["calls"], record["assumed"] = len(self.in_example), assumed
            record["flagged"], record["untouched"] = sorted(self.flagged), self.untouched
        return record


@dataclass(eq=False)
class _Link:
    """The operand and the result of a call that was made to copy."""

    call: int
    ends: dict[int, torch.Tensor]
    """By their storages."""
    stale: int | None = None
    """The end that has yet to get a write to the other."""

    def other(self, end: int) -> int:
        return next(storage for storage in self.ends if storage != end)


def _tensors(tree: object) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [t for t in leaves if isinstance(t, torch.Tensor) and t.layout is torch.strided]


def _may_overlap(tensor: torch.Tensor) -> bool:
    """As the elements of an expanded tensor do, at the example's sizes."""
    sizes, strides = (
        [n if isinstance(n, int) else n.node.hint or 0 for n in given]
        for given in (tensor.shape, tensor.stride())
    )
    if not all(sizes):
        return False
    reach = 0
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def check_operator(node: fx.Node) -> None:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if name in ("set_", "resize_", "resize_as_"):
        raise CaptureError(f"This line calls {name}. {_USE_COPY}")


class AliasTracer(TorchFunctionMode):
    """Is active during `forward` alone. `operators` grows as the graph does."""

    def __init__(self, operators: list[fx.Node], known: Aliasing) -> None:
        """`known` is what the first trace found. The second adds the calls that it flags."""
        self.found = Aliasing()
        self.written: set[int] = set()
        """The storages that have been written to."""
        self._operators, self._known = operators, known
        self._held: dict[int, torch.Tensor] = {}
        self._held_memory = Counter[int]()
        self._arguments: dict[int, tuple[str, torch.Tensor, tuple[Any, ...]]] = {}
        self._unwritten: dict[int, list[int]] = defaultdict(list)  # one list for linked storages
        self._calls_of: dict[int, list[int]] = defaultdict(list)  # by the id of a tensor
        self._links: dict[int, list[_Link]] = defaultdict(list)
        self._alive: list[torch.Tensor] = []  # so that no id or storage is used twice

    def begin(self, names: list[str], arguments: object, held: Iterable[torch.Tensor]) -> None:
        self._arguments = {
            id(t): (name, t, (t.shape, t.stride()))
            for name, t in zip(names, _tensors(arguments), strict=False)
        }
        self._held = {id(tensor): tensor for tensor in _tensors(list(held))}
        self._held_memory = Counter(map(memory, self._held.values()))

    def finish(self, seen: object) -> None:
        """`seen` holds the tensors that outlive the call."""
        self.update(seen)
        given = self._arguments.values()
        self._known.untouched = [name for name, t, _ in given if memory(t) not in self.written]
        if self.found.reshaped:  # whose shapes export goes on to read
            with disable_proxy_modes_tracing():
                for _, tensor, geometry in given:
                    tensor.as_strided_(*geometry)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_transformed(args):
            raise CaptureError(
                "This line uses vmap or another transform of torch.func, which cannot be "
                "compiled. Write it with broadcasting."
            )
        kwargs = kwargs or {}
        if self._links and name_of(func) not in _READS_NO_VALUES:
            self.update((args, kwargs))
        if name_of(func) == "__set__" and func.__self__ is vars(torch.Tensor).get("data"):
            raise CaptureError(f"This line assigns to .data. {_USE_COPY}")
        start = len(self._operators)
        result = func(*args, **kwargs)
        new = [node for node in self._operators[start:] if isinstance(node.target, OpOverload)]
        if "dropout" in name_of(func) and any(map(is_idle_dropout, new)):
            return _tensors((args, kwargs))[0]  # as eager does, where the trace makes a copy
        for node in new:
            op: Any = node.target
            check_written_shape(node)
            if torch.Tag.inplace_view in op.tags:
                self._note_reshaping(args[0], node)
            else:
                for target in written_by(node):
                    self._note_write(target.meta["val"])
        source = viewed_or_copied(func, args, kwargs, result)
        return result if source is None else self._note_call(source, result, name_of(func))

    def _note_call(self, source: torch.Tensor, result: torch.Tensor, name: str) -> torch.Tensor:
        call = len(self.found.in_example)
        self.found.in_example.append(memory(source) == memory(result))
        # A flag would turn a weight into state, which nothing can be prepared from.
        if memory(source) in self._held_memory or _may_overlap(source):
            self.found.fixed.add(call)
        if call in self._known.written and call not in self._known.fixed:
            result = result.new_empty_strided(result.shape, result.stride()).copy_(result)
            # Views of our own, whose shapes `forward` cannot change.
            ends = {memory(end): torch.ops.aten.alias.default(end) for end in (source, result)}
            link = _Link(call, ends)
            for storage in ends:
                self._links[storage].append(link)
        self._alive += [source, result]
        linked = self._unwritten[memory(result)] = self._unwritten[memory(source)]
        linked.append(call)
        if not name.startswith("reshape"):  # which never returns the very same object
            for identity in {id(source), id(result)}:
                self._calls_of[identity].append(call)
        return result

    def _note_reshaping(self, tensor: torch.Tensor, node: fx.Node) -> None:
        op: Any = node.target
        name = op.overloadpacket.__name__
        if name != "detach_":
            if id(tensor) in self._held:
                raise CaptureError(
                    f"This line calls {name} on a tensor of the module's, which a CUDA program "
                    f"cannot reshape. Use {name[:-1]}."
                )
            if argument := self._arguments.get(id(tensor)):
                axes = [list(each) if isinstance(each, list) else each for each in node.args[1:]]
                self.found.reshaped.append((argument[0], name, axes))
            self.found.written.update(self._calls_of[id(tensor)])
            self.found.fixed.update(self._calls_of[id(tensor)])

    def _note_write(self, target: torch.Tensor) -> None:
        written = memory(target)
        if _may_overlap(target):
            raise CaptureError(
                "This line writes to a tensor whose elements overlap, as after expand or unfold. "
                "Clone it first."
            )
        if self._held_memory[written] > 1:
            raise CaptureError(
                "This line writes to memory that several of the module's tensors share. "
                "Keep one of them, and take the views in forward."
            )
        self.written.add(written)
        self.found.written.update(self._unwritten[written])
        self._unwritten[written].clear()
        changed: list[tuple[int, _Link | None]] = [(written, None)]
        for storage, through in changed:
            for link in self._links.get(storage, ()):
                if link is not through and link.stale is None:
                    link.stale = link.other(storage)
                    changed.append((link.stale, link))

    def update(self, tensors: object) -> None:
        """Carry over to these tensors the writes that reach them if the calls returned aliases."""
        for storage in map(memory, _tensors(tensors)):
            path = []  # back to the write
            while stale := [k for k in self._links.get(storage, ()) if k.stale == storage]:
                path.append((stale[0], storage))
                storage = stale[0].other(storage)
            for link, end in reversed(path):
                old, new = link.ends[end], link.ends[link.other(end)]
                flag = aliased(old, link.call, self._known.in_example[link.call])
                old.copy_(torch.where(flag, new.reshape(old.shape).to(old.device), old))
                self._known.flagged.add(link.call)
                link.stale = None
