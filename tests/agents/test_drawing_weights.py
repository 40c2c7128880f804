"""Weights that stay where they were drawn equal those that were copied back."""

import torch
from torch import nn

from stitch_agents.models import gpu_init


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.twice, self.scaled = (nn.Linear(8, 8) for _ in range(3))
        nn.init.normal_(self.twice.weight)
        self.scaled.weight.data.mul_(3)
        self.cast, self.replaced = nn.Linear(8, 8).half(), nn.Linear(8, 8)
        self.replaced.weight.data = torch.ones(8, 8)
        self.viewed = nn.Parameter(torch.empty(8, 8))
        self.register_buffer("row", self.viewed.detach()[0])
        nn.init.normal_(self.viewed)


def test_whatever_a_constructor_reads_has_its_values(monkeypatch, device):
    monkeypatch.setattr(gpu_init, "LARGE", 64)
    built = []
    for stays in (False, True):
        torch.manual_seed(0)
        with (mode := gpu_init.Drawing(str(device), stays=stays)):
            module = Reading()
        before = {name: p.data_ptr() for name, p in module.named_parameters()}
        mode.hand_over()
        stayed = [name for name, p in module.named_parameters() if p.data_ptr() != before[name]]
        built.append(module.to(device).state_dict())
    assert stayed == ["plain.weight", "twice.weight"]
    torch.testing.assert_close(*built, rtol=0, atol=0)
