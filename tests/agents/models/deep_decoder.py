"""A narrow decoder of 32 layers in bfloat16, with rotary embeddings."""

import torch
from torch import nn

WIDTH, HEADS, LENGTH = 64, 2, 16


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, cos, sin, mask):
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        first, second = heads[:2].chunk(2, -1)
        q, k = heads[:2] * cos + torch.cat([-second, first], -1) * sin
        weights = (q @ k.transpose(2, 3) / 6 + mask).softmax(-1)
        x = x + self.out((weights @ heads[2]).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.silu(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(32))
        angles = torch.arange(LENGTH)[:, None] * torch.logspace(0, -4, WIDTH // HEADS // 2).repeat(
            2
        )
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.register_buffer("mask", torch.full((LENGTH, LENGTH), -torch.inf).triu(1))
        self.bfloat16()

    def forward(self, x):
        x = x.view(2, LENGTH, WIDTH)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin, self.mask)
        return x


def get_inputs():
    return [torch.randn(2 * LENGTH * WIDTH).bfloat16()]
