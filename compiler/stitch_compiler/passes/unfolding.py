"""Makes a convolution with many filters a matmul of its patches, where TMA cannot gather those.

These are the stems of transformers: patch embeddings, and 1-D convolutions over audio. Writing the
patches out costs little beside so many filters, and `TmaGemm` then takes in the activation.
"""

from collections.abc import Sequence
from dataclasses import replace

from stitch_compiler.ir.expr import Expr
from stitch_compiler.ir.graph import Compute, Conv, Graph, Matmul, Node, Value, contiguous
from stitch_compiler.ir.in_place import VECTOR
from stitch_compiler.ir.index import ZERO, Index, product, unflatten
from stitch_compiler.options import Options
from stitch_compiler.passes.narrow_conv import finished
from stitch_compiler.passes.tma_conv import fits_tma

MIN_FILTERS, MIN_K = 384, 128
MAX_GROWTH = 3
"""How much larger than the result the patches may be."""


def _gains(conv: Conv) -> bool:
    if conv.groups != 1 or conv.a.dtype.itemsize != 2 or not conv.b.is_constant or fits_tma(conv):
        return False
    filters, k = conv.b.shape[0].example, product(conv.b.shape[1:]).example
    has_vectors = filters % VECTOR == 0 and k % VECTOR == 0
    return has_vectors and filters >= MIN_FILTERS and MIN_K <= k <= MAX_GROWTH * filters


def _unfolded(conv: Conv) -> list[Node]:
    name, (filters, channels, *taps) = conv.origins[0].name, conv.b.shape
    rows, k = (conv.out.shape[0], *conv.out.shape[2:]), product([channels, *taps])

    def source(position: Index) -> list[Index]:
        """The channel and the taps. Channels are innermost if they make whole vectors."""
        if not channels.is_multiple_of(VECTOR):
            return [*unflatten(position, [channels, *taps])]
        *offsets, channel = unflatten(position, [*taps, channels])
        return [channel, *offsets]

    def patch(at: Sequence[Index]) -> Expr:
        channel, *offsets = source(at[-1])
        return conv.sample([at[0], ZERO, *at[1:-1]], channel, offsets)

    def result(at: Sequence[Index]) -> Expr:
        return finished(replace(conv, bias=None), out[[at[0], *at[2:], at[1]]], at)

    weights = Value(f"{name}:matrix", (filters, k), conv.b.dtype, "prepared", contiguous(2))
    patches = Value(f"{name}:patches", (*rows, k), conv.a.dtype, order=contiguous(len(rows) + 1))
    out = Value(f"{name}:matmul", (*rows, filters), conv.out.dtype)
    return [
        Compute.define(weights, lambda at: conv.b[[at[0], *source(at[1])]], ()),
        Compute.define(patches, patch, ()),
        Matmul(
            a=patches, b=weights, out=out, origins=conv.origins, bias=conv.bias, transposed=True
        ),
        Compute.define(conv.out, result, conv.origins),
    ]


def unfold_convolutions(graph: Graph, options: Options) -> None:
    if not options.hopper_sms or options.tensor_cores != "where faster":
        return
    found = [node for node in graph.nodes if isinstance(node, Conv) and _gains(node)]
    makers = graph.producers()
    for conv in found:
        maker, overlaps = makers.get(conv.a), conv.b.shape[-1].example > conv.stride[-1]
        if overlaps and isinstance(maker, Compute) and not maker.is_load:
            maker.whole = True  # or it would be worked out again for each tap
    graph.replace({conv: _unfolded(conv) for conv in found})
