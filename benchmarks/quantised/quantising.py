"""The field problems' models, and how torchao quantises them."""

from pathlib import Path
from typing import Any

import torch
from torchao.quantization import quantize_

from stitch_runtime.importing import import_file


def field(name: str) -> Any:
    return import_file(Path(__file__).parents[1] / "field" / f"{name}.py")


class Untied(torch.nn.Linear):
    """An embedding whose `weight`, which the output layer uses, is quantised on its own."""

    def __init__(self, table: torch.Tensor) -> None:
        super().__init__(table.shape[1], table.shape[0], bias=False, device="meta")
        self.table, self.weight = table, torch.nn.Parameter(table.detach())

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(input, self.table)


def quantise(model: torch.nn.Module, config: Any) -> None:
    """Every linear layer, on the GPU if there is one: torchao packs INT4 nowhere else."""
    quantize_(model.cuda() if torch.cuda.is_available() else model, config)
