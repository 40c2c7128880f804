"""One level of a U-Net, with GroupNorm and a skip connection."""

import torch
from torch import nn


def stage(channels: int, wider: int) -> nn.Sequential:
    conv = nn.Conv2d(channels, wider, 3, padding=1)
    return nn.Sequential(conv, nn.GroupNorm(4, wider), nn.SiLU())


class Model(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.down = stage(3, width)
        self.middle = stage(width, 4 * width)
        self.up = stage(2 * width, width)
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        fine = self.down(images)
        coarse = self.middle(nn.functional.avg_pool2d(fine, 2))
        joined = torch.cat([fine, nn.functional.pixel_shuffle(coarse, 2)], dim=1)
        return self.head(self.up(joined)).log_softmax(dim=1)


def get_init_inputs() -> list[int]:
    return [16, 4]


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(8, 3, 64, 64)]
