"""The original of a stored pair of format 1. Later releases must load the files here unchanged."""

import torch
from torch import nn

SCALE = 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x, power=2):
        y = self.norm(x).cumsum(1) * torch.tensor([1.0, -1, 2, 3], device=x.device)
        self.seen += y.mean(0)
        return {"y": y.pow(power) * SCALE, "rows": x.shape[0]}


def get_inputs():
    return [torch.randn(6, 4)]
