"""Keeps the pixel shuffle of a wide stride out of a convolution's epilogue, if it writes planes.

Neighbouring threads of a GEMM have neighbouring rows, which such a shuffle puts a stride apart. So
each sector of the result would be written once for each place in a stride. Instead the GEMM stores
whole planes, and the kernel after it gathers from those along the rows of the result.
"""

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import ImplicitGemm, main_contraction
from stitch_compiler.ir.graph import Compute, loop
from stitch_compiler.ir.index import digits, product, unflatten

MIN_STRIDE = 3
"""For a stride of 2, `lowering/transposed.py` orders the columns so that stores fill sectors."""
MMA_COLUMNS = 16
"""Places that are fewer columns apart than this are stored together."""
MAX_K = 512
"""With a longer K, the main loops of other blocks hide much of the stores' time."""
MIN_ELEMENTS = 1 << 21
"""Of the result, to repay a second launch."""


def scatters_stores(fused: Compute) -> bool:
    """Whether this kernel is better left as two."""
    conv, out = main_contraction(fused.body), fused.out
    if not isinstance(conv, ImplicitGemm) or out.order is None or out.numel.example < MIN_ELEMENTS:
        return False
    offset, columns = out.offset(fused.at), digits(conv.position[2], conv.extent[2]) or []
    return conv.k.example <= MAX_K and any(
        place in fused.at[-1].variables
        and offset.step(place) == 1
        and place.extent.example >= MIN_STRIDE
        and product(var.extent for var in columns[i + 1 :]).example >= MMA_COLUMNS
        for i, place in enumerate(columns)
    )


def join_last_axis(gather: Compute) -> None:
    """Make it one loop again, so that neighbouring threads store neighbouring elements."""
    width = gather.out.shape[-1]
    parts = digits(gather.at[-1], width) or []
    if len(parts) > 1 and not expr.reductions(gather.body):
        whole = loop(parts[0].name, width)
        values = dict(zip(parts, unflatten(whole, [var.extent for var in parts]), strict=True))
        gather.at, gather.body = (*gather.at[:-1], whole), expr.substitute(gather.body, values)
