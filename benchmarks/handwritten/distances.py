"""The Manhattan distance from each query to each key."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return (queries[:, None] - keys).abs().sum(-1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(512, 128), torch.randn(2048, 128)]
