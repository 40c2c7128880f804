"""Writes the kernel of a 1x1 and a depthwise convolution. An activation lies between its loops."""

from stitch_compiler.emit.tiled import TILES, Kernel, TiledWriter, loops_of, vector_width
from stitch_compiler.ir.expanded import expanded_of
from stitch_compiler.tuning.gemm_tiles import Tiles, padded


class ExpandedWriter(TiledWriter):
    def write(self) -> Kernel:
        conv = expanded_of(self._node)
        assert conv is not None
        gemm, tile = conv.expansion, conv.tile
        _, pixels, channels = map(loops_of, gemm.position, gemm.extent)
        results, width = loops_of(conv.row, conv.extent[1]), vector_width(channels)
        self._prologue(gemm, padded(gemm.k.example), {"group": [], "row": pixels})
        activation = self._handed(conv.body, gemm, "acc")
        self._take_sums("activation", activation, {"group": [], "row": pixels}, channels, width)
        epilogue = self._handed(self._node.body, conv, "acc")
        self._take_sums("epilogue", epilogue, {"row": results}, channels, tile.width)

        images = (", ".join(self._count([var]) for var in own[-2:]) for own in (pixels, results))
        shape = "{{{}, {{{}}}, {{{}}}}}".format(self._count(results[:-2]), *images)
        operands = (self._tensors[each.right.value] for each in (gemm, conv))
        arguments = [shape, *operands, "prologue", "activation", "epilogue"]
        problem = {"K": gemm.k.example, "CHANNELS": conv.extent[2].example}
        sizes = {"TILE_H": tile.h, "TILE_W": tile.w}
        sizes |= {"STRIP_H": tile.strip_h, "STRIP_W": tile.strip_w}
        sizes |= {"BLOCK_N": tile.block_n, "BLOCKS_PER_SM": tile.blocks_per_sm}
        kind = [f"MmaPrecision::{gemm.precision}", *problem, *map(str, conv.windows), *sizes]
        return Kernel(
            self._run(f"{TILES}::run<{width}, {tile.width}>", arguments),
            f"{TILES}::blocks({shape})",
            Tiles(f"ExpandedDepthwise<{', '.join(kind)}>", problem | sizes),
        )
