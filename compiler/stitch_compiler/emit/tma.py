"""Writes Hopper's TMA kernels. Their launchers hand the operands over, so they have no prologue."""

from collections.abc import Sequence

import torch

from stitch_compiler.emit import cpp
from stitch_compiler.emit.tiled import TILES, Counters, Kernel, TiledWriter, loops_of
from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Contraction, contractions
from stitch_compiler.ir.in_place import VECTOR, InPlace, TmaAttention, TmaGemm
from stitch_compiler.tuning.gemm_tiles import Tiles, padded


def _braces(items: Sequence[str]) -> str:
    return f"{{{', '.join(items)}}}"


class TmaWriter(TiledWriter):
    def _vector_epilogue(self, results: dict[str, Contraction], counters: Counters) -> None:
        """`results` are its parameters, which all have the same position."""
        body, column = self._node.body, f"col{VECTOR}"
        for name, gemm in results.items():
            body = self._handed(body, gemm, name)
        parameters = [f"int64_t {name}" for name in counters]
        parameters += [f"int {column}", *(f"Vec<float, {VECTOR}> {name}" for name in results)]
        columns = loops_of(gemm.position[2], gemm.extent[2])
        self._lambda("epilogue", ", ".join(parameters), body, {**counters, column: columns}, VECTOR)

    def _tma_gemm(self, gemms: Sequence[TmaGemm]) -> Kernel:
        main, is_gated = gemms[0], len(gemms) == 2
        results = zip(("gate", "up") if is_gated else ("acc",), gemms, strict=True)
        self._vector_epilogue(dict(results), {"row": loops_of(main.row, main.extent[1])})
        projections = [
            _braces([self._tensors[tensor] for tensor in projection.tensors])
            for gemm in gemms
            for projection in gemm.projections
        ]
        arguments = [main.precision, "BLOCK_M", "BLOCK_N"]
        arguments += [str(len(projections))] * (len(projections) > 1)
        arguments += ["Projections::gated"] * is_gated
        sizes = dict(zip(("BLOCK_M", "BLOCK_N"), main.tile, strict=True))
        return Kernel(
            self._run(f"{TILES}::run", ["operands", "epilogue"]),
            tiles=Tiles(f"TmaGemm<{', '.join(arguments)}>", sizes),
            operands=(self._tensors[main.left], _braces(projections)),
        )

    def _tma_attention(self, attention: TmaAttention) -> Kernel:
        groups, rows, _ = map(loops_of, attention.position, attention.extent)
        counters, logits = {"group": groups, "row": rows}, attention.logits
        assert isinstance(logits, InPlace)
        self._key_count("keys_seen", attention.visible_keys, attention, counters)
        self._key_count("plain_keys", attention.plain_keys, attention, counters)
        self._lines.append(
            "  // For plain keys, `run` applies its own scale, and does not call this."
        )
        key_width = 2 if attention.over[-1].extent.is_multiple_of(2) else 1
        self._score(attention, counters, key_width)
        self._vector_epilogue({"acc": attention}, counters)

        scale = cpp.literal(attention.scale, torch.float32).text
        arguments = ["operands", scale, "keys_seen", "plain_keys", "score", "epilogue"]
        sizes = {"QK_DIM": padded(logits.k.example), "V_DIM": padded(attention.extent[2].example)}
        sizes |= zip(("BLOCK_M", "BLOCK_N"), attention.tile, strict=True)
        kind = [attention.precision, f"Weights::{attention.weights}", *sizes]
        kind += ["Mask::skips_tiles"] * (attention.visible_keys is not expr.number(attention.k))
        operands = (logits.left, logits.right.value, attention.right.value)
        return Kernel(
            self._run(f"{TILES}::run<{key_width}>", arguments),
            tiles=Tiles(f"TmaAttention<{', '.join(kind)}>", sizes),
            operands=tuple(self._tensors[value] for value in operands),
        )

    def write(self) -> Kernel:
        found = contractions(self._node.body)
        if isinstance(found[-1], TmaAttention):
            return self._tma_attention(found[-1])
        return self._tma_gemm([gemm for gemm in found if isinstance(gemm, TmaGemm)])
