"""Writes each kernel beside its launcher, once for all the steps that share it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, starmap

from stitch_compiler.emit import cpp, streaming
from stitch_compiler.emit.axes import Axes
from stitch_compiler.emit.cpp import C_TYPES, Names
from stitch_compiler.emit.expanded import ExpandedWriter
from stitch_compiler.emit.formula import formula
from stitch_compiler.emit.generalising import generalised
from stitch_compiler.emit.kernel import KernelWriter
from stitch_compiler.emit.naming import Naming, working
from stitch_compiler.emit.scan import ScanWriter
from stitch_compiler.emit.stem import StemWriter
from stitch_compiler.emit.tiled import TILES, WORDS, Kernel, TiledWriter
from stitch_compiler.emit.tma import TmaWriter
from stitch_compiler.emit.transposing import TransposingWriter
from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Contraction, Pack, main_contraction
from stitch_compiler.ir.expanded import expanded_of
from stitch_compiler.ir.expr import Op
from stitch_compiler.ir.graph import Compute, Value
from stitch_compiler.ir.in_place import InPlace
from stitch_compiler.ir.index import Index, Size
from stitch_compiler.ir.stem import stem_of
from stitch_compiler.plan import Step
from stitch_compiler.scheduling import schedule

_KERNEL_WORDS = (
    *("thread", "threads", "row", "rows", "result", "first", "carry", "grid", "bytes", "out"),
    *("load", "load_if", "store", "splat", "thread_index", "in_range", "round_to"),
    *("prefetch", "wait_for_inputs", "launch_dependents", "launch_early"),
)
_TUNABLE = re.compile(r"\b(?:VEC|TILE_|THREADS_PER_)\w*")
_IMAGE_OPERATORS = re.compile(r"conv|pool|group_norm|instance_norm|upsample|pixel_")


@dataclass
class Launcher:
    name: str
    kernel: str
    launcher: str
    steps: list[str] = field(default_factory=list)


def _sizes(node: Compute) -> list[Size]:
    """All that the kernel could need."""
    loops = [*node.axes, *(var for r in expr.reductions(node.body) for var in r.over)]
    indices = [index for part in expr.nodes(node.body) for index in part.indices]
    indices += (index for v in (*node.reads, *node.writes) for index in (*v.shape, *v.strides))
    atoms = (a for index in (*indices, *(var.extent for var in loops)) for a in index.atoms())
    return sorted({atom for atom in atoms if isinstance(atom, Size)}, key=lambda size: size.name)


def _words(lines: Iterable[str]) -> set[str]:
    return set(re.findall(r"\w+", "\n".join(lines)))


def _used(body: Sequence[str], axes: Axes) -> set[str]:
    """The names in a kernel's body, and those that its constants are defined by."""
    words = _words(body)
    return words | _words(text for name, text in axes.definitions.items() if name in words)


def _listed(constants: Mapping[str, object]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in constants.items())


def _shared(kernel: Kernel, axes: Axes) -> dict[str, int]:
    """The constants that an edit may change, and that the grid depends on too."""
    names = [] if kernel.tiles else _TUNABLE.findall(kernel.blocks)
    return {name: axes.constants[name] for name in names}


def _constexpr(constants: Mapping[str, object], used: set[str], head: str = "") -> list[str]:
    listed = _listed({name: value for name, value in constants.items() if name in used})
    return cpp.wrap(f"{head}constexpr int {listed};", "  ") if listed else []


