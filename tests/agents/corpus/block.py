"""The corpus's main reference. With its default weights, most mistakes in it do not show."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.norm = nn.BatchNorm1d(4 * width)
        self.down = nn.Linear(4 * width, width)
        self.final = nn.LayerNorm(width)

    def forward(self, x):
        hidden = nn.functional.relu6(self.norm(self.up(x)))
        return self.final(self.down(hidden) + x.abs())


def get_init_inputs():
    return [64]


def get_inputs():
    return [torch.rand(32, 64)]
