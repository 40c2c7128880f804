"""Hashes what `forward` computes, and nothing of how its Python is written.

Each tensor has a hash of the operator and operands that made it, so dead code and the order of
independent operators do not count. Operators are ATen's, before any is decomposed, and their
arguments go by name, without defaults, devices and memory formats. That is the level at which
PyTorch's releases and devices agree.
"""

import ctypes
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from stitch_runtime import trees
from stitch_runtime.cache import digest
from stitch_runtime.tracing.sizes import Branches, Tracked

_NO_ARITHMETIC = {"device", "layout", "pin_memory", "non_blocking", "memory_format"}
_NO_ARITHMETIC |= {"cudnn_enable", "cudnn_enabled"}
_CASTS = {"to", "_to_copy", "type_as"}
_RESHAPES = {"view", "reshape", "_unsafe_view"}
_SAME_VALUES = {"alias", "contiguous", "detach", "detach_", "lift_fresh", "clone"}
_LETTERS = string.ascii_letters + string.digits
_MAX_TRAIL = 80


def _hash(*parts: object) -> str:
    return digest(repr(parts))[:16]


def content_hash(tensor: torch.Tensor) -> str:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        return digest(ctypes.string_at(copy.data_ptr(), copy.nbytes))[:16]


def _is_idle_dropout(op: OpOverload, given: Mapping[str, Any]) -> bool:
    return "dropout" in op.__name__ and not (given.get("p", 1) and given.get("train", True))


def draws(op: OpOverload, given: Mapping[str, Any]) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in op.tags
    return bool(is_seeded and given.get("dropout_p", 1)) and not _is_idle_dropout(op, given)


