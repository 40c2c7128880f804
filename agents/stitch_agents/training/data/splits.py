"""Tells which problems are the same, and keeps the held-out ones apart from the rest."""

import re
from collections.abc import Iterable, Sequence

from stitch_agents.jobs.graph import Graph
from stitch_agents.training.folder import Example, Split
from stitch_runtime.cache import digest


def graph_key(graph: Graph) -> str:
    """The same for graphs that differ only in names, sizes, constants and the order of operands."""
    keys: dict[str, str] = {}
    for name, operator in graph.operators.items():
        reads = sorted(keys.get(read, "given") for read in operator.reads)
        keys[name] = digest(operator.call.partition("(")[0], *reads)
    return digest(*sorted(keys.values()))[:16]


def work_key(graph: Graph, lines: Sequence[str]) -> str:
    """The same for two tasks with these operators, at these sizes, whatever the tensors' names."""
    numbers: dict[str, str] = {}

    def numbered(found: re.Match[str]) -> str:
        is_tensor = found[0] in graph.operators or found[0] in graph.tensors
        return numbers.setdefault(found[0], f"%{len(numbers)}") if is_tensor else found[0]

    texts = [re.sub(r"[\w.]+(?![\w.(])", numbered, line.partition("  #")[0]) for line in lines]
    return digest(*texts)[:16] if texts else ""


def some_graphs(keys: Iterable[str], share: float, seed: str) -> set[str]:
    """That share of them. Of several, one at least, unless the share is 0."""
    graphs = sorted({*keys}, key=lambda key: digest(seed, key))
    return {*graphs[: max(round(share * len(graphs)), share > 0 and len(graphs) > 1)]}


def split(examples: Iterable[Example], held_out: float, seed: int) -> dict[Split, list[Example]]:
    """By graph. A held-out task is dropped if a training problem has the very same step."""
    distinct: dict[tuple[str, str, str], Example] = {}
    for example in examples:
        key = (example.graph, example.system, example.user)
        if key not in distinct or (example.reply and not distinct[key].reply):
            distinct[key] = example
    apart = some_graphs((e.graph for e in distinct.values()), held_out, str(seed))
    train = [e for e in distinct.values() if e.graph not in apart]
    seen = {e.work for e in train if e.work} | {e.user for e in train}
    unseen = [e for e in distinct.values() if e.graph in apart and not {e.work, e.user} & seen]
    return {"train": train, "held-out": unseen}
