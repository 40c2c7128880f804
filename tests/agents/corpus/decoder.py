"""A stateful reference: one decoding step, with a key-value cache, token ids and a random draw."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.qkv = nn.Linear(16, 48)
        self.register_buffer("keys", torch.zeros(4, 8, 16), persistent=False)
        self.register_buffer("values", torch.zeros(4, 8, 16))

    def forward(self, tokens, energy):
        q, k, v = self.qkv(self.embed(tokens))[:, None].chunk(3, -1)
        self.keys.copy_(torch.cat([self.keys[:, 1:], k], 1))
        self.values.copy_(torch.cat([self.values[:, 1:], v], 1))
        out = (q @ self.keys.transpose(1, 2) / 4).softmax(-1) @ self.values
        energy += out.square().sum((1, 2))
        return out[:, 0] + 0.1 * torch.randn(4, 16, device=out.device)


def get_inputs():
    return [torch.randint(50, (4,)), torch.rand(4)]
