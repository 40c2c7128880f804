"""ViT-B/16 in bfloat16."""

from importlib import import_module
from typing import Any

import torch


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        timm = import_module("timm")
        self.net = timm.create_model("vit_base_patch16_224").bfloat16()

    def forward(self, images: torch.Tensor) -> Any:
        return self.net(images)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(32, 3, 224, 224).bfloat16()]


def get_init_inputs() -> list[object]:
    return []
