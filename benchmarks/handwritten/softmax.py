"""Softmax over a vocabulary, with a temperature."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.softmax(logits / 0.7, -1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2048, 32000)]
