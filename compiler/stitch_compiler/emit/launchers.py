"""Writes each kernel beside its launcher, once for all the steps that share it."""

from dataclasses import dataclass, field

from stitch_compiler.emit import spelling
from stitch_compiler.emit.kernel import KernelWriter
from stitch_compiler.emit.spelling import C_TYPES, Indices, Names
from stitch_compiler.ir import expr
from stitch_compiler.ir.expr import Op
from stitch_compiler.ir.graph import Compute, Value
from stitch_compiler.ir.index import Index, Size
from stitch_compiler.schedule import Schedule, schedule

_KERNEL_WORDS = ("thread", "row", "team", "result", "load", "store", "splat", "thread_index")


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
        return "constant" if last.isdigit() or last == "part" else last
    return "xyz"[position] if position < 3 else f"x{position}"


def _sizes(plan: Schedule) -> list[Size]:
    loops = [*plan.rows, *plan.columns, *(v for r in expr.reductions(plan.body) for v in r.over)]
    atoms = (a for index in (*plan.indices(), *(v.extent for v in loops)) for a in index.atoms())
    return sorted({atom for atom in atoms if isinstance(atom, Size)}, key=lambda size: size.name)


def _size_source(size: Size, tensors: dict[Value, str]) -> str:
    for value, name in reversed(tensors.items()):
        if Index.of(size) in value.shape:
            return f"{name}.size({value.shape.index(Index.of(size))})"
    return f"at.size({spelling.string(size.name)})"


class Launchers:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._by_text: dict[tuple[str, ...], Launcher] = {}

    def all(self) -> list[Launcher]:
        return list(self._by_text.values())

    def for_node(self, node: Compute, step: str) -> tuple[str, list[Value]]:
        """The launcher's name, and the tensors to pass it."""
        plan, actual = schedule(node)
        called = {part.name for part in expr.nodes(plan.body) if isinstance(part, Op)}
        names = Names([*_KERNEL_WORDS, *called])
        sizes = {size: names.new(size.name) for size in _sizes(plan)}
        reads = [value for value in actual if value is not plan.out]
        changing = [value for value in reads if not value.is_constant]
        out = names.new("out")
        tensors = {
            value: names.new(
                _parameter_hint(value, changing.index(value) if value in changing else 0)
            )
            for value in reads
        } | {plan.out: out}

        body = KernelWriter(plan, tensors, sizes, names).write()
        pointers = [
            f"{'' if value is plan.out else 'const '}{C_TYPES[value.dtype]}* __restrict__ {name}"
            for value, name in tensors.items()
        ]
        views = [
            f"{'Out' if value is plan.out else 'In'}<{C_TYPES[value.dtype]}> {name}"
            for value, name in tensors.items()
        ]
        setup = [
            f"  const int64_t {name} = {_size_source(s, tensors)};" for s, name in sizes.items()
        ]

        key = (*pointers, *body, *setup)
        if key not in self._by_text:
            job = "_".join(operators(node)[:3])
            if node.out.is_constant:
                job = f"prepare_{_parameter_hint(node.out, 0)}"
            name = self._names.new(f"launch_{job}")
            kernel = f"{name.removeprefix('launch_')}_kernel"
            parameters = [*pointers, *(f"int64_t {size}" for size in sizes.values())]
            count = Indices(sizes).code(plan.row_count).text
            per_block = f", block_size / {plan.team_size}" if plan.team_size > 1 else ""
            start = f"{kernel}<<<blocks_for({count}{per_block}), block_size, 0, at.stream>>>"
            arguments = [*(f"{tensor}.data" for tensor in tensors.values()), *sizes.values()]
            kernel_text = [spelling.call(f"__global__ void {kernel}", parameters, " {"), *body, "}"]
            launcher_text = [
                spelling.call(f"void {name}", ["const Launch& at", *views], " {"),
                *setup,
                spelling.call(start, arguments, ";", "  "),
                "}",
            ]
            self._by_text[key] = Launcher(name, "\n".join(kernel_text), "\n".join(launcher_text))
        self._by_text[key].steps.append(step)
        return self._by_text[key].name, [actual[value] for value in tensors]
