"""Computes once what the rows of a batch have in common.

The Coder's prompts open with the same instructions, and a group's rollouts share their whole
prompt. So a batch is packed as a tree, with one node for each distinct prefix, and no padding.
Every layer runs on the nodes, but for attention, which runs on each row's path through them.
Results and gradients are those of the plain batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from stitch_agents.jobs import JobError, Status

_NAME = "stitch_prefix_tree"


@dataclass(frozen=True)
class _Tree:
    tokens: torch.Tensor
    depths: torch.Tensor
    nodes: torch.Tensor
    """For each place in the batch. Padding has the first."""
    paths: list[tuple[torch.Tensor, int]]
    """A row's nodes, and how many of them, at its end, no earlier row has."""

    @staticmethod
    def of(ids: torch.Tensor, mask: torch.Tensor) -> "_Tree":
        children: dict[tuple[int, int], int] = {}
        depths, nodes, paths = list[int](), torch.zeros_like(ids), []
        for row, places in enumerate(mask.bool()):
            before, path = len(children), [-1]
            for token in ids[row, places].tolist():
                path.append(children.setdefault((path[-1], token), len(children)))
            nodes[row, places] = ids.new_tensor(path[1:])
            if own := len(children) - before:
                depths += range(len(path) - 1 - own, len(path) - 1)
                paths.append((nodes[row, places], own))
        tokens = ids.new_tensor([[token for _, token in children]])
        return _Tree(tokens, ids.new_tensor([depths]), nodes, paths)


def _attend(
    module: Any, query: Any, key: Any, value: Any, mask: Any, tree: _Tree | None = None, **rest: Any
) -> Any:
    plain = AttentionInterface()["sdpa"]
    if tree is None:
        return plain(module, query, key, value, mask, **rest)
    results, counts = [], [own for _, own in tree.paths]
    for (path, own), queries in zip(tree.paths, query.split(counts, 2), strict=True):
        everything = path.new_ones(1, 1, own, len(path), dtype=torch.bool)
        sees = None if own == len(path) else everything.tril(len(path) - own)  # None is causal
        keys, values = key.index_select(2, path), value.index_select(2, path)
        results.append(plain(module, queries, keys, values, sees, **rest)[0])
    return torch.cat(results, 1), None


def _pack(_: Any, args: Any, given: dict[str, Any]) -> Any:
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    cache = given.get("cache", given.get("past_key_values"))
    if ids is None or len(ids) == 1 or (cache is not None and cache.get_seq_length()):
        return None
    if mask is None and given.get("position_ids") is not None and cache is None:
        return None  # its rows are packed already
    tree = _Tree.of(ids, torch.ones_like(ids) if mask is None else mask)
    packed = {"input_ids": tree.tokens, "position_ids": tree.depths, "tree": tree}
    return args, given | packed | {"attention_mask": torch.ones_like(tree.tokens)}


def _unpack(_: Any, __: Any, given: dict[str, Any], output: Any) -> None:
    if (tree := given.get("tree")) is None:
        return
    output.last_hidden_state = output.last_hidden_state[0, tree.nodes]
    cache = given.get("cache", given.get("past_key_values"))
    for layer in cache.layers if cache is not None else ():
        layer.keys = layer.keys[0, :, tree.nodes].transpose(0, 1)
        layer.values = layer.values[0, :, tree.nodes].transpose(0, 1)


def has_full_attention(model: Any) -> bool:
    config = model.config
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    is_windowed = kinds or getattr(config, "sliding_window", None)
    return bool(model._supports_attention_backend and not is_windowed)


def share_prefixes(model: Any) -> None:
    if not has_full_attention(model):
        message = "model.share-prefixes needs a model with full attention in every layer."
        raise JobError.of(Status.BAD_INPUT, "bad-recipe", message)
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(_NAME)
    model.base_model.register_forward_pre_hook(_pack, with_kwargs=True)
    model.base_model.register_forward_hook(_unpack, with_kwargs=True)
