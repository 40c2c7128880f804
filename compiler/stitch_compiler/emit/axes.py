"""Names a kernel's loops after the axes that they run along, and its sizes after those loops.

Activations follow the usual conventions: [b, t, c] for sequences and [n, c, h, w] for images. The
length of loop `c` is the constant `C`. A name is only ever a spelling: wherever one is written, it
has the value of the number that it stands for.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from stitch_compiler.emit.cpp import ATOM, PRODUCT, UNARY, Code, Indices
from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import (
    Attention,
    Convolution,
    DirectConv,
    Pack,
    main_contraction,
)
from stitch_compiler.ir.decode_attention import DecodeAttention
from stitch_compiler.ir.graph import Compute, Value
from stitch_compiler.ir.index import Index, Size, Var, digits, product
from stitch_compiler.scheduling.accesses import slowest_first

_SEQUENCE_AXES = {1: "c", 2: "b c", 3: "b t c", 4: "b h t d"}
_IMAGE_AXES = {1: "c", 2: "n c", 3: "n c l", 4: "n c h w", 5: "n c d h w"}
_COUNTED = ("head", "kv_head", "repeat", "key", "group", "split", "chunk")
"""Loops whose length is their name's plural."""

Factor = tuple[str, Index]


@dataclass(frozen=True)
class Amount:
    """A number, spelled as a product of names over another: `batch * T * C / VEC`."""

    times: tuple[Factor, ...] = ()
    over: tuple[Factor, ...] = ()

    @staticmethod
    def of(text: str, value: Index) -> "Amount":
        return Amount(((text, value),) * (text != "1"))

    @staticmethod
    def product(parts: Iterable["Amount"]) -> "Amount":
        return math.prod(parts, start=Amount())

    def __mul__(self, other: "Amount") -> "Amount":
        times, over = [*self.times, *other.times], []
        for factor in (*self.over, *other.over):
            if factor in times:
                times.remove(factor)
            else:
                over.append(factor)
        return Amount(tuple(times), tuple(over))

    def __truediv__(self, other: "Amount") -> "Amount":
        return self * Amount(other.over, other.times)

    @cached_property
    def value(self) -> Index:
        return product(value for _, value in self.times) // product(v for _, v in self.over)

    @cached_property
    def code(self) -> Code:
        times = [text for text, _ in self.times]
        constant = math.prod(value.constant or 1 for _, value in self.times)
        if constant >= 2**31 and self.times[0][1].constant and not times[0].endswith("()"):
            times[0] = f"int64_t({times[0]})"
        text = " / ".join([" * ".join(times) or "1", *(text for text, _ in self.over)])
        is_bracketed = len(times) == 1 and not self.over and text[0] == "("
        return Code(text, PRODUCT if " " in text and not is_bracketed else ATOM)


