"""A module with planted faults, which a profile must find on their lines."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import nn

from stitch_runtime.binding import target_of
from stitch_runtime.build import build

SIZE = 4096


@cache
def library(device):
    return ctypes.CDLL(str(build(Path(__file__).with_suffix(".cu"), target_of(device))))


def arguments(x, out):
    stream = torch.cuda.current_stream().cuda_stream
    return *map(ctypes.c_void_p, (x.data_ptr(), out.data_ptr())), SIZE, ctypes.c_void_p(stream)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(SIZE, SIZE)
        self.head = nn.Linear(SIZE, 16)

    def forward(self, x):
        a, b, c = (torch.empty_like(x) for _ in range(3))
        library(x.device).launch(0, *arguments(x, a))  # planted: uncoalesced
        library(x.device).launch(1, *arguments(a, b))  # planted: bank conflicts
        library(x.device).launch(2, *arguments(b, c))  # planted: spills
        y = self.wide(c)  # planted: slow
        scale = y.abs().max().item()  # planted: sync
        shift = torch.arange(16.0).to(x.device)  # planted: copy
        return self.head(y / scale) + shift


def get_inputs():
    return [torch.randn(SIZE, SIZE)]