class _Use:
    """One step's kernel. It reads activations first, and then what depends on weights alone."""

    def __init__(self, step: Step, *, has_images: bool) -> None:
        assert isinstance(step.node, Compute)
        self.step, self.node, self._has_images = step, step.node, has_images
        self._general, actual = generalised(step.node)
        reads = (value for value in self._general.reads if value is not self._general.out)
        self._reads = sorted(reads, key=lambda value: value.is_constant)
        self._reads += self._general.also
        self.reads = [actual[value] for value in self._reads]

    def write(
        self, job: str, parameters: Sequence[str], *, launches_next: bool = False
    ) -> tuple[str, str]:
        """The kernel and its launcher."""
        node, parts = self._general, list(expr.nodes(self._general.body))
        is_tiled = any(isinstance(part, Contraction | Pack) for part in parts)
        called = {part.name for part in parts if isinstance(part, Op)}
        names = Names(
            [*_KERNEL_WORDS, *called, *WORDS * is_tiled, f"{job}_kernel", f"{job}_config"]
        )
        sizes = {size: names.new(size.name) for size in _sizes(node)}
        tensors = {node.out: "out"} | dict(
            zip(self._reads, map(names.new, parameters), strict=True)
        )
        axes = Axes(node, tensors, sizes, has_images=self._has_images)
        if streamed := streaming.writer_of(node):
            kernel = streamed(node, axes, names).write()
        elif any(isinstance(part, InPlace) for part in parts):
            kernel = TmaWriter(node, axes, names).write(launches_next=launches_next)
        elif stem_of(node):
            kernel = StemWriter(node, axes, names).write(launches_next=launches_next)
        elif expanded_of(node):
            kernel = ExpandedWriter(node, axes, names).write()
        elif is_tiled:
            kernel = TiledWriter(node, axes, names).write()
        else:
            plan = schedule(node)
            kind = ScanWriter if node.scan else TransposingWriter if plan.pixels else KernelWriter
            writer = kind(plan, axes, names)
            kernel = Kernel(writer.write(launches_next=launches_next), writer.blocks())
        used = _used(kernel.body, axes)

        def spell_out(name: re.Match[str]) -> str:
            return name[0] if name[0] in used else str(axes.constants.get(name[0], name[0]))

        operators = list(dict.fromkeys(origin.operator for origin in working(self.step)))
        comment = [
            re.sub(r"\b[A-Z]\w*", spell_out, line) for line in formula(node, axes, operators)
        ]
        texts = ([*comment, *_kernel(job, kernel, axes)], _launcher(job, kernel, axes))
        return "\n".join(texts[0]), "\n".join(texts[1])


def _kernel(job: str, kernel: Kernel, axes: Axes) -> list[str]:
    used, config = _used(kernel.body, axes), f"{job}_config"
    parameters = [f"const __grid_constant__ {config}::Tiles::Operands operands"] * bool(
        kernel.operands
    )
    parameters += [
        f"{'' if value in axes.written else 'const '}{C_TYPES[value.dtype]}* __restrict__ {name}"
        for value, name in axes.tensors.items()
        if name in used or not kernel.operands
    ]
    parameters += (f"int64_t {name}" for name in axes.sizes.values() if name in used)
    lines, constants = [], dict[str, object](axes.constants) | axes.definitions
    if shared := _shared(kernel, axes):
        constants |= {name: f"{config}::{name}" for name in shared}
        lines = cpp.wrap(f"struct {config} {{ static constexpr int {_listed(shared)}; }};", "")
    if tiles := kernel.tiles:
        constants |= {name: f"{config}::{name}" for name in tiles.sizes if name not in constants}
        lines = [
            f"struct {config} {{",
            *_constexpr(tiles.sizes, {*tiles.sizes}, "static "),
            *cpp.wrap(f"using Tiles = {tiles.kind};", "  "),
            "};",
            cpp.call(
                "__launch_bounds__",
                [f"{config}::Tiles::threads", f"{config}::Tiles::blocks_per_sm"],
                "",
            ),
        ]
    lines.append(cpp.call(f"__global__ void {job}_kernel", parameters, " {"))
    alias = [f"  using {TILES} = {config}::Tiles;"] * bool(tiles)
    return [*lines, *alias, *_constexpr(constants, used), *kernel.body, "}"]


def _size_source(size: Size, tensors: Mapping[Value, str]) -> str:
    for value, name in tensors.items():
        if Index.of(size) in value.shape:
            return f"{name}.size({value.shape.index(Index.of(size))})"
    return f"at.size({cpp.string(size.name)})"


