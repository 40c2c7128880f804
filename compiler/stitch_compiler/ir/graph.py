"""Tensors, and the kinds of node that make them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.choices import Choice
from stitch_compiler.ir.expr import Expr, Load, Reducer, Store
from stitch_compiler.ir.index import (
    ONE,
    ZERO,
    Index,
    IndexLike,
    Size,
    Var,
    product,
    recombine,
    total,
)
from stitch_compiler.ir.quantised import Encoding
from stitch_runtime.record import Tree

Shape = tuple[Index, ...]
Order = tuple[int, ...]
"""Dimensions as they lie in memory, outermost first."""

DTYPES = frozenset(
    {
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.float8_e4m3fn, torch.float8_e5m2),
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.complex64, torch.complex128),
    }
)
"""The element types that a tensor may have."""


def contiguous(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def dense_strides(shape: Shape, order: Order) -> Shape:
    strides, stride = [ONE] * len(shape), ONE
    for dim in reversed(order):
        strides[dim], stride = stride, stride * shape[dim]
    return tuple(strides)


def same_strides(shape: Shape, a: Shape, b: Shape) -> bool:
    return all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


@dataclass(frozen=True)
class Scope:
    """One call of a submodule."""

    path: str
    """As `get_submodule` takes it: "model.layers.3.mlp"."""
    kind: str
    """Its class's name: "LlamaMLP"."""


@dataclass(frozen=True)
class Origin:
    """One operator of the captured graph, and the innermost line outside torch that ran it."""

    name: str
    operator: str
    """As `forward` called it, before any decomposition: "rms_norm", "gelu", "linear"."""
    file: str
    line: int
    moves_only: bool = False
    """It computes nothing: a view or a copy."""
    function: str = ""
    """The function that holds the line: "forward", "apply_rotary_pos_emb"."""
    scopes: tuple[Scope, ...] = ()
    """The modules whose calls it ran in, outermost first. The root's path is empty."""
    caller: tuple[str, int] | None = None
    """Where the line is a library's: the innermost line of the user's own that led to it."""

    @property
    def place(self) -> tuple[str, int]:
        """The line to show the user: their own, if any led here."""
        return self.caller or (self.file, self.line)


@dataclass(frozen=True)
class Alias:
    base: Value
    strides: Shape
    offset: Index


_HELPER_HINTS = (
    *("packed", "queries", "keys", "values", "is_last", "live_keys"),
    *("visible_keys", "visible_keys_by_row", "plain_keys", "plain_keys_by_row"),
)


@dataclass(eq=False)
class Value:
    """A tensor.

    One that the original computes too has that tensor's name, with `@suffix` if it is a second
    copy. The Verifier checks those. Any other has a colon in its name.
    """

    name: str
    shape: Shape
    dtype: torch.dtype
    role: Literal["input", "output", "state", "weight", "prepared", "temp"] = "temp"
    order: Order | None = None
    """Set early, it also means that the tensor must exist in memory."""
    alias: Alias | None = None
    encoding: Encoding | None = None
    """For a matmul's operand that is decoded from codes: how, for a kernel that does so itself."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Index:
        return product(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether it depends on weights alone."""
        return self.role in ("weight", "prepared")

    @property
    def hint(self) -> str:
        """What a tensor that the original lacks is for, as "packed" is of "fc:packed"."""
        return self.name.rpartition(":")[2].partition("@")[0] if ":" in self.name else ""

    @property
    def is_helper(self) -> bool:
        """Whether it is an operand that a store or a tensor-core kernel has made for it."""
        return self.hint in _HELPER_HINTS

    @property
    def strides(self) -> Shape:
        if self.alias:
            return self.alias.strides
        assert self.order is not None, f"{self.name} has no layout yet"
        return dense_strides(self.shape, self.order)

    @property
    def start(self) -> Index:
        """Its first element's distance from an aligned address."""
        return self.alias.base.start + self.alias.offset if self.alias else ZERO

    @property
    def is_renaming(self) -> bool:
        """Whether it adds only a name. That of a version of state stays, for the Verifier."""
        return self.role != "state" and self.is_laid_out_as_base

    @property
    def is_laid_out_as_base(self) -> bool:
        return (
            self.alias is not None
            and (self.shape, self.alias.offset) == (self.alias.base.shape, ZERO)
            and same_strides(self.shape, self.strides, self.alias.base.strides)
        )

    def offset(self, at: Sequence[Index]) -> Index:
        return recombine(total(i * stride for i, stride in zip(at, self.strides, strict=True)))

    def __getitem__(self, at: Iterable[IndexLike]) -> Load:
        pairs = zip(at, self.shape, strict=True)
        indices = tuple(ZERO if size == 1 else Index.of(i) for i, size in pairs)
        return Load(self, indices, expr.wide(self.dtype))

    def pick(self, at: Sequence[IndexLike | Expr]) -> Load:
        """An element whose position, along some dimensions, is computed. Those must be in range."""
        picked = tuple(d for d, i in enumerate(at) if isinstance(i, Expr))
        plain = self[[0 if isinstance(i, Expr) else i for i in at]]
        return replace(plain, picked=picked, picks=tuple(i for i in at if isinstance(i, Expr)))

    def broadcast(self, at: Sequence[Index]) -> Load:
        """The element that PyTorch's broadcasting pairs with position `at` of a larger tensor."""
        return self[at[len(at) - self.rank :]]


