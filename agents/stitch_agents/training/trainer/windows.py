"""Keeps prompts out of the output layer, on the CPU.

On a GPU, TRL scores only the tokens that have a label. On the CPU it scores them all, and for a
small model with a long prompt that is half of a step's time.
"""

from typing import Any

import torch

_IGNORED = -100


def _choose(_: Any, args: Any, given: dict[str, Any]) -> Any:
    """A window of places for each row. If all labels start together, it runs to the rows' end."""
    if not given.get("fused_lm_head") or given.get("shift_labels") is not None:
        return None
    labels = given["labels"][:, 1:]
    spans = [(int(at[0]), int(at[-1])) for row in labels if len(at := (row != _IGNORED).nonzero())]
    if len(spans) < len(labels):
        return None
    length = labels.shape[1]
    width = max(length - max(first for first, _ in spans), *(b - a + 1 for a, b in spans))
    starts = labels.new_tensor([min(first, length - width) for first, _ in spans])
    window = starts[:, None] + torch.arange(width)
    return args, given | {"shift_labels": labels.gather(1, window), "window": window}


def _cut(_: Any, __: Any, given: dict[str, Any], output: Any) -> None:
    if (window := given.get("window")) is not None:
        output.last_hidden_state = output.last_hidden_state.take_along_dim(window[..., None], 1)


def score_replies_only(model: Any) -> None:
    """Of a model with an adapter."""
    model.register_forward_pre_hook(_choose, with_kwargs=True)
    model.get_base_model().base_model.register_forward_hook(_cut, with_kwargs=True)
