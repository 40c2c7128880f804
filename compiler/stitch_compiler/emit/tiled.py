"""Writes kernels on tensor cores: small functions, handed to a loop of the support code's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from stitch_compiler.emit import cpp
from stitch_compiler.emit.cpp import Indices, Names
from stitch_compiler.emit.kernel import KernelWriter
from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Attention, Contraction, DirectConv, Pack, contractions
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import Compute, Value, variables
from stitch_compiler.ir.index import ZERO, Index, Size, Var, digits, product, unflatten
from stitch_compiler.passes.attention import TILE
from stitch_compiler.scheduling.accesses import with_offsets
from stitch_compiler.scheduling.nest import ENOUGH_THREADS, Schedule, power_of_two
from stitch_compiler.tuning.conv_tiles import direct_conv_tiles, is_planar
from stitch_compiler.tuning.gemm_tiles import padded, tiles_for

TILES = "@tiles"
"""Stands for the name of the kernel's tile type."""
WORDS = (
    "group",
    "row",
    "column",
    "chunk",
    "pixel",
    "quad",
    "sums",
    "top",
    "key",
    "read",
    "write",
    "score",
    "reach",
)

Counters = Mapping[str, Sequence[Var]]
"""A function's parameters, and the loops that each one counts through."""


@dataclass(frozen=True)
class Kernel:
    body: list[str]
    blocks: str
    tiles: str | None = None
    """The type that gives its threads and shared memory, if they are not the usual."""


class _Function(KernelWriter):
    def write_function(
        self, name: str, parameters: str, counters: Mapping[str, Sequence[Var]], given: Value | None
    ) -> list[str]:
        """It stores its results if the schedule has an offset, and else returns them."""
        plan = self._plan
        with self._block(f"const auto {name} = [&]({parameters})", joins=False):
            used = plan.body.variables.union(*(i.variables for i in (plan.offset, *plan.inside)))
            for counter, loops in counters.items():
                if len(loops) == 1:
                    self._variables[loops[0]] = counter
                elif used.intersection(loops):
                    self._unpack(counter, loops, used)
            for load in expr.loads(plan.body):
                if load.value is given:
                    self._known[load] = f"sums{self._subscripts(plan.lanes) or '[0]'}"
            if plan.inside:
                self._line(f"if (!({' && '.join(map(self._indices.test, plan.inside))})) return;")
            if name == "write":
                self._store()
            elif name == "reach":
                self._line(f"return {self._scalar(plan.body).text};")
            else:
                self._prepare(plan.body, plan.lanes)
                result = self._whole_vector(plan.body)
                if result is None:
                    self._vector(plan.body, result := "result")
                self._line(f"return {result};")
        self._lines[-1] += ";"
        return self._lines


def _loops(index: Index, count: Index) -> list[Var]:
    found = digits(index, count)
    assert found is not None, "fusion lets a product into a kernel only if its loops are digits"
    return found


def _width(loops: Sequence[Var]) -> int:
    return next((n for n in (4, 2) if loops and loops[-1].extent.is_multiple_of(n)), 1)


