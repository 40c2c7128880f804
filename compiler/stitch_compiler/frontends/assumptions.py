"""What a captured graph takes for granted, in the form that the generated module checks."""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import fx
from torch.utils import _pytree as pytree

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.export import Captured, class_location, explain, quietly
from stitch_compiler.frontends.origins import is_library_file
from stitch_compiler.frontends.probe import Probe, baked_globals, baked_values, probe
from stitch_compiler.frontends.tensors import tensor_paths
from stitch_compiler.ir.index import Index, Size
from stitch_runtime.requirements import autocast_state


@dataclass(frozen=True)
class Assumptions:
    limits: dict[str, tuple[int, int | None]]
    modules: list[tuple[str, dict[str, str], list[str]]]
    globals: dict[str, dict[str, str]]
    ties: list[list[str]]
    files: list[Path]
    """The user's files whose code ran."""
    rebound: list[str]
    autocast: tuple[str, str] | None
    """A type of device, and a type of element."""


def _traced_sizes(captured: Captured) -> dict[str, int]:
    return {size.name: max(size.example, 2) for size in captured.symbols.sizes.values()}


def _probe_at(captured: Captured, sizes: dict[str, int]) -> Probe:
    call = captured.example.resized(captured.axes, sizes, captured.module)
    with quietly():
        return probe(captured.module, call.args, call.kwargs)


def _holds_at(captured: Captured, usual: Probe, name: str, value: int) -> bool:
    """Whether `forward` does at this size what it did at the traced one."""
    sizes = _traced_sizes(captured)
    # Sizes that were inferred from one axis change together.
    sizes.update({other: value for other in sizes if other.split("_")[0] == name.split("_")[0]})
    try:
        seen = _probe_at(captured, sizes)
    except Exception:
        return False

    def at_sizes(size: int | torch.SymInt) -> Index:
        return captured.symbols.index(size).replace(
            lambda atom: Index.of(sizes[atom.name]) if isinstance(atom, Size) else None
        )

    returned = (n for n in pytree.tree_leaves(captured.returns) if isinstance(n, fx.Node))
    fakes = (node.meta["val"] for node in returned)
    predicted = [[*map(at_sizes, f.shape)] for f in fakes if isinstance(f, torch.Tensor)]
    # With a size of 0 nothing is launched, which is right only if there is nothing to write.
    idle = not captured.updates and all(0 in shape for shape in seen.shapes)
    return seen.calls == usual.calls and predicted == seen.shapes and (value > 0 or idle)


def assumptions(captured: Captured) -> Assumptions:
    root = captured.module
    try:
        usual = _probe_at(captured, _traced_sizes(captured))
    except CaptureError as error:
        raise error if error.file else CaptureError(str(error), *class_location(root)) from None
    except Exception as error:
        raise explain(error, root) from error

    limits = captured.symbols.limits()
    for name, (least, greatest) in limits.items():
        while 0 < least <= 2 and _holds_at(captured, usual, name, least - 1):
            least -= 1
        limits[name] = (least, greatest)

    alike = defaultdict(list)
    variables: dict[int, tuple[str, dict[str, str]]] = {}
    files = {origin.place[0] for origin in captured.origins.values()}
    for path, module in root.named_modules(remove_duplicate=False):
        if not path or id(module) in usual.reads:
            values = baked_values(module, usual.reads.get(id(module), {}))
            alike[type(module).__name__, tuple(values.items())].append(path)
            if id(type(module)) not in variables:
                variables[id(type(module))] = (path, baked_globals(module))
                files.add(inspect.getfile(inspect.unwrap(type(module).forward)))

    used = {placeholder.name for node, placeholder in captured.placeholders.items() if node.users}
    return Assumptions(
        limits,
        [(name, dict(values), paths) for (name, values), paths in alike.items()],
        {path: values for path, values in variables.values() if values},
        [paths for paths in tensor_paths(root).values() if len(paths) > 1 and used & set(paths)],
        sorted(Path(file) for file in files if not is_library_file(file)),
        [path for path in usual.rebound if path in captured.updates],
        autocast_state("cuda") or autocast_state("cpu"),
    )
