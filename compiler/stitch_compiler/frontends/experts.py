"""Finds the routing of a mixture of experts in a captured graph: top-k, and sorts by expert."""

import operator
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
MAX_EXPERTS, MAX_CHOSEN = 512, 16
_SORTS = (aten.sort, aten.argsort)
_KEEPS_VALUES = {aten.view, aten.reshape, aten.flatten, aten._unsafe_view, aten.alias, aten.clone}
_KEEPS_VALUES |= {aten.contiguous, aten.squeeze, aten.unsqueeze, aten.to, aten._to_copy}
_WIDE_ENOUGH = (torch.int64, torch.int32, torch.float32, torch.float64)


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _named(node: fx.Node) -> dict[str, Any]:
    op: Any = node.target
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), node.args, strict=False))
    return {each.name: each.default_value for each in arguments} | given | dict(node.kwargs)


def chosen_by(router: fx.Node) -> fx.Node | None:
    """The indices of a top-k."""
    return next((user for user in router.users if user.args[1:] == (1,) and user.users), None)


def _takes_few(node: fx.Node) -> bool:
    """Whether it takes the best few of a short row of scores."""
    if node.target is not aten.topk.default:
        return False
    named = _named(node)
    scores, count = named["self"].meta["val"], named["k"]
    return (
        scores.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and scores.ndim > 0
        and named["dim"] in (-1, scores.ndim - 1)
        and named["largest"]
        and isinstance(count, int)
        and isinstance(scores.shape[-1], int)
        and 0 < count <= MAX_CHOSEN
        and scores.shape[-1] <= MAX_EXPERTS
    )


def is_router(node: fx.Node) -> bool:
    """Whether it takes the best few scores, to compute with those that it took."""
    chosen = chosen_by(node) if _takes_few(node) else None
    return chosen is not None and any(user.op != "output" for user in chosen.users)


def takes_best_scores(node: fx.Node) -> bool:
    """Whether it takes only the scores themselves, in order, as a router does to rank groups."""
    return _takes_few(node) and chosen_by(node) is None and bool(_named(node)["sorted"])


def _keeps_values(node: fx.Node) -> bool:
    return _packet(node) in _KEEPS_VALUES and node.meta["val"].dtype in _WIDE_ENOUGH


def count_of_experts(node: Any) -> int | None:
    """If the tensor holds a router's choices, in any shape or order: how many there were."""
    while isinstance(node, fx.Node) and node.args:
        source: Any = node.args[0]
        if node.target is operator.getitem and node.args[1] == 1 and is_router(source):
            return int(source.args[0].meta["val"].shape[-1])
        if node.target is operator.getitem and node.args[1] == 0 and _packet(source) is aten.sort:
            source = source.args[0]
        elif not _keeps_values(node):
            break
        node = source
    return None


def sorts_choices(node: fx.Node) -> bool:
    """Whether it puts a router's choices in the order of their experts."""
    if _packet(node) not in _SORTS or count_of_experts(node.args[0]) is None:
        return False
    named = _named(node)
    return bool(named["self"].meta["val"].ndim == 1 and not named["descending"])


def counts_choices(node: fx.Node) -> bool:
    """Whether it says of each expert how often a router chose it."""
    if _packet(node) is not aten.histc:
        return False
    named = _named(node)
    bins, low, high = (named[name] for name in ("bins", "min", "max"))
    has_one_each = low == 0 and high in (bins - 1, bins) and high > 0
    keys = named["self"]
    return bool(has_one_each and count_of_experts(keys) == bins and keys.meta["val"].ndim == 1)


def _behind_casts(node: Any) -> Any:
    while _keeps_values(node):
        node = node.args[0]
    return node


def sort_behind(ends: fx.Node) -> fx.Node | None:
    """If these are where each expert's rows end once the choices are sorted: that sort."""
    total = _behind_casts(ends)
    if _packet(total) is not aten.cumsum or total.meta["val"].dtype not in _WIDE_ENOUGH:
        return None
    counts = _behind_casts(total.args[0])
    if total.meta["val"].ndim != 1 or not counts_choices(counts):
        return None
    keys = _behind_casts(counts.args[0])
    is_sorted = keys.target is operator.getitem and keys.args[1] == 0
    return keys.args[0] if is_sorted and sorts_choices(keys.args[0]) else None