def loop(name: str, extent: IndexLike) -> Index:
    """A new loop variable, or 0 where one would have nothing to do."""
    return ZERO if extent == 1 else Index.of(Var(name, Index.of(extent)))


def variables(indices: Iterable[Index]) -> tuple[Var, ...]:
    atoms = (atom for index in indices for atom in index.atoms())
    return tuple(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


_AXIS_NAMES = {4: "nchw", 5: "ncdhw"}


@dataclass(frozen=True)
class Softmax:
    source: Value
    dim: int
    is_safe: bool
    """A row of minus infinity gives zeros."""


@dataclass(frozen=True)
class PixelSum:
    source: Value
    """An image, each of whose channels is added up."""
    is_mean: bool


@dataclass(frozen=True)
class TransposedConv:
    """With PyTorch's operands. Its fields mean what those of `Conv` do."""

    a: Value
    b: Value
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


@dataclass(frozen=True)
class Scatter:
    """A copy of the tensor that `target` loads, with `value` there, for all values of its loops."""

    target: Load
    value: Expr
    write: Index = ZERO
    """The loop along which several writes may go to one element."""


@dataclass(eq=False)
class Compute:
    """`out[at] = body`, for every value of the loop variables in `at`. It becomes a kernel."""

    out: Value
    at: tuple[Index, ...]
    body: Expr
    origins: tuple[Origin, ...]
    parts: tuple[int, tuple[Value, ...]] | None = None
    """For a concatenation: its dimension, and what is joined."""
    into: tuple[Value, int, Index] | None = None
    """For one part of a concatenation, written in place: the result, the dimension, the start."""
    whole: bool = False
    """It keeps a kernel of its own: it is neither fused into its users nor replaced by strides."""
    decodes: bool = False
    """It decodes quantised weights, and does so in each call, since its result is far larger."""
    prefers_channels_last: bool = False
    lead: Origin | None = None
    """The operator whose reduction it holds, if it holds any."""
    scan: tuple[Reducer, int] | None = None
    """It stores the running result of `body` along this dimension."""
    inside: tuple[Index, ...] = ()
    """For a GEMM whose loops overhang `out`: it does nothing where one of these is negative."""
    softmax: Softmax | None = None
    """What it is the last part of, if that is a softmax."""
    moments_of: tuple[Value, int] | None = None
    """For GroupNorm's first pass: its image, and the pixels in a chunk."""
    result_of: PixelSum | TransposedConv | None = None
    """What it is the last part of, for `passes/conv_means.py`."""
    scatter: Scatter | None = None
    """The same result as writes to a tensor, from which `passes/stores.py` makes a store."""
    also: tuple[Value, ...] = ()
    """What it writes besides `out`, as an attention appends to its cache. `body` says how."""
    transposed_rows: int = 0
    """Those that a block transposes in shared memory, if any. See `passes/transposes.py`."""

    @staticmethod
    def define(
        out: Value, element: Callable[[Sequence[Index]], Expr], origins: Iterable[Origin]
    ) -> Compute:
        names = _AXIS_NAMES.get(out.rank, "ijklmnopqr")
        at = tuple(loop(name, size) for name, size in zip(names, out.shape, strict=False))
        node = Compute(out, at, element(at), tuple(origins))
        node.lead = node.origins[0] if node.origins and expr.reductions(node.body) else None
        return node

    @property
    def axes(self) -> tuple[Var, ...]:
        own = variables(self.at)
        if isinstance(self.body, Store):
            return (*sorted(self.body.variables - {*own}, key=lambda var: var.serial), *own)
        return own

    @property
    def is_store(self) -> bool:
        """Whether it writes to state in place."""
        return self.out.role == "state"

    @property
    def reads(self) -> list[Value]:
        loaded = dict.fromkeys(load.value for load in expr.loads(self.body))
        return [value for value in loaded if value not in self.also]

    @property
    def writes(self) -> list[Value]:
        return [self.out, *self.also]

    @property
    def is_view(self) -> bool:
        return self.is_load and self.reads[0].dtype == self.out.dtype

    @property
    def is_load(self) -> bool:
        """Whether it only moves elements, and perhaps changes their type."""
        return isinstance(self.body, Load) and not (self.body.picks or self.scan or self.is_store)

    @staticmethod
    def copy(source: Value, out: Value) -> Compute:
        return Compute.define(out, source.__getitem__, ())

    def element(self, at: Sequence[Index]) -> Expr:
        """The body at another position. Only for a node whose loops are still as defined."""
        if self.is_store:
            return self.out[at]
        pairs = zip(self.at, at, strict=True)
        return expr.substitute(self.body, {v: i for old, i in pairs for v in old.variables})


@dataclass(eq=False, kw_only=True)
class LibraryCall:
    """`out = clamp(op(a, b) + bias + residual)`."""

    a: Value
    b: Value
    out: Value
    origins: tuple[Origin, ...]
    bias: Value | None = None
    residual: Value | None = None
    clamp: tuple[float, float] | None = None

    @property
    def channel_dim(self) -> int:
        """The dimension of `out` that `bias` runs along."""
        raise NotImplementedError

    @property
    def filter_dim(self) -> int:
        """The matching dimension of `b`."""
        raise NotImplementedError

    @property
    def reads(self) -> list[Value]:
        return [v for v in (self.a, self.b, self.bias, self.residual) if v is not None]

    @property
    def writes(self) -> list[Value]:
        return [self.out]


@dataclass(eq=False, kw_only=True)
class Conv(LibraryCall):
    """`padding` is that before each axis. The size of `out` implies that after it."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    tf32: bool = True
    tf32_from: tuple[Size, int] | None = None
    """While this size is under that number, it uses no TF32."""
    wanted: tuple[tuple[int, Index], ...] = ()
    """Along each axis, where the part of `out` that is read starts, and its size, if not all is."""

    @property
    def channel_dim(self) -> int:
        return 1

    @property
    def filter_dim(self) -> int:
        return 0

    @property
    def groups(self) -> Index:
        return self.a.shape[1] // self.b.shape[1]

    def sample(self, at: Sequence[Index], source: Index, offsets: Sequence[Index]) -> Expr:
        """The input under one tap of the filter, for the result at `at`."""
        batch, channel, *pixel = at
        geometry = zip(pixel, offsets, self.stride, self.dilation, self.padding, strict=True)
        inner = [i * step + offset * gap - pad for i, offset, step, gap, pad in geometry]
        tests = [t for i, n in zip(inner, self.a.shape[2:], strict=True) for t in expr.within(i, n)]
        group = channel // (self.b.shape[0] // self.groups)
        value = self.a[[batch, group * self.b.shape[1] + source, *inner]]
        return expr.guard(tests, value, expr.constant(0, value.dtype))


@dataclass(eq=False, kw_only=True)
class Matmul(LibraryCall):
    """`b` is one matrix or as many as `a`, and is given as its transpose if `transposed`."""

    transposed: bool = False
    keeps_precision: bool = False
    """It is computed as for `match`, even in a `fast` program."""
    accumulates_fast: bool = False
    """Its FP8 products may be added up as the tensor cores do, with fewer bits than float32's."""

    @property
    def channel_dim(self) -> int:
        return self.out.rank - 1

    @property
    def filter_dim(self) -> int:
        return self.b.rank - 1 - self.transposed

    def right(self, leading: Sequence[Index], k: Index, column: Index) -> Load:
        last = (column, k) if self.transposed else (k, column)
        return self.b[[*leading[: self.b.rank - 2], *last]]


@dataclass(eq=False)
class Recurrence:
    """One recurrent layer. Its tensors are those that `recurrent.cuh` lists."""

    cell: Literal["tanh", "relu", "gru", "lstm"]
    operands: list[Value]
    writes: list[Value]
    origins: tuple[Origin, ...]

    @property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(self.operands))


