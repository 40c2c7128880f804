"""How `TmaGemm` reads a matmul whose weights are quantised: as FP8, or decoded on their way.

Scales that hold for a whole row of an operand are left to the epilogue.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from stitch_compiler.ir.builders import joined, per_column
from stitch_compiler.ir.graph import Compute, Graph, Matmul, Value, contiguous, dense_strides
from stitch_compiler.ir.in_place import VECTOR, strided_view
from stitch_compiler.ir.index import Index, total
from stitch_compiler.ir.quantised import Strided
from stitch_compiler.ir.tma_gemm import MainLoop, Stage


def _is_scaled_by_row(operand: Value) -> bool:
    encoding = operand.encoding
    return bool(encoding and len(encoding.terms) == 1 and encoding.group == operand.shape[-1])


def _is_float8(operand: Value) -> bool:
    encoding = operand.encoding
    if not (encoding and operand.shape[-1].is_multiple_of(16)):
        return False
    is_e4m3 = encoding.codes.place.dtype == torch.float8_e4m3fn
    return is_e4m3 and (not encoding.terms or _is_scaled_by_row(operand))


def main_loop(call: Matmul) -> MainLoop | None:
    """None if the kernel needs this matmul's operands decoded first."""
    weights = call.b.encoding
    if not (weights and call.b.shape[0].is_multiple_of(VECTOR)):
        return None
    if _is_float8(call.a) and _is_float8(call.b):
        return "FP8" if call.accumulates_fast else "Promoting"
    is_whole_chunks = call.b.shape[1].is_multiple_of(weights.chunk)
    return "Decoding" if is_whole_chunks and call.a.dtype.itemsize == 2 else None


def _view(of: Value, hint: str, part: Strided, axes: Sequence[tuple[Index, Index]]) -> Value:
    base = part.first.value
    if [*zip(base.shape, base.strides, strict=True)] == [*axes]:
        return base
    return strided_view(f"{of.name}_{hint}", base, axes, base.offset(part.first.at))


def codes_of(operand: Value) -> Value:
    assert operand.encoding
    place, (*rows, length) = operand.encoding.codes.place, operand.shape
    steps = (step * place.strides[0] for step in dense_strides(tuple(rows), contiguous(len(rows))))
    return _view(operand, "codes", place, [*zip(rows, steps, strict=True), (length, Index.of(1))])


def _row_scales(operand: Value) -> Value:
    assert operand.encoding
    (term,) = operand.encoding.terms
    return _view(operand, "scales", term, [(operand.numel // operand.shape[-1], term.strides[0])])


def weight_of(call: Matmul, loop: MainLoop) -> Value:
    """For `Decoding`, it lies nowhere, and only its encoding counts."""
    if loop != "Decoding":
        return codes_of(call.b)
    assert call.b.encoding
    terms = () if _is_scaled_by_row(call.b) else call.b.encoding.terms
    return replace(call.b, encoding=replace(call.b.encoding, terms=terms))


def family(call: Matmul) -> object:
    """Equal for matmuls that one kernel can compute."""
    return call.b.encoding and (main_loop(call), call.b.encoding.format(call.b.dtype))


def scaling(calls: Sequence[Matmul], loop: MainLoop) -> tuple[list[Stage], list[Compute]]:
    """The stages that apply the scales, and what is prepared for them."""
    x, stages, prepared = calls[0].a, list[Stage](), list[Compute]()
    if loop != "Decoding" and x.encoding and x.encoding.terms:
        (term,) = x.encoding.terms
        start = term.first.value.offset(term.first.at)
        scales = term.first.value if start == 0 else _row_scales(x)
        by_row = Stage("scale_rows", (scales, term.strides[0]))
        stages.append(Stage("scale_values", (scales,)) if term.strides[0] == 0 else by_row)
    if _is_scaled_by_row(calls[0].b):
        parts, origin = [_row_scales(call.b) for call in calls], calls[0].origins[0]
        element = partial(joined, parts, 0, dtype=torch.float32)
        columns = total(part.shape[0] for part in parts)
        made = per_column(f"{origin.name}:column_scales", columns, torch.float32, element, [origin])
        stages.append(Stage("scale_columns", (made.out,)))
        prepared.append(made)
    return stages, prepared


def remove_unread_decoders(graph: Graph) -> None:
    users = graph.users()
    decoders = (node for node in graph.nodes if isinstance(node, Compute) and node.out.encoding)
    graph.replace({node: [] for node in decoders if not users[node.out]})
