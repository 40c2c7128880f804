"""What a captured graph takes for granted, in the form that the generated module checks."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import sympy
import torch
from torch import fx
from torch.utils import _pytree as pytree

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.export import Captured, class_location, explain, quietly
from stitch_compiler.frontends.origins import is_users_file
from stitch_compiler.frontends.probe import Probe, probe
from stitch_compiler.frontends.tensors import tensor_paths
from stitch_compiler.ir.index import Index, Size
from stitch_runtime import abi, trees
from stitch_runtime.generated import layout_of
from stitch_runtime.record import Traced
from stitch_runtime.requirements import autocast_state, precision_flags, settings


@dataclass(frozen=True)
class Assumptions:
    limits: dict[str, tuple[int, int | None]]
    conditions: list[str]
    traces: list[Traced]
    ties: list[list[str]]
    files: list[Path]
    """The user's files whose code ran."""
    rebound: list[str]
    autocast: tuple[str, str] | None
    """A type of device, and a type of element."""
    tf32_convolutions: bool
    """False if PyTorch's flag is off for any part of `forward`."""


def _traced_sizes(captured: Captured) -> dict[str, int]:
    return {size.name: max(size.example, 2) for size in captured.symbols.sizes.values()}


def _lengths(captured: Captured, sizes: dict[str, int]) -> set[int]:
    """The lengths, at these sizes, of the graph's axes that depend on them."""
    values = {symbol: sizes[size.name] for symbol, size in captured.symbols.sizes.items()}
    fakes = pytree.tree_leaves([node.meta.get("val") for node in captured.graph.nodes])
    axes: list[object] = [n for fake in fakes if torch.is_tensor(fake) for n in fake.shape]
    formulas = {n.node.expr for n in axes if isinstance(n, torch.SymInt)}
    lengths = (formula.subs(values) for formula in formulas if formula.free_symbols)
    return {int(length) for length in lengths if length.is_Integer}


def _probe_at(captured: Captured, sizes: dict[str, int]) -> tuple[Probe, Traced]:
    call = captured.example.resized(captured.axes, sizes, captured.module)
    varying = sorted(length for length in _lengths(captured, sizes) if length > 1)
    with quietly():
        seen = probe(captured.module, call.args, call.kwargs, varying)
    found = seen.trace.fingerprint
    traced = Traced(sizes=sizes, varying=varying, fingerprint=found.digest, trail=found.trail())
    if orders := {k: [*layout_of(t)[0]] for k, t in call.tensors.items() if not t.is_contiguous()}:
        traced["orders"] = orders
    return seen, traced


def _holding_at(captured: Captured, usual: Probe, name: str, value: int) -> Traced | None:
    """The trace at this size, if `forward` does there what it did at the traced one."""
    sizes = _traced_sizes(captured)
    # Sizes that were inferred from one axis change together.
    sizes.update({other: value for other in sizes if other.split("_")[0] == name.split("_")[0]})
    try:
        seen, traced = _probe_at(captured, sizes)
    except Exception:
        return None

    def at_sizes(size: int | torch.SymInt) -> Index:
        return captured.symbols.index(size).replace(
            lambda atom: Index.of(sizes[atom.name]) if isinstance(atom, Size) else None
        )

    returned = (n for n in pytree.tree_leaves(captured.returns) if isinstance(n, fx.Node))
    fakes = (node.meta["val"] for node in returned)
    predicted = [[*map(at_sizes, f.shape)] for f in fakes if isinstance(f, torch.Tensor)]
    # With a size of 0 nothing is launched, which is right only if there is nothing to write.
    idle = not captured.updates and all(0 in shape for shape in seen.shapes)
    holds = usual.is_repeated_by(seen) and predicted == seen.shapes and (value > 0 or idle)
    holds = holds and (value == 0 or 0 not in _lengths(captured, sizes))  # as that of x[1:] is
    return traced if holds else None


def _may_be_one(captured: Captured, usual: Probe, length: sympy.Expr) -> bool:
    """Whether `forward` does the same where this length, which depends on one size, is 1."""
    size = captured.symbols.sizes[next(iter(length.free_symbols))]
    formula = captured.symbols.python(length)
    values = range(2, size.example)
    first = bisect_left(values, True, key=lambda n: trees.holds(f"{formula} > 0", {size.name: n}))
    ones = [n for n in values[first : first + 1] if trees.holds(f"{formula} == 1", {size.name: n})]
    if usual.trace.branches_on_sizes or not ones:
        return False
    return _holding_at(captured, usual, size.name, ones[0]) is not None


def assumptions(captured: Captured) -> Assumptions:
    """They take several traces, and every plan of one capture needs them."""
    with torch.no_grad():
        key = (precision_flags(), settings(), autocast_state("cuda"), autocast_state("cpu"))
    if key not in captured.assumed:
        captured.assumed[key] = _assumptions(captured)
    found: Assumptions = captured.assumed[key]
    return replace(found, limits=dict(found.limits))


def _assumptions(captured: Captured) -> Assumptions:
    root = captured.module
    try:
        usual, traced = _probe_at(captured, _traced_sizes(captured))
    except CaptureError as error:
        raise error if error.file else CaptureError(str(error), *class_location(root)) from None
    except Exception as error:
        raise explain(error, root) from error

    limits, traces = captured.symbols.limits(), [traced]
    for name, (least, greatest) in limits.items():
        while 0 < least <= 2 and (small := _holding_at(captured, usual, name, least - 1)):
            least -= 1
            # A branch that is taken only there may read values that no other trace does.
            if usual.trace.branches_on_sizes and small not in traces:
                traces.append(small)
        limits[name] = (least, greatest)

    used = {placeholder.name for node, placeholder in captured.placeholders.items() if node.users}
    return Assumptions(
        limits,
        captured.symbols.conditions(cache(partial(_may_be_one, captured, usual))),
        traces,
        [paths for paths in tensor_paths(root).values() if len(paths) > 1 and used & set(paths)],
        sorted(map(Path, filter(is_users_file, usual.trace.files))),
        [path for path in usual.trace.rebound if path in captured.updates],
        autocast_state("cuda") or autocast_state("cpu"),
        bool(usual.trace.precision_flags & abi.TF32_CONV),
    )
