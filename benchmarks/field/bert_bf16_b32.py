"""BERT-base in bfloat16, on 32 padded texts of 128 tokens."""

from importlib import import_module
from typing import Any

import torch


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        transformers = import_module("transformers")
        self.net = transformers.BertModel(transformers.BertConfig()).bfloat16()

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> Any:
        return self.net(input_ids=tokens, attention_mask=mask).last_hidden_state


def get_inputs() -> list[torch.Tensor]:
    lengths = torch.randint(64, 128, (32, 1))
    return [torch.randint(30_000, (32, 128)), (torch.arange(128) < lengths).long()]


def get_init_inputs() -> list[object]:
    return []
