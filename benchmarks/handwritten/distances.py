"""The Manhattan distance from each query to each key."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, queries, keys):
        return (queries[:, None] - keys).abs().sum(-1)


def get_inputs():
    return [torch.randn(512, 128), torch.randn(2048, 128)]
