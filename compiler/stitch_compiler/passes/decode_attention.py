"""Gives an attention of a few queries, as in decoding, a kernel that reads K and V once.

It looks through the views that repeat a head of K and V, so the queries that share one are the rows
of one group. `decode_fusion.py` adds the kernel's neighbours.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.decode_attention import DecodeAttention
from stitch_compiler.ir.expr import Load
from stitch_compiler.ir.gemv import PRECISIONS
from stitch_compiler.ir.graph import Compute, Graph, Matmul, Node, Value, loop, variables
from stitch_compiler.ir.in_place import VECTOR, InPlace
from stitch_compiler.ir.index import Index, Var, flatten, product
from stitch_compiler.ir.rows import row_stride
from stitch_compiler.options import Options
from stitch_compiler.passes.attention import MIN_ROWS, Pattern, patterns
from stitch_compiler.passes.fusion import split_axes
from stitch_compiler.passes.staging import behind_views, pin

MIN_HEAD, MAX_HEAD_BYTES = 32, 512
MIN_KEYS = 64
"""With fewer, most of a block's warps would have none. A run-time count may well grow."""


def _suits(first: Matmul, second: Matmul) -> bool:
    dtype, keys = first.a.dtype, second.a.shape[-1]
    heads = (first.a.shape[-1].constant or 0, second.out.shape[-1].constant or 0)
    fits = all(MIN_HEAD <= n <= MAX_HEAD_BYTES // dtype.itemsize and n % VECTOR == 0 for n in heads)
    is_few = (second.out.shape[-2].constant or MIN_ROWS) < MIN_ROWS
    is_long = keys.constant is None or keys.constant >= MIN_KEYS
    return fits and is_few and is_long and dtype in PRECISIONS and dtype == second.b.dtype


def _flat(loops: Sequence[Var]) -> tuple[Index, Index]:
    """The loops as one, and its length."""
    sizes = [var.extent for var in loops]
    return flatten([*map(Index.of, loops)], sizes), product(sizes)


def _is_readable(load: Load, key: Index, column: Index) -> bool:
    """As it lies, or as it will if that is still to be chosen."""
    planned = replace(load.value)
    pin(planned)
    stride = row_stride(replace(load, value=planned), variables([key]), variables([column]))
    return stride is not None


def _kernel(found: Pattern, makers: Mapping[Value, Node]) -> Compute | None:
    node, key, logit = found.node, found.key, found.logit
    d, column = loop("d", found.first.a.shape[-1]), node.at[-1]
    k = behind_views(found.first.right(logit.at[:-2], d, key), makers)
    v = behind_views(found.second.right(node.at[:-2], key, column), makers)
    if not (_is_readable(k, key, d) and _is_readable(v, key, column)):
        return None
    # Splitting a head into that of K and V and its repeat changes the loops of all four.
    parts = (found.first.a[[*logit.at[:-1], d]], k, v, logit, found.score)
    node.body, node.whole = expr.Op("parts", parts, torch.float32), True
    split_axes(node)
    q, key_element, value_element, logit_element, score = node.body.children
    assert isinstance(key_element, Load) and isinstance(value_element, Load)
    shared = key_element.variables | value_element.variables
    groups = [var for var in variables(node.at[:-1]) if var in shared or not var.extent.constant]
    rows = [var for var in variables(node.at[:-1]) if var not in groups]
    (group, group_count), (row, row_count) = _flat(groups), _flat(rows)
    (keys,), (depth,) = variables([key]), variables([d])
    logits = InPlace(
        "sum",
        (depth,),
        q,
        window=False,
        dtype=torch.float32,
        right=key_element,
        row=row,
        extent=(group_count, row_count, keys.extent),
        precision=PRECISIONS[k.value.dtype],
        group=group,
        column=key,
    )
    node.body = DecodeAttention(
        "sum",
        (keys,),
        expr.swap(score, logit_element, logits),
        window=False,
        dtype=torch.float32,
        right=value_element,
        row=row,
        extent=(group_count, row_count, node.out.shape[-1]),
        precision=logits.precision,
        group=group,
        column=node.at[-1],
        weights=found.weights,
        visible_keys=expr.number(keys.extent),
    )
    pin(k.value)
    pin(v.value)
    return node


def use_decode_attention(graph: Graph, options: Options) -> None:
    if options.tensor_cores == "never":
        return
    makers = graph.producers()
    found = (each for each in patterns(graph, _suits) if each.weights != "scores")
    graph.replace({each.second: [node] for each in found if (node := _kernel(each, makers))})