class Axes:
    """The names of one kernel's loops and sizes, before it is scheduled."""

    def __init__(
        self,
        node: Compute,
        tensors: Mapping[Value, str],
        sizes: Mapping[Size, str],
        *,
        has_images: bool,
    ) -> None:
        self.tensors, self.sizes, self._has_images = tensors, sizes, has_images
        self.written = node.writes
        self.constants: dict[str, int] = {}
        self.definitions: dict[str, str] = {}
        """For a constant that is the product of others."""
        self.loops: dict[Var, str] = {}
        self._lengths: dict[Var, Amount] = {}
        self._dims: dict[tuple[Value, int], Amount] = {}
        self._parts: dict[tuple[Value, int], list[Amount]] = defaultdict(list)
        self._strides: dict[Value, dict[int, Amount]] = {}
        self._indexed: dict[Var, list[Amount]] = defaultdict(list)
        self._accesses = [(node.out, node.at), *((x.value, x.at) for x in expr.loads(node.body))]

        self._name_by_role(node)
        for letter, index in zip(self.letters(node.out), node.at, strict=True):
            self._name(_outer_first(index), letter)
        if isinstance(node.body, expr.Store):
            for dim in node.body.picked[:1]:
                self._name(node.axes, self.letters(node.out)[dim])
        for reduction in reversed(expr.reductions(node.body)):
            self._name_reduced(reduction)
        indices = [(value, *axis) for value, at in self._accesses for axis in enumerate(at)]
        for value, dim, index in sorted(indices, key=lambda i: not digits(i[2], i[0].shape[i[1]])):
            self._name_dim(value, dim, index)
            for loop in index.variables:
                self._indexed[loop].append(self._dims[value, dim])

    def letters(self, value: Value) -> list[str]:
        """The usual names of a tensor's axes."""
        if value.hint == "split_k" and value.order == tuple(range(value.rank)):
            return ["split", *self._letters(value.rank - 1)]
        if value.hint == "partial" and value.rank == 6 and self._has_images:
            return ["n", "group", "c", "chunk", "w", "stat"]
        is_square = value.rank == 4 and value.shape[2] == value.shape[3] and not self._has_images
        return [*"bhts"] if is_square else self._letters(value.rank)

    def _letters(self, rank: int) -> list[str]:
        usual = (_IMAGE_AXES if self._has_images else _SEQUENCE_AXES).get(rank, "")
        return usual.split() or [f"i{dim}" for dim in range(rank)]

    def constant(self, value: Index, *wanted: str) -> Amount:
        """Under the first name that is free, or has this value already."""
        if value.constant is None or not 1 < value.constant < 2**31:
            return self.literal(value)
        numbered = (f"{wanted[0]}_{count}" for count in range(2, len(self.constants) + 3))
        for name in map(str.upper, (*wanted, *numbered)):
            if self.constants.setdefault(name, value.constant) == value.constant:
                break
        return Amount.of(name, value)

    def literal(self, value: Index) -> Amount:
        code = Indices(self.sizes).code(value)
        return Amount.of(code.at(UNARY if {*code.text} & {*"/%"} else PRODUCT), value)

    def length(self, loop: Var) -> Amount:
        return self._lengths.get(loop) or self.literal(loop.extent)

    def count(self, loops: Iterable[Var]) -> Amount:
        return Amount.product(map(self.length, loops))

    def dim(self, value: Value, dim: int) -> Amount:
        return self._dims.get((value, dim)) or self.literal(value.shape[dim])

    def indexed_by(self, loop: Var) -> list[Amount]:
        """The sizes of the axes that this loop is part of an index along."""
        return self._indexed[loop]

    def stand_in(self, loop: Var, others: Sequence[Var]) -> None:
        """A new loop goes through these as one."""
        self._indexed[loop] = [*self._indexed[others[-1]], self.count(others)] if others else []

    def strides(self, value: Value) -> dict[int, Amount]:
        """The constant parts of a tensor's strides, by name. Each is a multiple of those before."""
        if value in self._strides:
            return self._strides[value]
        known = self._strides[value] = {1: Amount()}

        def extend(step: Amount) -> None:
            stride = step.value.constant
            if stride and max(known) < stride < 2**31 and stride % max(known) == 0:
                known[stride] = step

        for dim in sorted(range(value.rank), key=lambda dim: value.strides[dim].example):
            (stride, *others), last = value.strides[dim].terms.values() or [0], max(known)
            if not others and value.shape[dim] != 1 and stride > 0 and stride % last == 0:
                extend(inner := self.literal(Index.of(stride // last)) * known[last])
                for part in (*self._parts.get((value, dim), ()), self.dim(value, dim)):
                    extend(part * inner)
        return known

    def _name(self, loops: Sequence[Var], name: str, length: str = "") -> None:
        """Loops that run along one axis together are its outer and inner parts."""
        new = [loop for loop in loops if loop not in self.loops]
        parts = {1: [""], 2: ["_outer", "_inner"]}.get(len(new), map(str, range(len(new))))
        for loop, part in zip(new, parts, strict=True):
            self.loops[loop] = name + part
            wanted = (length or name + "s" * (name in _COUNTED)) + part
            self._lengths[loop] = self.constant(loop.extent, wanted)

    def _name_heads(self, group: Index) -> None:
        loops = _outer_first(group)
        self._name(loops[:1], "b")
        if len(loops) == 3 and all(
            loops[2] not in i.variables for _, at in self._accesses[1:] for i in at
        ):
            self._name(loops[1:2], "kv_head")  # each serves several heads of queries
            self._name(loops[2:], "repeat")
        self._name(loops[1:], "head")

    def _name_decoding(self, node: Compute, main: DecodeAttention) -> None:
        heads = _outer_first(node.at[-3]) if node.out.rank > 3 else []
        for loop in heads:
            name = "repeat" if loop in main.row.variables else "kv_head" if heads[1:] else "head"
            self._name([loop], name)
        for append in main.appends:
            self._name(append.rows, "t_new")
            self._name(append.columns, "d", "head_dim")

    def _name_by_role(self, node: Compute) -> None:
        main, hint = main_contraction(node.body), node.out.hint
        if isinstance(main, DecodeAttention):
            self._name_decoding(node, main)
        if isinstance(main, Attention):
            self._name_heads(main.position[0])
            self._name(_outer_first(main.row), "t")
            self._name(main.over, "key")
            self._name(main.logits.over, "d", "head_dim")
            is_square = main.extent[2] == main.logits.k
            self._name(
                _outer_first(main.position[2]), "d", "head_dim" if is_square else "value_dim"
            )
        elif isinstance(node.body, Pack) and hint in ("keys", "values"):
            self._name_heads(node.at[0])
            column, over = _outer_first(node.at[2]), node.body.over
            self._name(column if hint == "keys" else over, "key")
            self._name(over if hint == "keys" else column, "d", "head_dim")
        elif isinstance(node.body, Pack):
            self._name(_outer_first(node.at[0]), "group")
            self._name(_outer_first(node.at[2]), "n")
        elif isinstance(main, DirectConv):
            for loop in main.over[:-1]:
                self._name([loop], f"{loop.name}_padded")
        elif main and not isinstance(main, Convolution) and not self._has_images:
            self._name(_outer_first(main.position[2]), "n")

    def _twin(self, loop: Var, rows: frozenset[Var]) -> Var | None:
        """A loop with a name that goes through the same elements as this one."""
        for var in self.loops:
            if var not in rows and var.extent == loop.extent:
                for value, at in self._accesses:
                    moved = tuple(index.substitute({loop: Index.of(var)}) for index in at)
                    if moved != at and (value, moved) in self._accesses:
                        return var
        return None

    def _name_reduced(self, reduction: expr.Reduce) -> None:
        """A row is walked under its axis's name. Windows and K keep the names that they have."""
        taken = {self.loops.get(var) for var in reduction.variables}
        by_name: dict[str, list[Var]] = defaultdict(list)
        for loop in reduction.over:
            if not reduction.window and (twin := self._twin(loop, reduction.variables)):
                self.loops.setdefault(loop, self.loops[twin])
                self._lengths.setdefault(loop, self.length(twin))
                continue
            along = (
                letter
                for value, at in self._accesses * (not reduction.window)
                for letter, index in zip(self.letters(value), at, strict=True)
                if loop in index.variables and letter not in taken
            )
            by_name[next(along, loop.name)].append(loop)
        if "k" in by_name and (isinstance(reduction, Convolution) or "s" in by_name):
            by_name["c_in"] = by_name.pop("k")
        for name, loops in by_name.items():
            self._name(loops, f"{name}_sum" if name in taken else name)

    def _name_dim(self, value: Value, dim: int, index: Index) -> None:
        """After the loop that covers it, or else after its place in its tensor."""
        if (value, dim) in self._dims:
            return
        size, tensor, letter = value.shape[dim], self.tensors[value], self.letters(value)[dim]
        loops = digits(index, size) or []
        alike = [loop for loop in _outer_first(index) if loop.extent == size]
        if alike or size.constant is None:
            self._dims[value, dim] = (
                self.count(loops or alike[:1]) if loops or alike else self.literal(size)
            )
        else:
            if value.is_constant and value.rank == 2:
                letter = ("rows", "cols")[dim]
            is_image = self._has_images and tensor == "x"
            own = f"{letter}_in" if is_image else f"{tensor}_{letter}"
            is_usual = loops or (index.variables and self.constants.get(letter.upper()) == size)
            known = {*self.constants}
            self._dims[value, dim] = self.constant(size, *[letter] * bool(is_usual), own)
            for name in self.constants.keys() - known if loops else ():
                self.definitions[name] = self.count(loops).code.text
        inner, parts = Amount(), self._parts[value, dim]
        for loop in reversed(_outer_first(index)[1:]):
            if index.step(loop) == inner.value and size % (inner.value * loop.extent) == 0:
                parts.append(inner := self.length(loop) * inner)


def _outer_first(index: Index) -> list[Var]:
    return slowest_first(index.variables, index)