def written_by(op: OpOverload, given: Mapping[str, Any]) -> list[torch.Tensor]:
    targets = (a for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
    return [*trees.tensors_in([given.get(target.name) for target in targets])]


@dataclass(eq=False)
class Node:
    value: str
    """Equal for tensors that were made with the same values."""
    route: str
    """Also tells apart the calls on the way that may have copied it, as `contiguous` may."""
    writes: list["Node"] = field(default_factory=list)
    """One list for all tensors that may share memory."""
    operands: Sequence["Node"] = ()
    varies: bool = False
    """Whether it descends from a run-time size."""
    line: str = ""
    """Where `forward` called its operator."""

    @property
    def current(self) -> str:
        return _hash(self.route, self.writes[-1].value) if self.writes else self.value


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    operators: list[Node]
    """Those that count, in the order that they ran."""

    def trail(self, stride: int = 0) -> str:
        """A letter for every few operators, by which a difference can be located."""
        stride = stride or len(self.operators) // _MAX_TRAIL + 1
        runs = (self.operators[i : i + stride] for i in range(0, len(self.operators), stride))
        hashes = (int(_hash([node.value for node in run]), 16) for run in runs)
        return f"{stride}:" + "".join(_LETTERS[number % len(_LETTERS)] for number in hashes)

    def first_difference(self, trail: str) -> str:
        """The line from which it may differ from the fingerprint that left `trail`, if any."""
        stride, _, theirs = trail.partition(":")
        if not stride.isdecimal():
            return ""
        ours = self.trail(int(stride)).partition(":")[2]
        differing = (n for n, letter in enumerate(ours) if theirs[n : n + 1] != letter)
        return next((self.operators[n * int(stride)].line for n in differing), "")


class Recording:
    def __init__(self, names: Mapping[int, str], branches: Branches) -> None:
        self.branches = branches
        self.effects: list[Node] = []
        """What counts even if no result depends on it."""
        self.literals: dict[int, torch.Tensor] = {}
        """Tensors from outside the module, such as globals, whose values are constants."""
        self.held: list[str] = []
        """The paths of the module's tensors, in the order of their first use."""
        self.held_by_last_index = 0
        self.names = names
        """The paths of the module's tensors, by their ids."""
        self._nodes: dict[int, tuple[torch.Tensor, Node]] = {}
        self._sources: list[Node] = []
        self._operators: list[Node] = []

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._nodes

    def put(self, tensor: torch.Tensor, node: Node) -> Node:
        self._nodes[id(tensor)] = (tensor, node)
        return node

    def source(self, tensor: torch.Tensor, name: str, varies: bool = False) -> Node:
        value = _hash(name, tensor.dtype, list(tensor.shape))
        self._sources.append(node := Node(value, value, varies=varies))
        return self.put(tensor, node)

    def node(self, tensor: torch.Tensor) -> Node:
        if known := self._nodes.get(id(tensor)):
            return known[1]
        if name := self.names.get(id(tensor)):
            self.held.append(name)
            return self.source(tensor, f"self.{name}")
        self.literals[id(tensor)] = tensor
        return self.source(tensor, content_hash(tensor))

    def spell(self, value: object, operands: list[Node]) -> object:
        """Plain data that stands for `value`. What it depends on is added to `operands`."""
        if isinstance(value, torch.Tensor):
            node = self.node(value)
            operands += [node, *node.writes[-1:]]
            return node.current
        if isinstance(value, Tracked):
            operands.append(Node(value.formula, value.formula, varies=True))
            return value.formula
        if isinstance(value, tuple | list):
            return [self.spell(item, operands) for item in value]
        if isinstance(value, slice):
            return ":", self.spell((value.start, value.stop, value.step), operands)
        if (parts := value if type(value) is dict else trees.fields_of(value)) is not None:
            given = ((key, item) for key, item in parts.items() if item is not None)
            return type(value).__name__, {key: self.spell(item, operands) for key, item in given}
        if isinstance(value, int | float | complex | str | torch.dtype) or value is None:
            return str(value)
        return str(value.tolist()) if hasattr(value, "tolist") else type(value).__name__

    def compute(self, name: str, arguments: object, line: str) -> Node:
        operands: list[Node] = []
        value = _hash(name, self.spell(arguments, operands))
        varies = any(operand.varies for operand in operands)
        self._operators.append(node := Node(value, value, [], operands, varies, line))
        return node

    def keep(self, node: Node) -> None:
        """It draws random numbers or updates statistics, so it counts, and in its order."""
        node.value = _hash(node.value, len(self.effects))
        self.effects.append(node)

    def write(self, target: torch.Tensor, update: Node) -> None:
        node = self.node(target)
        value = _hash(node.route, update.value)
        node.writes.append(Node(value, value, operands=[update]))

    def derive(self, tensor: torch.Tensor, of: Node, index: int, base: Node | None) -> None:
        """`tensor` is a result of the operator `of`, and may share memory with `base`."""
        value = _hash(of.value, index, tensor.dtype)
        route = _hash(value, of.route, base.route) if base else value
        self.put(tensor, Node(value, route, base.writes if base else [], [of], of.varies))

    def operator(
        self, op: OpOverload, given: dict[str, Any], results: list[Any], sizes: object, line: str
    ) -> None:
        """`given` has its arguments by name, and `sizes` the run-time sizes that went into them."""
        name = op.overloadpacket.__name__
        first: Any = next(iter(given.values()), None)
        is_idle = _is_idle_dropout(op, given)
        if name in _SAME_VALUES or is_idle or (name in _CASTS and first.dtype == results[0].dtype):
            return self._pass_on(first, results[0], name == "clone" or given.get("copy", False))
        if name in _CASTS:
            node = self.compute("to", first, line)
        elif name in _RESHAPES:
            node = self.compute("reshape", ([*given.values()], sizes), line)
            node.route = name
        else:
            node = self.compute(f"{op.namespace}.{name}", (self._operands(op, given), sizes), line)
        if draws(op, given) or given.get("training") or given.get("use_input_stats"):
            self.keep(node)
        for target in written_by(op, given):
            self.write(target, node)
        for index, result in enumerate(results):
            if isinstance(result, torch.Tensor) and not self.knows(result):
                base = first if op.is_view else _sharing(result, given)
                self.derive(result, node, index, None if base is None else self.node(base))
        return None

    def _operands(self, op: OpOverload, given: Mapping[str, Any]) -> dict[str, Any]:
        counted = {
            each.name: value
            for each in op._schema.arguments
            if each.name in given and each.name not in _NO_ARITHMETIC
            if torch.is_tensor(value := given[each.name]) or value != each.default_value
        }
        if given.get("training") is False:
            counted.pop("momentum", None)
        if op.overloadpacket.__name__.startswith("as_strided"):
            counted["strides"] = given["self"].stride()
        return counted

    def _pass_on(self, source: torch.Tensor, result: torch.Tensor, is_copy: bool) -> None:
        node = self.node(source)
        if is_copy:
            operands = [node, *node.writes[-1:]]
            self.put(result, Node(node.current, _hash(node.current), [], operands, node.varies))
        else:
            self.put(result, Node(node.value, node.route, node.writes, [node], node.varies))

    def may_copy(self, source: torch.Tensor, result: torch.Tensor) -> None:
        """`result` is `source` or a copy of it, as the layout decides."""
        node = self.node(source)
        self.put(result, Node(node.value, _hash(node.route), node.writes, [node], node.varies))

    def fingerprint(self, results: object) -> Fingerprint:
        written = [source.writes[-1] for source in self._sources if source.writes]
        waiting = [*self.effects, *written]
        effects = sorted(node.value for node in waiting)
        value = _hash(self.spell(results, waiting), effects, sorted(self.branches.tests))
        counted: set[Node] = set()
        while waiting:
            if (node := waiting.pop()) not in counted:
                counted.add(node)
                waiting += node.operands
        return Fingerprint(value, [node for node in self._operators if node in counted])


def _sharing(result: torch.Tensor, given: Mapping[str, Any]) -> torch.Tensor | None:
    """Some operators return a view without saying so, as `einsum` may."""
    memory = result.untyped_storage()
    operands = trees.tensors_in(list(given.values()))
    return next((tensor for tensor in operands if tensor.untyped_storage() is memory), None)
