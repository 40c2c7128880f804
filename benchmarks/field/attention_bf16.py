"""Causal attention alone in bfloat16: 16 heads of 128, and 4,096 tokens."""

from typing import Any

import torch


class Model(torch.nn.Module):
    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 16, 4096, 128).bfloat16() for _ in range(3)]


def get_init_inputs() -> list[object]:
    return []
