"""Chooses between `TmaGemm` and the library for each GEMM, and then the former's tiles."""

from collections.abc import Sequence
from dataclasses import replace

from stitch_compiler.ir import expr
from stitch_compiler.ir.choices import Candidate
from stitch_compiler.ir.expr import Expr, Load
from stitch_compiler.ir.graph import Compute, Graph, LibraryCall, Matmul, Node, Value
from stitch_compiler.ir.index import ONE
from stitch_compiler.ir.tma_gemm import Stage, Tile, TmaConv, TmaGemm, gemm_of, with_gemm
from stitch_compiler.options import Options
from stitch_compiler.tuning import tma_tiles
from stitch_compiler.tuning.choices import choose
from stitch_compiler.tuning.tma_tiles import Problem

LIBRARY = "library"
MAX_TIMED_TILES = 3


def epilogue_loads(body: Expr) -> list[Load]:
    parts = expr.nodes(body, lambda part: not isinstance(part, TmaGemm))
    return [part for part in parts if isinstance(part, Load)]


def bytes_of(values: Sequence[Value]) -> int:
    return sum(value.numel.example * value.dtype.itemsize for value in set(values))


def _problem(node: Compute, gemm: TmaGemm) -> Problem:
    touched = [load.value for load in epilogue_loads(node.body)]
    touched += (x for stage in gemm.stages for x in stage.tensors if x.numel == node.out.numel)
    rotation, rows = gemm.stage("rotate_heads"), gemm.extent[1].example
    return Problem(
        rows,
        tuple(weight.shape[0].example for weight in gemm.weights),
        gemm.k.example * gemm.left.dtype.itemsize,
        is_gated=gemm.half is not None,
        instructions=tma_tiles.instructions(node.body, gemm.stages),
        row_bytes=bytes_of([*touched, node.out]) // rows,
        head=int(rotation.template[0]) if rotation else 1,
        loop=gemm.loop,
        x_bytes=bytes_of(gemm.images) // rows
        if isinstance(gemm, TmaConv) and gemm.windows
        else None,
        reads_rows=any(value.numel == node.out.numel for value in touched),
    )


def _library_time(node: Node) -> float:
    if not isinstance(node, LibraryCall):
        return tma_tiles.elementwise_time(bytes_of([*node.reads, *node.writes]))
    n = node.out.shape[node.channel_dim].example
    k_bytes = node.b.numel.example // n * node.a.dtype.itemsize
    time = tma_tiles.library_time(node.out.numel.example // n, n, k_bytes, bool(node.residual))
    has_clamp_kernel = node.clamp not in (None, (0, float("inf")))
    time += 0 if isinstance(node, Matmul) else tma_tiles.CUDNN_DELAY
    return time + tma_tiles.elementwise_time(2 * bytes_of([node.out])) * has_clamp_kernel


def _candidates(node: Compute, problem: Problem, sms: int) -> dict[str, Candidate]:
    return {
        str(tile): Candidate(
            [replace(node, body=with_gemm(node, tiles=(tile,)))],
            tma_tiles.unseen_time(problem, tile, sms),
        )
        for tile in tma_tiles.ranked(problem, sms)[:MAX_TIMED_TILES]
    }


def _operation(gemm: TmaGemm) -> str:
    if not isinstance(gemm, TmaConv):
        return "GEMM"
    shapes = ("x".join(str(size.example) for size in image.shape) for image in gemm.images)
    return " ".join([f"convolution of {'+'.join(shapes)}", *map(str, dict.fromkeys(gemm.windows))])


def prefers_tma(
    graph: Graph, options: Options, node: Compute, library: Sequence[Node], norms: float
) -> str | None:
    """The key of the choice, if `node` is faster than what it would replace.

    `norms` is how much of a norm's kernel the library would cost besides.
    """
    gemm, sms = gemm_of(node), options.hopper_sms
    assert gemm and sms
    problem = _problem(node, gemm)
    tiles = tma_tiles.ranked(problem, sms)
    if gemm.loop:  # the library would need the operands decoded first
        formats = {w.encoding.format(w.dtype) for w in gemm.weights if w.encoding}
        key = " ".join([gemm.loop, *formats, f"GEMM {problem}"])
        time = tma_tiles.tma_time(problem, tiles[0], sms)
        choose(graph, options, key, _candidates(node, problem, sms), str(tiles[0]), time)
        return key
    # A norm is folded only if the GEMMs on both sides of it are generated.
    norm_bytes = 2 * min(bytes_of([node.out]), bytes_of([gemm.left]))
    penalty = tma_tiles.elementwise_time(norm_bytes) * norms
    if len(library) > 1 and isinstance(library[-1], Matmul):  # whose results become views
        library = [replace(n, out=replace(n.out)) for n in library if isinstance(n, Matmul)]
    own, other = tma_tiles.tma_time(problem, tiles[0], sms), sum(map(_library_time, library))
    default = str(tiles[0]) if own < other + penalty else LIBRARY
    key = f"{gemm.precision} {_operation(gemm)} {problem}"
    candidates = _candidates(node, problem, sms) | {LIBRARY: Candidate(library, penalty)}
    chosen = choose(graph, options, key, candidates, default, min(own, other))
    return None if options.winners.get(key, chosen) == LIBRARY else key


def charge_library(graph: Graph, gemm: TmaGemm, value: Value) -> None:
    """With the library, a kernel would have to read this tensor, which the GEMM now spares."""
    candidates = graph.choices[gemm.choice].candidates
    penalty = tma_tiles.elementwise_time(bytes_of([value]))
    candidates[LIBRARY] = replace(candidates[LIBRARY], penalty=penalty)


def _prefetches(node: Compute, gemm: TmaGemm) -> list[Stage]:
    """Of the tensors that the epilogue reads with one value for each column."""
    loads = (x for x in epilogue_loads(node.body) if x.value.offset(x.at) == gemm.column)
    fitting = (x.value for x in loads if x.value.numel == gemm.extent[2] and gemm.half is None)
    return [Stage("prefetch_columns", (value,)) for value in dict.fromkeys(fitting)]


def choose_tiles(graph: Graph, options: Options) -> None:
    """Layers that share a key may differ in the norms folded into them. The costliest is timed."""
    found = [(n, gemm) for n in graph.nodes if (gemm := gemm_of(n)) and isinstance(n, Compute)]
    problems = {node: _problem(node, gemm) for node, gemm in found}
    defaults: dict[str, Tile] = {}
    for node, gemm in sorted(found, key=lambda pair: -problems[pair[0]].instructions):
        assert options.hopper_sms
        problem, choice = problems[node], graph.choices[gemm.choice]
        node.body = with_gemm(node, stages=(*gemm.stages, *_prefetches(node, gemm)))
        tiles = tma_tiles.ranked(problem, options.hopper_sms)
        if gemm.choice not in defaults:
            defaults[gemm.choice], choice.default = tiles[0], str(tiles[0])
            library = {name: each for name, each in choice.candidates.items() if name == LIBRARY}
            choice.candidates = _candidates(node, problem, options.hopper_sms) | library
        wanted = options.winners.get(gemm.choice, choice.default)
        tile = next((each for each in tiles if str(each) == wanted), tiles[0])
        rows, least = gemm.extent[1], gemm.extent[1].replace(lambda _: ONE).example
        for_all = tma_tiles.for_any_rows(problem, tile, least, options.hopper_sms)
        node.body = with_gemm(node, tiles=(tile,) if rows.constant else for_all)
