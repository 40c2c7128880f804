"""Writes each kernel beside its launcher, once for all the steps that share it."""

import re
from dataclasses import dataclass, field

from stitch_compiler.emit import cpp
from stitch_compiler.emit.cpp import C_TYPES, Indices, Names
from stitch_compiler.emit.generalising import generalised
from stitch_compiler.emit.kernel import KernelWriter
from stitch_compiler.emit.scan import ScanWriter
from stitch_compiler.emit.tiled import TILES, WORDS, Kernel, TiledWriter
from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Attention, Contraction, Pack, main_contraction
from stitch_compiler.ir.expr import Op
from stitch_compiler.ir.graph import Compute, Value
from stitch_compiler.ir.index import Index, Size
from stitch_compiler.scheduling import schedule

_KERNEL_WORDS = (
    "thread",
    "row",
    "threads",
    "result",
    "load",
    "store",
    "splat",
    "thread_index",
    "first",
    "so_far",
    "grid",
    "bytes",
)


@dataclass
class Launcher:
    name: str
    kernel: str
    launcher: str
    steps: list[str] = field(default_factory=list)


def operators(node: Compute) -> list[str]:
    """What the node does, in PyTorch's words."""
    working = [origin.operator for origin in node.origins if not origin.moves_only]
    return list(dict.fromkeys(working)) or ["copy"]


def _parameter_hint(value: Value, position: int) -> str:
    if value.is_constant:
        last = value.name.partition("@")[0].replace(":", ".").rpartition(".")[2]
        last = re.sub(r"(_l?)?\d+", "", last)  # so that layers differ in no more than they must
        return {"": "constant", "part": "constant", "visible_keys": "visible"}.get(last, last)
    if value.is_helper:
        return "visible" if value.hint == "visible_keys" else value.hint
    return "xyz"[position] if position < 3 else f"x{position}"


def _sizes(node: Compute) -> list[Size]:
    """All that the kernel could need."""
    loops = [*node.axes, *(var for r in expr.reductions(node.body) for var in r.over)]
    indices = [index for part in expr.nodes(node.body) for index in part.indices]
    indices += (index for v in (*node.reads, node.out) for index in (*v.shape, *v.strides))
    atoms = (a for index in (*indices, *(var.extent for var in loops)) for a in index.atoms())
    return sorted({atom for atom in atoms if isinstance(atom, Size)}, key=lambda size: size.name)


def _write(
    node: Compute, tensors: dict[Value, str], sizes: dict[Size, str], names: Names
) -> Kernel:
    if is_tiled(node):
        return TiledWriter(node, tensors, sizes, names).write()
    plan = schedule(node)
    per_block = f", block_size / {plan.group_size}" if plan.group_size > 1 else ""
    blocks = f"blocks_for({Indices(sizes).code(plan.row_count).text}{per_block})"
    writer = ScanWriter if plan.scan else KernelWriter
    return Kernel(writer(plan, tensors, sizes, names).write(), blocks)


def is_tiled(node: Compute) -> bool:
    return any(isinstance(part, Contraction | Pack) for part in expr.nodes(node.body))


def _size_source(size: Size, tensors: dict[Value, str]) -> str:
    for value, name in reversed(tensors.items()):
        if Index.of(size) in value.shape:
            return f"{name}.size({value.shape.index(Index.of(size))})"
    return f"at.size({cpp.string(size.name)})"


class Launchers:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._by_text: dict[tuple[str, ...], Launcher] = {}

    def all(self) -> list[Launcher]:
        return list(self._by_text.values())

    def for_node(self, given: Compute, step: str) -> tuple[str, list[Value]]:
        """The launcher's name, and the tensors to pass it."""
        node, actual = generalised(given)
        called = {part.name for part in expr.nodes(node.body) if isinstance(part, Op)}
        names = Names([*_KERNEL_WORDS, *called, *WORDS * is_tiled(node)])
        sizes = {size: names.new(size.name) for size in _sizes(node)}
        changing = [value for value in node.reads if not value.is_constant]
        out = names.new("out")
        tensors = {
            value: names.new(
                _parameter_hint(value, changing.index(value) if value in changing else 0)
            )
            for value in node.reads
        } | {node.out: out}

        kernel = _write(node, tensors, sizes, names)
        words = set(re.findall(r"\w+", "\n".join([*kernel.body, kernel.blocks])))
        sizes = {size: name for size, name in sizes.items() if name in words}
        setup = [
            f"  const int64_t {name} = {_size_source(s, tensors)};" for s, name in sizes.items()
        ]
        kinds = (f"{C_TYPES[value.dtype]} {name}" for value, name in tensors.items())
        key = (*kinds, *kernel.body, *setup, kernel.blocks, kernel.tiles or "")
        if key not in self._by_text:
            name = self._names.new(f"launch_{_job(given)}")
            self._by_text[key] = _launcher(name, kernel, tensors, list(sizes.values()), setup)
        self._by_text[key].steps.append(step)
        return self._by_text[key].name, [actual[value] for value in tensors]


def _job(node: Compute) -> str:
    if node.out.is_constant:
        return f"prepare_{_parameter_hint(node.out, 0)}"
    if isinstance(node.body, Pack):
        return f"pack_{node.out.hint}"
    if isinstance(main_contraction(node.body), Attention):
        return "attention"
    return "_".join(operators(node)[:3])


def _launcher(
    name: str, kernel: Kernel, tensors: dict[Value, str], sizes: list[str], setup: list[str]
) -> Launcher:
    """The last of the tensors is the one that is written."""
    job, out = name.removeprefix("launch_"), list(tensors)[-1]
    pointers = [
        f"{'' if value is out else 'const '}{C_TYPES[value.dtype]}* __restrict__ {tensor}"
        for value, tensor in tensors.items()
    ]
    views = [
        f"{'Out' if value is out else 'In'}<{C_TYPES[value.dtype]}> {tensor}"
        for value, tensor in tensors.items()
    ]
    parameters = [*pointers, *(f"int64_t {size}" for size in sizes)]
    device = [cpp.call(f"__global__ void {job}_kernel", parameters, " {"), *kernel.body, "}"]
    shape = f"{kernel.blocks}, block_size, 0"
    if kernel.tiles:
        bounds = f"__launch_bounds__({TILES}::threads, {TILES}::blocks_per_sm)"
        device = [f"using {TILES} = {kernel.tiles};", "", bounds, *device]
        setup = [
            *setup,
            f"  const unsigned grid = {kernel.blocks};",
            f"  const int bytes = allow_shared({job}_kernel, {TILES}::shared_bytes);",
        ]
        shape = f"grid, {TILES}::threads, bytes"
    start = f"{job}_kernel<<<{shape}, at.stream>>>".replace(TILES, f"{job}_tiles")
    arguments = [*(f"{tensor}.data" for tensor in tensors.values()), *sizes]
    host = [
        cpp.call(f"void {name}", ["const Launch& at", *views], " {"),
        *setup,
        cpp.call(start, arguments, ";", "  "),
        "}",
    ]
    texts = ["\n".join(lines).replace(TILES, f"{job}_tiles") for lines in (device, host)]
    return Launcher(name, texts[0], texts[1])
