"""A `forward` that asks where its tensors are is captured on the device that it is stitched for."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from helpers import Function, job, write
from stitch_compiler.frontends.capture import capture, depends_on_device
from stitch_compiler.frontends.export import Call

META = torch.device("meta")


def test_only_other_arithmetic_counts_as_depending_on_the_device():
    def plain(m, x):
        return m.rnn(m.norm(m.fc(x)))[0] + m.tied(x) + torch.ones(4, device=x.device)

    parts = {"fc": nn.Linear(4, 4), "tied": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
    module = Function(plain, rnn=nn.GRU(4, 4), **parts).eval()
    module.tied.weight = weight = module.fc.weight
    assert not depends_on_device(module, Call.of(module, (torch.randn(3, 4),), {}), META)
    assert module.tied.weight is weight and module(torch.randn(3, 4)).is_cpu

    module = Function(lambda _, x: x.sin() if x.is_cpu else x.cos())
    example = Call.of(module, (torch.randn(3, 4),), {})
    assert depends_on_device(module, example, META)
    captured = capture(module, replace(example, device=META))
    assert [origin.operator for origin in captured.origins.values()] == ["cos"]


@pytest.mark.gpu
def test_a_branch_on_is_cuda_is_stitched_as_a_gpu_takes_it(tmp_path, pool):
    source = """
        import torch

        class Model(torch.nn.Module):
            def forward(self, x):
                return x.cos() if x.is_cuda else x.sin()

        def get_inputs():
            return [torch.randn(3, 4)]
    """
    result = job(pool, "run", write(tmp_path / "model.py", source))
    assert result.status == 0, result.findings
    assert "cosf(" in (tmp_path / "model_cuda.cu").read_text().replace("cos(", "cosf(")
