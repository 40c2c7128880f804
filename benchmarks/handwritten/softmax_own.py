"""Runs softmax_own.cu."""

import ctypes
from pathlib import Path

import torch
from torch import nn

from stitch_runtime.build import build
from stitch_runtime.generated import target_of


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        source = Path(__file__).with_name("softmax_own.cu")
        library = build(source, target_of(torch.device("cuda")))
        self.launch = ctypes.CDLL(str(library)).launch
        self.launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_long] * 2

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits.contiguous()
        out = torch.empty_like(logits)
        self.launch(logits.data_ptr(), out.data_ptr(), *logits.shape)
        return out
