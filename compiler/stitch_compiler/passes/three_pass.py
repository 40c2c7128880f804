"""Has TF32 convolutions keep float32's accuracy at small batches. See `conv/three_pass.cuh`."""

from dataclasses import replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import DirectConv, ImplicitGemm, Pack, main_contraction
from stitch_compiler.ir.graph import Compute, Graph
from stitch_compiler.ir.index import product
from stitch_compiler.options import Options
from stitch_compiler.passes.packing import count_lines
from stitch_compiler.passes.precision import tf32_from


def add_three_passes(graph: Graph, options: Options) -> None:
    producers = graph.producers()
    for node in (node for node in graph.nodes if isinstance(node, Compute)):
        conv = main_contraction(node.body)
        if not (isinstance(conv, DirectConv | ImplicitGemm) and conv.needs_tf32):
            continue
        if not (least := tf32_from(node.out, options)):
            continue
        node.body = expr.swap(node.body, conv, replace(conv, tf32_from=least))
        packing = producers[conv.right.value]
        assert isinstance(packing, Compute) and isinstance(packing.body, Pack)
        if not (pack := packing.body).has_three_passes:
            packing.body = replace(pack, has_three_passes=True)
            groups, lines, *rest = packing.out.shape
            k = product(var.extent for var in pack.over)
            packing.out.shape = (groups, lines + count_lines(k, pack.precision, passes=3), *rest)