def _launcher(job: str, kernel: Kernel, axes: Axes) -> list[str]:
    """It takes the tensor that is written last, as the library's steps do."""

    def view(value: Value, name: str) -> str:
        kind = "In" if value not in axes.written else "InOut" if value.role == "state" else "Out"
        return f"{kind}<{C_TYPES[value.dtype]}> {name}"

    out, *others = starmap(view, axes.tensors.items())
    views = [*others, out]
    shared = _shared(kernel, axes)
    blocks = _TUNABLE.sub(rf"{job}_config::\g<0>", kernel.blocks) if shared else kernel.blocks
    passed, needed = _words(kernel.body), _words([blocks]).difference(shared)
    lines = [
        cpp.call(f"void launch_{job}", ["const Launch& at", *views], " {"),
        *_constexpr(axes.constants, needed),
        *(
            f"  const int64_t {name} = {_size_source(size, axes.tensors)};"
            for size, name in axes.sizes.items()
            if name in passed | needed
        ),
    ]
    tensors = (name for name in axes.tensors.values() if name in passed or not kernel.operands)
    arguments = [f"{name}.data" for name in tensors]
    arguments += (name for name in axes.sizes.values() if name in passed)
    if kernel.operands:
        arguments = [f"{job}_kernel", "at.stream", *kernel.operands, *arguments]
        return [*lines, *cpp.statement(f"{job}_config::Tiles::launch", arguments), "}"]
    kind, name = ("LaunchConfig", "config") if kernel.is_configured else ("unsigned", "grid")
    lines += cpp.wrap(f"const {kind} {name} = {blocks};", "  ")
    block = "block_size, 0"
    if kernel.tiles:
        lines.insert(1, f"  using {TILES} = {job}_config::Tiles;")
        block = f"{TILES}::threads, {TILES}::shared_bytes"
    config = name if kernel.is_configured else f"{{grid, {block}, at.stream}}"
    arguments = [f"{job}_kernel", config, *arguments]
    return [*lines, *cpp.statement("launch_early", arguments), "}"]


def _repay_an_early_start(steps: Sequence[Step | None]) -> bool:
    """Some have work to do before their wait: see `launch_dependents` in `launch.cuh`.

    Any other tensor-core kernel would crowd its few blocks onto the SMs that come free first.
    """
    kernels = (step.node for step in steps if step and isinstance(step.node, Compute))
    loops = [main for kernel in kernels if (main := main_contraction(kernel.body))]
    return bool(loops) and all(isinstance(loop, InPlace) for loop in loops)


class Launchers:
    """Steps share a kernel if its text is the same but for names, as repeated layers' is."""

    def __init__(self, names: Names, steps: Sequence[Step]) -> None:
        operators = (origin.operator for step in steps for origin in step.origins)
        has_images, naming = any(map(_IMAGE_OPERATORS.search, operators)), Naming(steps)
        alike: dict[tuple[str, str], list[_Use]] = {}
        for step in steps:
            if isinstance(step.node, Compute):
                use = _Use(step, has_images=has_images)
                text = use.write("job", [f"p{n}" for n in range(len(use.reads))])
                alike.setdefault(text, []).append(use)

        pairs = pairwise(step for step in steps if step.kind != "prepare")
        following = {step.id: after for step, after in pairs}
        self._by_node: dict[Compute, tuple[Launcher, list[Value]]] = {}
        self._used: dict[str, Launcher] = {}
        jobs = naming.kernels([[use.step for use in uses] for uses in alike.values()])
        for job, uses in zip(jobs, alike.values(), strict=True):
            name = names.new(f"launch_{job}")
            parameters = naming.parameters([(use.node, use.reads) for use in uses])
            launches_next = _repay_an_early_start([following.get(use.step.id) for use in uses])
            texts = uses[0].write(
                name.removeprefix("launch_"), parameters, launches_next=launches_next
            )
            launcher = Launcher(name, *texts)
            self._by_node |= {use.node: (launcher, [*use.reads, use.node.out]) for use in uses}

    def all(self) -> list[Launcher]:
        """In the order that they were first asked for."""
        return list(self._used.values())

    def for_node(self, node: Compute, step: str) -> tuple[str, list[Value]]:
        """The launcher's name, and the tensors to pass it."""
        launcher, tensors = self._by_node[node]
        self._used.setdefault(launcher.name, launcher).steps.append(step)
        return launcher.name, tensors
