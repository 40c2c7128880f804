"""A reference without weights, whose outputs are all far below 1e-4 apart."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x.softmax(-1)


def get_inputs():
    return [torch.rand(16, 65536)]
