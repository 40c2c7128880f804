"""MobileNetV2 (Sandler et al., 2018) at full depth and width, on small images."""

import torch
from torch import nn

STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
STAGES += [(6, 160, 3, 2), (6, 320, 1, 1)]


def unit(channels, filters, size=1, stride=1, groups=1, clamp=True):
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), *[nn.ReLU6()] * clamp)


class Bottleneck(nn.Module):
    def __init__(self, channels, filters, stride, factor):
        super().__init__()
        wide = channels * factor
        self.expand = unit(channels, wide) if factor > 1 else nn.Identity()
        self.depthwise = unit(wide, wide, 3, stride, wide)
        self.project = unit(wide, filters, clamp=False)

    def forward(self, x):
        y = self.project(self.depthwise(self.expand(x)))
        return x + y if x.shape[1:] == y.shape[1:] else y


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks, channels = unit(3, 32, 3, 2), nn.Sequential(), 32
        for factor, filters, repeats, stride in STAGES:
            for number in range(repeats):
                self.blocks.append(Bottleneck(channels, filters, 1 if number else stride, factor))
                channels = filters
        self.last, self.head = unit(channels, 1280), nn.Linear(1280, 100)

    def forward(self, x):
        return self.head(self.last(self.blocks(self.stem(x))).mean((2, 3)))


def get_inputs():
    return [torch.rand(2, 3, 96, 96)]
