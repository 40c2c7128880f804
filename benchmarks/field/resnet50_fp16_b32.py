"""ResNet-50 in float16, channels-last."""

from importlib import import_module
from typing import Any

import torch


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torchvision = import_module("torchvision")
        self.net = torchvision.models.resnet50().half().to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> Any:
        return self.net(images)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(32, 3, 224, 224).half().contiguous(memory_format=torch.channels_last)]


def get_init_inputs() -> list[object]:
    return []