class TiledWriter:
    def __init__(
        self, node: Compute, tensors: Mapping[Value, str], sizes: Mapping[Size, str], names: Names
    ) -> None:
        self._node, self._tensors, self._sizes, self._names = node, tensors, sizes, names
        self._lines: list[str] = []

    def _code(self, index: Index) -> str:
        return Indices(self._sizes).code(index).text

    def _function(
        self,
        name: str,
        parameters: str,
        body: Expr,
        counters: Counters,
        width: int = 1,
        given: Value | None = None,
    ) -> None:
        """The last counter runs over vectors of `width`."""
        node = self._node
        offset, inside = (node.out.offset(node.at), node.inside) if name == "write" else (ZERO, ())
        plan = Schedule(node.out, offset, with_offsets(body), [], inside=inside)
        merged = {}
        for position, (counter, loops) in enumerate(counters.items(), 1):
            plan.rows = list(loops)
            plan.merge(plan.rows)
            if position == len(counters) and plan.rows:
                plan.tile(plan.rows[-1], width)
            merged[counter] = plan.rows
        writer = _Function(plan, self._tensors, self._sizes, self._names.inner())
        self._lines += writer.write_function(name, parameters, merged, given)

    def _read(self, of: Contraction | Pack, depth: int | None, counters: Counters) -> None:
        """Four terms at a time, from chunks of `depth` or else from one."""
        sizes = [var.extent for var in of.over]
        count = product(sizes)
        own = Var("k", Index.of(depth) if depth else (count + 15) // 16 * 16)
        chunks = (count + depth - 1) // depth if depth else Index.of(1)
        chunk = [Var("turn", chunks)] * (chunks != 1)
        term = Index.of(own) + (Index.of(chunk[0]) * own.extent if chunk else 0)
        body = expr.substitute(of.body, dict(zip(of.over, unflatten(term, sizes), strict=True)))
        body = expr.guard([count - 1 - term], body, expr.constant(0, body.dtype))
        parameters = "int64_t group, int64_t row, int chunk, int quad"
        if not depth:
            parameters = "int64_t group, int64_t column, int quad"
        self._function("read", parameters, body, {**counters, "chunk": chunk, "quad": [own]}, 4)

    def _handed(self, body: Expr, dot: Contraction) -> tuple[Expr, Value]:
        """`body` with the product's result coming from a parameter."""
        given = Value("sums", (dot.extent[2],), torch.float32, order=(0,))
        return expr.swap(body, dot, Load(given, (dot.position[2],), torch.float32)), given

    def _write(self, dot: Contraction, counters: Counters) -> int:
        columns = _loops(dot.position[2], dot.extent[2])
        body, given = self._handed(self._node.body, dot)
        is_ragged = any(var in test.variables for test in self._node.inside for var in columns[-1:])
        width = 1 if is_ragged else _width(columns)
        parameters = f"int64_t group, int64_t row, int column, Vec<float, {width}> sums"
        self._function("write", parameters, body, {**counters, "column": columns}, width, given)
        return width

    def _run(self, head: str, arguments: Sequence[str]) -> list[str]:
        return [*self._lines, cpp.call(head, arguments, ";", "  ")]

    def _pack(self, pack: Pack) -> Kernel:
        node = self._node
        groups, depth = node.out.shape[0], product(var.extent for var in pack.over)
        column = variables([node.at[2]])
        columns = product(var.extent for var in column)
        counters = {"group": _loops(node.at[0], groups), "column": _loops(node.at[2], columns)}
        self._read(pack, None, counters)
        teams = groups * node.out.shape[2]
        most = 64 if teams.example * 16 < ENOUGH_THREADS else 16
        size = power_of_two(min(most, 2 * padded(depth.example) // 16 - 1))
        arguments = [*map(self._code, (groups, columns, depth)), self._tensors[node.out], "read"]
        lines = self._run(f"pack<MmaPrecision::{pack.precision}, {size}>", arguments)
        return Kernel(lines, f"blocks_for({self._code(teams)}, block_size / {size})")

    def _gemm(self, dot: Contraction, counters: Counters) -> Kernel:
        tiles = tiles_for(dot)
        self._read(dot, tiles.block_k, counters)
        width = self._write(dot, counters)
        extent = [*map(self._code, dot.extent)]
        depth = self._code(product(var.extent for var in dot.over))
        arguments = [
            f"{{{', '.join([*extent, depth])}}}",
            self._tensors[dot.right.value],
            "read",
            "write",
        ]
        return Kernel(
            self._run(f"{TILES}::run<{width}>", arguments),
            f"{TILES}::blocks({', '.join(extent)})",
            tiles.kind,
        )

    def _direct_conv(self, dot: DirectConv, counters: Counters) -> Kernel:
        *pixel, channel = dot.over
        parameters = "int64_t group, int64_t row, int pixel, int quad"
        self._function(
            "read", parameters, dot.body, {**counters, "pixel": pixel, "quad": [channel]}, 4
        )
        width = self._write(dot, counters)
        groups, rows, columns = dot.extent
        counts = map(
            self._code, (groups, rows // product(dot.geometry.sizes), columns, channel.extent)
        )
        sizes = ["1", "1", *map(self._code, dot.geometry.sizes)][-3:]
        along = "pixels" if is_planar(dot) else "channels"
        images = f"{{{', '.join(counts)}, {{{', '.join(sizes)}}}}}"
        arguments = [images, self._tensors[dot.right.value], "read", "write"]
        return Kernel(
            self._run(f"{TILES}::run<{width}, Along::{along}>", arguments),
            f"{TILES}::blocks({images})",
            direct_conv_tiles(dot),
        )

    def _attention(self, dot: Attention, counters: Counters) -> Kernel:
        inner = dot.logits
        (groups, rows, columns), keys = dot.extent, inner.extent[2]
        depth = padded(product(var.extent for var in inner.over).example)
        self._read(inner, depth, counters)

        top = Var("tile", (rows + TILE - 1) // TILE)
        firsts = unflatten(Index.of(top) * TILE, [var.extent for var in counters["row"]])
        reach = dot.visible_keys
        reach = expr.substitute(reach, dict(zip(counters["row"], firsts, strict=True)))
        self._function(
            "reach", "int64_t group, int top", reach, {"group": counters["group"], "top": [top]}
        )

        body, given = self._handed(dot.body, inner)
        key_width = _width(dot.over)
        parameters = f"int64_t group, int64_t row, int key, Vec<float, {key_width}> sums"
        self._function("score", parameters, body, {**counters, "key": dot.over}, key_width, given)
        width = self._write(dot, counters)
        packed = [self._tensors[part.right.value] for part in (inner, dot)]
        arguments = [
            *map(self._code, (rows, keys, columns)),
            *packed,
            "read",
            "reach",
            "score",
            "write",
        ]
        kinds = f"MmaPrecision::{dot.precision}, Weights::{dot.weights}"
        return Kernel(
            self._run(f"{TILES}::run<{key_width}, {width}>", arguments),
            f"{TILES}::blocks({self._code(groups)}, {self._code(rows)})",
            f"Attention<{kinds}, {depth}, {padded(columns.example)}>",
        )

    def write(self) -> Kernel:
        if isinstance(self._node.body, Pack):
            return self._pack(self._node.body)
        *_, dot = contractions(self._node.body)
        loops = map(_loops, dot.position, dot.extent)
        counters = dict(zip(("group", "row"), loops, strict=False))
        if isinstance(dot, DirectConv):
            return self._direct_conv(dot, counters)
        if isinstance(dot, Attention):
            return self._attention(dot, counters)
        return self._gemm(dot, counters)
