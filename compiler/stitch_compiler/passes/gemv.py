"""Turns matmuls of a few rows into GEMVs, which run at the speed that their weights can be read.

Each is a kernel of its own for now, with x in memory. `gemv_fusion.py` adds its neighbours.
"""

from collections.abc import Mapping, Sequence

import torch

from stitch_compiler.ir.expr import Expr, Load, substitute
from stitch_compiler.ir.gemv import PRECISIONS, Gemv, Matrix
from stitch_compiler.ir.graph import Compute, Graph, Matmul, Node, Value, loop, variables
from stitch_compiler.ir.index import ZERO, Index, Size, product
from stitch_compiler.ir.quantised import Encoding, type_name
from stitch_compiler.ir.rows import row_stride
from stitch_compiler.options import Options
from stitch_compiler.passes.narrow_conv import finished
from stitch_compiler.passes.routing import is_fast, suits_gemm
from stitch_compiler.passes.staging import behind_views, pin

MAX_ROWS = 16
MAX_FLOAT32_ROWS = 8
"""With more, a GEMM on packed weights is up to twice as fast."""
MIN_WEIGHTS = 1 << 16
CHUNK_BYTES = 128
"""Of K, which a warp takes at a time."""


def stays_few(rows: Index, graph: Graph) -> bool:
    """If they are few now. A batch mostly stays near the example's, unlike a length."""
    batches = {value.shape[0].atom for value in graph.inputs if value.rank}
    return {atom for atom in rows.atoms() if isinstance(atom, Size)} <= batches


def has_few_rows(rows: Index, graph: Graph) -> bool:
    return 0 < rows.example <= MAX_ROWS and stays_few(rows, graph)


def dense_matrix(element: Load, k: Index, column: Index) -> Matrix | None:
    """The matrix with this element at the loops `k` and `column`, if it can be read as it lies."""
    ks, columns, dtype = variables([k]), variables([column]), element.value.dtype
    count = product(var.extent for var in columns)
    first = substitute(element, dict.fromkeys(ks + columns, ZERO))
    assert isinstance(first, Load)
    if not (product(var.extent for var in ks) * dtype.itemsize).is_multiple_of(CHUNK_BYTES):
        return None
    layout, stride = "NK", row_stride(element, columns, ks)
    if stride is None and count.is_multiple_of(2):
        layout, stride = "KN", row_stride(element, ks, columns, 2 * dtype.itemsize)
    if stride is None:
        return None
    return Matrix(f"Weights{layout}<{type_name(dtype)}>", (first,), (stride,), count, dtype)


def _quantised_matrix(weight: Value, encoding: Encoding) -> Matrix | None:
    firsts, strides = zip(*encoding.parts, strict=True)
    matrix = Matrix(
        encoding.format(weight.dtype), firsts, sum(strides, ()), weight.shape[0], weight.dtype
    )
    return matrix if weight.shape[1].is_multiple_of(encoding.chunk) else None


def matrix_of(call: Matmul, makers: Mapping[Value, Node]) -> Matrix | None:
    if call.b.encoding:
        return _quantised_matrix(call.b, call.b.encoding)
    k, column = loop("k", call.a.shape[-1]), loop("n", call.out.shape[-1])
    element = behind_views(call.right((), k, column), makers)
    pin(element.value)
    return dense_matrix(element, k, column)


def _is_candidate(call: Matmul, graph: Graph, options: Options) -> bool:
    if call.b.encoding:  # any other way would decode all of it first
        return call.a.dtype in PRECISIONS and has_few_rows(product(call.a.shape[:-1]), graph)
    is_fixed = call.b.rank == 2 and call.b.is_constant and call.a.dtype in PRECISIONS
    if call.a.dtype == torch.float32 and is_fast(call, options):
        return False  # until its weights have been rounded to bfloat16
    if product(call.a.shape[:-1]).example > MAX_FLOAT32_ROWS and suits_gemm(call, options):
        return False
    is_large = (call.b.numel.constant or 0) >= MIN_WEIGHTS
    return is_fixed and is_large and has_few_rows(product(call.a.shape[:-1]), graph)


def _gemv(call: Matmul, matrix: Matrix) -> Compute:
    def element(at: Sequence[Index]) -> Expr:
        *row, column = at
        k = loop("k", call.a.shape[-1])
        gemv = Gemv.of(lambda k: call.a[[*row, k]], k, [matrix], (), row, column)
        return finished(call, gemv, at)

    pin(call.a)
    pin(call.out)
    node = Compute.define(call.out, element, call.origins)
    node.whole = True
    return node


def use_gemv(graph: Graph, options: Options) -> None:
    if options.tensor_cores == "never":
        return
    makers = graph.producers()
    calls = (n for n in graph.nodes if isinstance(n, Matmul) and _is_candidate(n, graph, options))
    graph.replace({c: [_gemv(c, matrix)] for c in calls if (matrix := matrix_of(c, makers))})
