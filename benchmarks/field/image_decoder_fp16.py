"""The decoder of a latent diffusion model in float16: 64x64 latents to a 512x512 image."""

from typing import Any

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.GroupNorm(32, before),
            nn.SiLU(),
            nn.Conv2d(before, after, 3, padding=1),
            nn.GroupNorm(32, after),
            nn.SiLU(),
            nn.Conv2d(after, after, 3, padding=1),
        )
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: torch.Tensor) -> Any:
        return self.skip(x) + self.body(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(4, 512, 3, padding=1)]
        before = 512
        for stage, after in enumerate((512, 512, 256, 128)):
            layers += [Residual(before, after), Residual(after, after)]
            if stage < 3:
                layers += [nn.Upsample(scale_factor=2), nn.Conv2d(after, after, 3, padding=1)]
            before = after
        layers += [nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 3, 3, padding=1)]
        self.net = nn.Sequential(*layers).half()
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, latents: torch.Tensor) -> Any:
        return self.net(latents)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(1, 4, 64, 64).half()]


def get_init_inputs() -> list[object]:
    return []
