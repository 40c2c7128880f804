"""Samples a batch with one CUDA graph for each token.

A model with an adapter runs thousands of small operators for a token, and Python takes far longer
to launch them than the GPU to run them. The graph reads the weights in place, adapter and all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import StaticCache

from stitch_agents.training.trainer.prefixes import has_full_attention


def _replayed(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """`step` has run once already, so that its libraries are loaded."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        result = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


def _prefill(model: Any, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> torch.Tensor:
    """The logits for each row's first token. A group's prompt runs once."""
    distinct, rows = torch.cat([ids, mask], 1).unique(dim=0, return_inverse=True)
    ids, mask = distinct.chunk(2, 1)
    given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    output = model(input_ids=ids, **given, use_cache=True, logits_to_keep=1)
    for number, layer in enumerate(output.cache.layers):
        cache.update(layer.keys[rows], layer.values[rows], number)
        layer.keys = layer.values = None
    logits: torch.Tensor = output.logits[rows, -1]
    return logits


def decode(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **given: Any,
) -> torch.Tensor:
    """A `custom_generate` for transformers. Prompts are padded on the left."""
    ids, length = input_ids, generation_config.max_length
    mask = given.get("attention_mask")
    mask = torch.ones_like(ids) if mask is None else mask.long()
    logits = _prefill(model, ids, mask, cache := StaticCache(model.config, length))
    sees = torch.nn.functional.pad(mask.bool(), (0, length - ids.shape[1]))
    tokens, positions = ids[:, -1:].clone(), mask.sum(1, keepdim=True)
    is_done = torch.zeros_like(sees[:, 0])

    def eager() -> torch.Tensor:
        where = {"attention_mask": sees[:, None, None], "position_ids": positions}
        output = model(input_ids=tokens, **where, cache=cache, use_cache=True)
        last: torch.Tensor = output.logits[:, -1]
        return last

    step: Callable[[], torch.Tensor] = eager
    while True:
        scores = logits_processor(ids, logits.float())
        is_drawn = generation_config.do_sample
        chosen = scores.softmax(-1).multinomial(1)[:, 0] if is_drawn else scores.argmax(-1)
        tokens[:, 0] = chosen.masked_fill(is_done, generation_config.pad_token_id)
        sees[:, ids.shape[1]] = True
        ids = torch.cat([ids, tokens], 1)
        if (is_done := is_done | stopping_criteria(ids, scores)).all():
            return ids
        logits = step()
        positions += 1
        if step is eager and ids.is_cuda:
            step = _replayed(eager)


def decode_in_a_graph(model: Any) -> None:
    """Where `generate()` can: on one GPU, for a dense model whose steps all do the same work."""
    config = model.config
    is_routed = any(getattr(config, name, 0) for name in ("num_experts", "num_local_experts"))
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    is_fixed = model._can_compile_fullgraph and rope not in ("dynamic", "longrope")
    is_plain = config._attn_implementation == "sdpa" and has_full_attention(model)
    if is_fixed and is_plain and not is_routed and len({p.device for p in model.parameters()}) == 1:
        model.generate = partial(model.generate, custom_generate=decode)
