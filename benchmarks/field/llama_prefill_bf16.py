"""Four layers of Llama 3.2 1B's shape in bfloat16, on a prompt of 2,048 tokens."""

from importlib import import_module
from typing import Any

import torch


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        transformers = import_module("transformers")
        config = transformers.LlamaConfig(
            vocab_size=32_000,
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=4,
            num_attention_heads=32,
            num_key_value_heads=8,
            use_cache=False,
        )
        self.net = transformers.LlamaModel(config).bfloat16()

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.net(input_ids=tokens).last_hidden_state


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(32_000, (1, 2048))]


def get_init_inputs() -> list[object]:
    return []
