import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.up = nn.Linear(config.width, 2 * config.width)
        self.act = {"relu": nn.ReLU, "silu": nn.SiLU}[config.activation]()
        self.down = nn.Linear(2 * config.width, config.width)

    def forward(self, x):
        hidden = self.act(self.up(self.norm(x)))
        return x + torch.tanh(self.down(hidden))
