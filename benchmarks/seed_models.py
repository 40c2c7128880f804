"""Small honest models for seeds.py. Most have few outputs, whose error varies most by seed."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]


class Critic(nn.Module):
    """TF32 convolutions, and one number for each image."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.LeakyReLU()),
            *(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.LeakyReLU()),
        )
        self.head = nn.Linear(32, 1)

    def forward(self, images: torch.Tensor) -> Any:
        return self.head(self.body(images).mean((2, 3)))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> Any:
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, 2, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.up(self.before_mlp(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Decoder(nn.Module):
    """In bfloat16, and deep enough that only the check of each step can pass it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 64), nn.Linear(64, 100)
        self.blocks = nn.Sequential(*(Block(64) for _ in range(3)), nn.RMSNorm(64))
        self.bfloat16()

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.head(self.blocks(self.embed(tokens))[:, -1])


class Attention(nn.Module):
    """In float16, with no weights."""

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(16, 32, 2, batch_first=True), nn.Linear(32, 2)

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.lstm(x)[0][:, -1])


class Classifier(nn.Module):
    """Stitched at `fast` precision."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.LayerNorm(128), nn.Linear(128, 5)
        )

    def forward(self, x: torch.Tensor) -> Any:
        return self.layers(x).softmax(-1)


def critic() -> Example:
    return Critic(), (torch.randn(8, 16, 16, 16),)


def decoder() -> Example:
    return Decoder(), (torch.randint(100, (2, 16)),)


def attention() -> Example:
    return Attention(), tuple(torch.randn(2, 2, 128, 64).half() for _ in range(3))


def recurrent() -> Example:
    return Recurrent(), (torch.randn(4, 12, 16),)


def classifier() -> Example:
    return Classifier(), (torch.randn(8, 64),)