@dataclass(eq=False)
class Fallback:
    """An operator that PyTorch runs. In `call`, a tensor is named by its key in `operands`."""

    call: dict[str, Tree]
    operands: dict[str, tuple[Value, Order]]
    results: list[Value | None]
    origins: tuple[Origin, ...]
    reason: str
    is_random: bool

    @property
    def reads(self) -> list[Value]:
        return list(dict.fromkeys(value for value, _ in self.operands.values()))

    @property
    def writes(self) -> list[Value]:
        return [value for value in self.results if value is not None]


Node = Compute | LibraryCall | Recurrence | Fallback


@dataclass
class Graph:
    sizes: list[Size]
    inputs: list[Value]
    outputs: dict[str, Value]
    """By the names that the captured graph gives them."""
    nodes: list[Node] = field(default_factory=list)
    """In an order that they can run in."""
    choices: dict[str, Choice] = field(default_factory=dict)
    updates: dict[Value, Value] = field(default_factory=dict)
    """For each input that is to change in place, the tensor that has its new value."""
    versions: dict[Value, list[Value]] = field(default_factory=dict)
    """For each of those inputs, the results of the stores to it, in order."""
    has_folded_scales: bool = False
    """Whether 16-bit weights are rounded again, with a scale folded into them."""

    def replace(self, new: Mapping[Node, Sequence[Node]]) -> None:
        self.nodes = [each for node in self.nodes for each in new.get(node, [node])]

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.writes}

    def users(self) -> Mapping[Value, list[Node]]:
        users = defaultdict(list)
        for node in self.nodes:
            for value in node.reads:
                users[value].append(node)
        return users
