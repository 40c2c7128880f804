"""Writes the kernel of a stem. Its main loop reads the image itself, so it has no prologue."""

from stitch_compiler.emit.cpp import C_TYPES
from stitch_compiler.emit.tiled import TILES, Kernel, TiledWriter, loops_of
from stitch_compiler.ir.in_place import VECTOR
from stitch_compiler.ir.stem import StemConv, stem_of
from stitch_compiler.tuning.gemm_tiles import Tiles


class StemWriter(TiledWriter):
    def _sizes(self, stem: StemConv) -> str:
        """A `StemShape`."""
        image, geometry, constant = stem.image.value, stem.geometry, self._axes.constant
        sizes = (
            [self._axes.dim(image, dim) for dim in (2, 3)],
            map(constant, geometry.convolved, ("h_conv", "w_conv")),
            map(constant, geometry.pooled, "hw"),
        )
        pairs = (f"{{{', '.join(size.code.text for size in pair)}}}" for pair in sizes)
        return f"{{{self._axes.dim(image, 0).code.text}, {', '.join(pairs)}}}"

    def write(self, *, launches_next: bool = False) -> Kernel:
        stem = stem_of(self._node)
        assert stem is not None
        image, geometry = stem.image.value, stem.geometry
        width = self._epilogue(stem, {"row": loops_of(stem.row, stem.extent[1])}, VECTOR)
        shape = self._sizes(stem)
        tensors = (self._tensors[x.value] for x in (stem.image, stem.right, stem.scale, stem.shift))
        run = f"{TILES}::run<{width}, /*starts next*/ {str(launches_next).lower()}>"

        problem = {"CHANNELS": image.shape[1].example, "FILTERS": stem.extent[2].example}
        tile = dict(zip(("TILE_H", "TILE_W"), geometry.tile, strict=True))
        tile["BLOCK_N"] = geometry.block_n
        windows = (
            f"/*{name}*/ " + ", ".join(map(str, both))
            for name, both in (("conv", geometry.conv), ("pool", geometry.pool))
        )
        kind = ", ".join([C_TYPES[image.dtype], *problem, *windows, *tile])
        return Kernel(
            self._run(run, [shape, *tensors, "epilogue"]),
            f"{TILES}::blocks({shape})",
            Tiles(f"StemConv<{kind}>", problem | tile),
        )
