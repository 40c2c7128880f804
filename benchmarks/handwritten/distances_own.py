"""Runs distances_own.cu."""

import ctypes
from pathlib import Path

import torch
from torch import nn

from stitch_runtime.build import build
from stitch_runtime.generated import target_of


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        source = Path(__file__).with_name("distances_own.cu")
        library = build(source, target_of(torch.device("cuda")))
        self.launch = ctypes.CDLL(str(library)).launch
        self.launch.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 3

    def forward(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        queries, keys = queries.contiguous(), keys.contiguous()
        out = queries.new_empty(len(queries), len(keys))
        self.launch(queries.data_ptr(), keys.data_ptr(), out.data_ptr(), len(queries), *keys.shape)
        return out
