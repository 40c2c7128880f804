"""What the loop needs of a worker: the original's graph, and the check of a model's candidate."""

import json
import re
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from stitch_agents import loop
from stitch_agents.coder import compiler
from stitch_agents.coder.edits import screen
from stitch_agents.jobs import JobError, Status, Target
from stitch_agents.models.capturing import capture_model
from stitch_agents.models.submodules import model_for
from stitch_agents.optimize.graph import Graph, Operator
from stitch_agents.optimize.probe import probe
from stitch_agents.state import State
from stitch_agents.verifier.generated import GeneratedModule
from stitch_compiler.frontends.export import Captured
from stitch_compiler.frontends.origins import is_random
from stitch_runtime import build
from stitch_runtime.binding import target_of
from stitch_runtime.build.toolchain import output_of


def _type(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_type, value))})"
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    sizes = [size if isinstance(size, int) else size.node.hint for size in value.shape]
    return f"{str(value.dtype).removeprefix('torch.')}{sizes}"


def _operator(captured: Captured, node: fx.Node) -> Operator:
    def is_named(other: fx.Node) -> bool:
        return other in captured.origins or other in captured.placeholders

    def spell(value: Any) -> str:
        if isinstance(value, fx.Node):
            size = value.meta.get("val")
            hint = size.node.hint if isinstance(size, torch.SymInt) else value
            return captured.name(value) if is_named(value) else str(hint)
        return (
            f"[{', '.join(map(spell, value))}]" if isinstance(value, tuple | list) else repr(value)
        )

    origin = captured.origins[node]
    arguments = [*map(spell, node.args), *(f"{k}={spell(v)}" for k, v in node.kwargs.items())]
    return Operator(
        f"{origin.operator}({', '.join(arguments)})",
        _type(node.meta.get("val")),
        [captured.name(read) for read in node.all_input_nodes if is_named(read)],
        f"{Path(origin.file).name}:{origin.line}",
        torch.Tag.pointwise in getattr(node.target, "tags", ()),
    )


def graph_of(captured: Captured, empty: Graph) -> Graph:
    given = captured.placeholders.items()
    tensors = {tensor.name: _type(node.meta.get("val")) for node, tensor in given}
    operators: dict[str, Operator] = {}
    for node, origin in captured.origins.items():  # an operator shares its first result's name
        operators.setdefault(origin.name, _operator(captured, node))
    draws = [
        origin.name
        for node, origin in captured.origins.items()
        if isinstance(node.target, torch._ops.OpOverload) and is_random(node.target)
    ]
    return replace(empty, tensors=tensors, operators=operators, draws=draws)


def _card(state: State) -> str:
    if not state.on_gpu:
        return ""
    card: Any = torch.cuda.get_device_properties(state.device)
    return (
        f"{card.name}, {target_of(state.device)}: {card.multi_processor_count} SMs, "
        f"{card.shared_memory_per_block_optin >> 10} KB of shared memory for a block at most, "
        f"{card.L2_cache_size >> 20} MB of L2"
    )


def _describe(state: State) -> None:
    job = state.job
    state.report(f"Importing {job.target.path.name}", user_code=True)
    model = model_for(job)
    if job.options.get("probe"):
        probe(model)
    graph = Graph(model.name, compiler.wrapper_path(state, model).name, _card(state))
    try:
        captured = capture_model(state, model)
    except JobError as failure:
        if failure.findings[0].code != "cannot-capture" or job.candidate is None:
            raise
    else:
        graph = graph_of(captured, graph)
    assert job.out is not None
    path = Path(job.out, "graph.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(asdict(graph)))
    state.files = {"graph": str(path)}


def _symbols(compiled: Path, kind: str) -> set[str]:
    listing = output_of("nm", kind, "--extern-only", "--demangle", compiled)
    return set(re.findall(r"^[0-9a-f ]+? \w (.+)", listing, re.MULTILINE))


def _undefined(state: State, cuda: Path) -> set[str]:
    objects = build.compile_unit(cuda.resolve(), target_of(state.device))
    needed = [_symbols(compiled, "--undefined-only") for compiled in objects]
    # Every part of a program calls something, so an empty list means that nm did not run.
    if not all(needed):
        message = "A model's code cannot be screened without nm. Run: sudo apt-get install binutils"
        raise JobError.of(Status.UNDECIDED, "missing-tool", message)
    own = (_symbols(compiled, "--defined-only") for compiled in objects)
    return set().union(*needed).difference(*own)


def _screen(state: State, candidate: Target) -> None:
    """Before any of it runs. What the user's own edits need already, a reply may use too."""
    if (pair := GeneratedModule.at(candidate.path)) is None:
        return
    pair.build(state)
    needed = _undefined(state, pair.cuda)
    foreign = screen.foreign_symbols(needed, not state.on_gpu)
    if foreign and (start := state.job.options.get("start")):
        with tempfile.NamedTemporaryFile(
            "w", suffix=".cu", dir=pair.cuda.parent, errors="replace"
        ) as file:
            print(start, file=file, flush=True)
            own = _undefined(state, Path(file.name))
        foreign = [name for name in foreign if name not in own]
    if foreign:
        message = (
            f"The code needs {', '.join(foreign[:5])}. Host code may only size and launch GPU work."
        )
        raise JobError.of(Status.WRONG, "forbidden-call", message, pair.cuda)


def main(state: State) -> None:
    if state.job.options.get("describe"):
        _describe(state)
        return
    assert state.job.candidate is not None
    _screen(state, state.job.candidate)
    loop.verify(state)
