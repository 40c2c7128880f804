"""`stitch build --bundle`, and the C++ example that runs its result."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from helpers import ROOT, assert_matches, job, write
from stitch_runtime.importing import import_file
from stitch_server.cli import invoke

pytestmark = pytest.mark.usefixtures("warm_commands")
SOURCE = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self, power=2):
            super().__init__()
            self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
            self.register_buffer("shift", torch.arange(3.0), persistent=False)
            self.power = power

        def forward(self, x):
            scale = torch.tensor([1.0, -2.0, 3.0], device=x.device)
            return (self.conv(x).mean((2, 3)) * scale + self.shift) ** self.power

    def get_inputs():
        return [torch.randn(4, 2, 5, 5)]

    def trained():
        torch.manual_seed(7)
        return Model(), get_inputs()

    def another():
        return Model(power=3), get_inputs()
    """


@pytest.fixture(scope="module")
def source(pool, tmp_path_factory):
    path = write(tmp_path_factory.mktemp("bundled") / "model.py", SOURCE)
    assert job(pool, "run", path).correct
    return path


def build(source, folder, *more):
    wrapper = str(source.with_name("model_cuda.py"))
    return invoke(["build", wrapper, "--arch=host", f"--bundle={folder}", "--json", *more])


def test_the_example_runs_a_bundle_without_python(source, tmp_path):
    assert build(source, tmp_path, f"--inputs={source}:trained") == 0
    model, (x,) = import_file(source).trained()
    assert torch.equal(load_file(tmp_path / "weights.safetensors")["conv.bias"], model.conv.bias)
    x.numpy().tofile(tmp_path / "x")
    example = ROOT / "examples/run_bundle.cpp"
    for command in (
        ["g++", example, "-I.", "-L.", "-lhost", "-Wl,-rpath=.", "-o", "run"],
        ["./run", "weights.safetensors", "x", "y", "48"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    result = torch.frombuffer(bytearray((tmp_path / "y").read_bytes()), dtype=torch.float32)
    assert_matches(result.view(4, 3), model(x).detach())


@pytest.mark.parametrize(
    ("function", "cause"), [(None, "needs --inputs"), ("another", "does not compute what was")]
)
def test_weights_of_no_module_or_of_another_are_refused(source, tmp_path, capsys, function, cause):
    assert build(source, tmp_path, *[f"--inputs={source}:{function}"] * bool(function)) == 2
    assert cause in json.loads(capsys.readouterr().out)["findings"][0]["message"]
    assert not [*tmp_path.iterdir()]
