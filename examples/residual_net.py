"""A small residual network for 32x32 images, with squeeze-and-excitation."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, channels: int, wider: int) -> None:
        super().__init__()
        stride = 1 if wider == channels else 2
        self.conv1 = nn.Conv2d(channels, wider, 3, stride, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(wider)
        self.conv2 = nn.Conv2d(wider, wider, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(wider)
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(channels, wider, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.relu(self.norm1(self.conv1(x)))
        return torch.relu(self.norm2(self.conv2(y)) + self.skip(x))


class Model(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.blocks = nn.Sequential(Block(32, 32), Block(32, 64), Block(64, 128))
        self.excite = nn.Sequential(nn.Linear(128, 16), nn.ReLU(), nn.Linear(16, 128), nn.Sigmoid())
        self.head = nn.Linear(128, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.stem(images))
        x = x * self.excite(x.mean((2, 3)))[:, :, None, None]
        return self.head(x.amax((2, 3))).softmax(-1)


def get_init_inputs() -> list[int]:
    return [10]


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(64, 3, 32, 32)]
