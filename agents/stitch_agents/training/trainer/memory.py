"""Estimates what a recipe needs of each training GPU, from the model's configuration alone."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from stitch_agents.jobs import JobError, Status
from stitch_agents.training.folder import Stage
from stitch_agents.training.recipe import Recipe

HEADROOM = 0.85
"""The share of a GPU that sampling plans to fill. The rest is for a growing cache's copies."""
_ADAPTER_BYTES = 16
"""Each of its weights in float32, with a gradient and Adam's two moments."""


@dataclass(frozen=True)
class Footprint:
    """In bytes, on each GPU."""

    weights: int
    adapter: int
    activations: int
    """Of one micro-batch: each layer's input, and one layer recomputed with its gradients."""
    cache: int
    """Of one reply while it is sampled."""

    @staticmethod
    def of(config: Any, recipe: Recipe, stage: Stage, tokens: int, ranks: int) -> "Footprint":
        """`tokens` are those of the longest prompt with its reply."""
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        config, size = config.get_text_config(), getattr(torch, recipe.model.dtype).itemsize
        layers, heads = config.num_hidden_layers, config.num_attention_heads
        linears = (m for m in model.base_model.modules() if isinstance(m, torch.nn.Linear))
        widths = sum(linear.in_features + linear.out_features for linear in linears)
        # Ranks keep a copy of its gradients to reduce, and the divergence one of its weights.
        copies = (ranks > 1) + (stage == "grpo" and recipe.grpo.beta > 0)
        per_token = layers * config.hidden_size + 2 * widths // layers
        head = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return Footprint(
            sum(parameter.numel() for parameter in model.parameters()) * size,
            widths * recipe.model.lora_rank * (_ADAPTER_BYTES + 4 * copies),
            getattr(recipe, stage).micro_batch * tokens * per_token * size,
            2 * layers * kv_heads * head * tokens * size * (stage == "grpo"),
        )

    def peak(self, sampled: int) -> int:
        """Sampling and learning take turns."""
        return self.weights + self.adapter + max(self.activations, sampled * self.cache)


def _gb(count: int) -> str:
    return f"{count / 1e9:.1f} GB"


def require_fit(footprint: Footprint, stage: Stage, sampled: int, available: int) -> None:
    if (needed := footprint.peak(sampled)) <= available:
        return
    passing = f"{_gb(footprint.activations)} of activations"
    if sampled * footprint.cache > footprint.activations:
        passing = f"{_gb(sampled * footprint.cache)} of KV cache for {sampled} replies"
    message = (
        f"{stage} needs about {_gb(needed)} on each training GPU, and they have {_gb(available)}: "
        f"{_gb(footprint.weights)} of weights, {_gb(footprint.adapter)} for the adapter and its "
        f"optimizer, and {passing}. Lower model.reply-tokens, model.lora-rank or "
        f"{stage}.micro-batch, or shard the model with model.accelerate."
    )
    raise JobError.of(Status.BAD_INPUT, "does-not-fit", message)


def sampling_steps(
    footprint: Footprint, recipe: Recipe, accumulation: int, ranks: int, available: int
) -> int:
    """For how many micro-batches each rank samples at once: the most that fit.

    They divide a step, so that every reply comes from the step's own weights, and all ranks
    together sample whole groups.
    """
    rows, rollouts = recipe.grpo.micro_batch, recipe.grpo.rollouts
    counts = range(1, accumulation + 1)
    allowed = [n for n in counts if accumulation % n == 0 and n * rows * ranks % rollouts == 0]
    require_fit(footprint, "grpo", allowed[0] * rows, available)
    roomy = (n for n in allowed if footprint.peak(n * rows) <= HEADROOM * available)
    return max(roomy, default=allowed[0])
