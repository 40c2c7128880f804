"""Runs norm_own.cu: on the GPU if there is one, and else on the host shim."""

import ctypes
from pathlib import Path

import torch
from torch import nn

from stitch_runtime.build import build
from stitch_runtime.generated import target_of


def library():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return build(Path(__file__).with_name("norm_own.cu"), target_of(device))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.launch = ctypes.CDLL(library()).launch
        self.launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_long] * 2

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        self.launch(x.data_ptr(), out.data_ptr(), *x.shape)
        return out
