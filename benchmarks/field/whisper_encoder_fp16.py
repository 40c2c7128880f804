"""Six layers of Whisper small's encoder in float16, on four clips."""

from importlib import import_module
from typing import Any

import torch


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        transformers = import_module("transformers")
        config = transformers.WhisperConfig(
            d_model=768, encoder_layers=6, encoder_attention_heads=12, encoder_ffn_dim=3072
        )
        whisper = import_module("transformers.models.whisper.modeling_whisper")
        self.net = whisper.WhisperEncoder(config).half()

    def forward(self, mel: torch.Tensor) -> Any:
        return self.net(mel).last_hidden_state


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(4, 80, 3000).half()]


def get_init_inputs() -> list[object]:
    return []
