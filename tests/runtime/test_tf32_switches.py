"""Switches outside PyTorch's precision flags that keep eager's convolutions in float32."""

import runpy

import torch

from stitch_runtime import abi, requirements


def test_without_cudnn_a_convolution_is_as_exact_as_a_matmul(monkeypatch):
    assert requirements.precision_flags() == abi.TF32_CONV
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert requirements.precision_flags() == 0


def test_nvidias_override_turns_tf32_off(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert runpy.run_path(requirements.__file__)["precision_flags"]() == 0
