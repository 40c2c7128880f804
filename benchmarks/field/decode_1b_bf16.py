"""One token of a decoder of Llama 3.2 1B's shape in bfloat16, half way into a cache of 2,048."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN = 2048, 32, 8, 64, 8192
LAYERS, WORDS, LENGTH = 16, 128_256, 2048
BATCH, FILLED = 1, 1000


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)


def norm() -> nn.RMSNorm:
    return nn.RMSNorm(WIDTH, eps=1e-5, dtype=torch.bfloat16)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class Block(nn.Module):
    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = norm(), norm()
        self.qkv, self.out = linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD), linear(WIDTH, WIDTH)
        self.gate, self.up = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN)
        self.down = linear(HIDDEN, WIDTH)
        for name in ("keys", "values"):
            self.register_buffer(
                name, torch.randn(BATCH, KV_HEADS, LENGTH, HEAD).bfloat16(), persistent=False
            )

    def forward(
        self,
        x: torch.Tensor,
        position: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        mask: torch.Tensor,
    ) -> Any:
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        self.keys[:, :, position] = rotate(k, cos, sin)
        self.values[:, :, position] = v
        y = F.scaled_dot_product_attention(
            rotate(q, cos, sin), self.keys, self.values, mask, enable_gqa=True
        )
        x = x + self.out(y.transpose(1, 2).flatten(2))
        h = self.before_mlp(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Model(nn.Module):
    frequency: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH, dtype=torch.bfloat16)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = norm()
        self.register_buffer(
            "frequency", 5e5 ** -(torch.arange(HEAD // 2) / (HEAD // 2)), persistent=False
        )

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> Any:
        angle = position[:, None] * self.frequency
        mask = torch.arange(LENGTH, device=token.device) <= position[:, None]
        x = self.embed(token)
        for block in self.blocks:
            x = block(x, position, angle.cos(), angle.sin(), mask)
        return F.linear(self.norm(x), self.embed.weight)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(WORDS, (BATCH, 1)), torch.randint(FILLED, FILLED + 48, (1,))]


def get_init_inputs() -> list[object]:
    return []
