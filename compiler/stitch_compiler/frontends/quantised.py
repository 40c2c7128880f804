"""What a captured graph does with quantised tensors, in terms that lowering and the Verifier share.

PyTorch's quantised matmuls are each written out as "decode the codes, then a matmul". So the
compiler has one form to recognise, and the Verifier one that it can run in float64.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from stitch_compiler.errors import require
from stitch_compiler.frontends.origins import is_random, moves_only
from stitch_compiler.ir.quantised import EIGHT_BITS

aten = torch.ops.aten
_CASTS = (aten._to_copy, aten.to, aten.type_as)
_CLAMPS = (aten.clamp, aten.clip, aten.clamp_min, aten.clamp_max)
_BETWEEN = (*_CLAMPS, aten.add, aten.rsub, aten.view)
_MATMULS = (
    *(aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.einsum),
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten._scaled_mm, aten._int_mm),
)


def _scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    require(out_dtype is not None and out_dtype.itemsize > 1, "its result is FP8")
    is_by_row = scale_a.shape[1:] in ((), (1,)) and scale_b.shape[:-1] in ((), (1,))
    require(is_by_row, "it is scaled by blocks, and not by tensor or by row")
    x, weight = (
        (codes.to(scale.dtype) * scale).to(out_dtype)
        for codes, scale in ((a, scale_a.reshape(-1, 1)), (b, scale_b))
    )
    return x @ weight if bias is None else x @ weight + bias


def _int8_mm(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return x @ (codes.to(x.dtype) * scales[:, None]).t()


def _int4_mm(x: torch.Tensor, words: torch.Tensor, group: int, terms: torch.Tensor) -> torch.Tensor:
    """Lane 4 n + q of a tile has codes 8 i + 2 q + h of every 32 of row n, in nibble i + 4 h."""
    require(words.ndim == 4 and words.shape[2] == 32, "its codes are not in NVIDIA's tiles")
    i, h = (torch.arange(count, dtype=torch.int32, device=x.device) for count in (4, 2))
    lanes = words.unflatten(2, (8, 4)).permute(0, 2, 1, 4, 3)[..., None, :, None]
    codes = (lanes >> 4 * i[:, None, None] + 16 * h) & 15
    scales, offsets = terms.transpose(0, 1).split(1, -1)
    weight: torch.Tensor = (codes.reshape(*scales.shape[:2], group) - 8).to(
        x.dtype
    ) * scales + offsets
    return x @ weight.flatten(1).t()


FORMULAS: dict[object, Callable[..., torch.Tensor]] = {
    aten._scaled_mm.default: _scaled_mm,
    aten._weight_int8pack_mm.default: _int8_mm,
    aten._weight_int4pack_mm.default: _int4_mm,
}


def accumulates_fast(node: fx.Node) -> bool:
    is_given = node.kwargs.get("use_fast_accum") or any(node.args[7:8])
    return node.target is aten._scaled_mm.default and bool(is_given)


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _dtype(node: fx.Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def merge_repeats(graph: fx.Graph) -> None:
    """In a quantised model, sibling layers each reshape and quantise the tensor that they share."""
    if not any(_dtype(node) in EIGHT_BITS or node.target in FORMULAS for node in graph.nodes):
        return
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        op = node.target
        is_pure = isinstance(op, OpOverload) and not (is_random(op) or op._schema.is_mutable)
        is_size = node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt)
        if (is_pure or is_size) and all(user.op != "output" for user in node.users):
            parents = [path for path, _ in node.meta.get("nn_module_stack", {}).values()][:-1]
            key = repr((op, node.args, node.kwargs, is_size or parents))
            if (earlier := first.setdefault(key, node)) is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _rounding_from(start: fx.Node) -> list[fx.Node]:
    """The operators that make 8-bit codes from here on: a round, a zero point, a clamp, a cast.

    On some CPUs torchao then shifts the codes to unsigned ones, which is a second zero point.
    """
    if _packet(start) in _CASTS:
        source = _dtype(start.all_input_nodes[0])
        is_float8 = _dtype(start) in EIGHT_BITS and _dtype(start).is_floating_point
        return [start] if is_float8 and source.is_floating_point and source.itemsize > 1 else []
    if start.target is not aten.round.default:
        return []
    chain, found = [start], []
    while len(users := [user for user in chain[-1].users if _dtype(user)]) == 1:
        chain += users
        is_cast, dtype = _packet(chain[-1]) in _CASTS, _dtype(chain[-1])
        if is_cast and dtype in EIGHT_BITS:
            found = chain[:]
        elif not (is_cast and dtype == torch.int32) and _packet(chain[-1]) not in _BETWEEN:
            break
        if len(chain) == 2 and _packet(chain[-1]) in _CLAMPS and chain[-1].args[-1] in (127, 255):
            found = chain[:]
    return found


def _stays_a_number(codes: fx.Node) -> bool:
    """Whether it is only multiplied or made a float again, and not packed, stored or returned."""
    if _dtype(codes).is_floating_point and _dtype(codes).itemsize > 1:
        return True
    for user in codes.users:
        op = user.target
        if not isinstance(op, OpOverload):
            return False
        if _dtype(user) is None or _packet(user) in _MATMULS:
            continue
        is_arithmetic = torch.Tag.pointwise in op.tags and _dtype(user).is_floating_point
        is_moved = moves_only(op) and _packet(user) is not aten.copy and _stays_a_number(user)
        if not (is_arithmetic or is_moved):
            return False
    return True


def activation_roundings(graph: fx.Graph, inputs: set[fx.Node]) -> list[list[fx.Node]]:
    """Each place where what depends on `inputs` is rounded to 8-bit codes for a later matmul."""
    varying, before_matmul = set(inputs), set[fx.Node]()
    for node in graph.nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    for node in reversed(graph.nodes):
        if node in before_matmul or _packet(node) in _MATMULS:
            before_matmul.update(node.all_input_nodes)
    chains = (_rounding_from(node) for node in graph.nodes if node in varying)
    return [c for c in chains if c and c[-1] in before_matmul and _stays_a_number(c[-1])]
