"""What fuses, what is shared, and what the generated text looks like."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import ROOT, Function, kinds, planned, stitch
from stitch_compiler.emit.cpp import Names, comment, string
from stitch_compiler.emit.generated_module import emit
from stitch_runtime.build.toolchain import find_nvcc
from stitch_runtime.importing import import_file
from stitch_runtime.source.steps import outline

IMAGES = torch.randn(2, 8, 6, 8)


def conv_block():
    return {"conv": nn.Conv2d(8, 8, 3, padding=1), "norm": nn.BatchNorm2d(8), "fc": nn.Linear(8, 8)}


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (lambda m, x: (x.sin() * 2 + x).sigmoid(), "kernel"),
        (lambda m, x: (x * 2).softmax(-1) + 1, "kernel"),
        (lambda m, x: F.max_pool2d(x.softmax(1), 2), "kernel kernel"),
        (lambda m, x: x.softmax(1).sum(2), "kernel kernel"),
        (lambda m, x: (x.softmax(1) * x).sum(1), "kernel"),
        (lambda m, x: F.silu(F.group_norm(x + 1, 2)), "kernel"),
        (lambda m, x: F.layer_norm(x + x.cos(), (8,)), "kernel"),
        (lambda m, x: F.max_pool2d(m.norm(x).relu(), 2).flatten(1), "kernel"),
        (lambda m, x: torch.cat([x.exp(), x[:, :2]], 1).transpose(1, 2) * 2, "kernel"),
        (lambda m, x: (m.fc(x) + x).relu().flatten(1), "matmul"),
        (lambda m, x: x.flatten(2) @ x.flatten(2).transpose(1, 2), "matmul"),
        (lambda m, x: (x @ x.transpose(2, 3)).relu(), "kernel"),
        (lambda m, x: F.gelu(m.fc(x)), "matmul kernel"),
        (lambda m, x: F.relu6(m.norm(m.conv(x)) + x).mean((2, 3)), "kernel convolution kernel"),
        (
            lambda m, x: m.conv(m.conv(x).relu()).amax((2, 3)),
            "kernel convolution convolution kernel",
        ),
        (lambda m, x: x.exp().cumsum(1).sin(), "kernel kernel"),
        (lambda m, x: x.exp().sort(1).values.sin(), "kernel fallback kernel"),
    ],
)
def test_steps(function, steps):
    assert kinds(planned(Function(function, **conv_block()), IMAGES)) == steps.split()


@pytest.mark.parametrize(
    ("tensor_cores", "steps", "in_last"),
    [("never", "kernel convolution kernel", 2), ("always", "kernel kernel", 1)],
)
def test_a_relu6_goes_to_the_first_generated_kernel(tensor_cores, steps, in_last):
    layers = [nn.Conv2d(8, 16, 1), nn.ReLU6(), nn.Conv2d(16, 16, 3, padding=1, groups=16)]
    module = Function(lambda m, x: m.net(x), net=nn.Sequential(*layers))
    made = planned(module, IMAGES, options={"tensor_cores": tensor_cores})
    assert kinds(made) == steps.split()
    assert (made.steps[-1].id, len(made.steps[-1].origins)) == ("net.2", in_last)


def test_squeeze_and_excite_needs_no_library(check):
    def function(m, x):
        return x * F.hardsigmoid(m.excite(m.squeeze(x.mean((2, 3), keepdim=True)).relu()))

    pair = check(function, IMAGES, squeeze=nn.Conv2d(8, 12, 1), excite=nn.Conv2d(12, 8, 1))
    assert kinds(pair.plan) == ["kernel"] * 4


def test_a_fast_product_writes_a_float32_result_itself(check):
    x, linear = torch.randn(4, 32), nn.Linear(32, 16)
    pair = check(lambda m, x: m.fc(x), x, precision="fast", tolerance=2e-2, fc=linear)
    assert kinds(pair.plan) == ["kernel", "matmul"]


def test_vectors_are_stored_whole(tmp_path):
    pair = stitch(tmp_path, Function(lambda _, x: (x.half() * 2, x.mT.contiguous() * 3)), IMAGES)
    ptx = tmp_path / "case.ptx"
    subprocess.run([find_nvcc().path, "-arch=sm_80", "-ptx", pair.cuda, "-o", ptx], check=True)
    stores = re.findall(r"st\.global\.(\w+)", ptx.read_text())
    assert stores and {*stores} <= {"v2", "v4"}


def test_work_on_weights_alone_moves_to_prepare():
    made = planned(Function(lambda m, x: x * m.w.exp().softmax(0), w=torch.randn(8)), IMAGES)
    assert [step.kind for step in made.steps] == ["prepare", "kernel"]


def text_of(made, folder):
    return emit(made, Path(__file__), "Function", folder / "case_cuda.py")


def test_repeated_layers_share_one_kernel(tmp_path):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(6)))
    cuda = text_of(planned(Function(lambda m, x: m.net(x), net=layers), IMAGES), tmp_path).cuda
    assert cuda.count("__global__") == 1
    assert cuda.count("float sum") == 2, "one pass for the mean, and one for the variance"
    assert sum(bool(step.site.kernels) for step in outline(cuda).steps) == 6


def test_names_from_user_code_stay_text():
    assert string('a"b\\\né') == '"a\\042b\\134\\012\\303\\251"'
    assert comment("x = 1 \\\n#error \\") == "x = 1 \\ #error"
    names = Names()
    wanted = ["0.weight", "int", "größe", "__init__", "a.b", "a_b", "层"]
    assert [names.new(name) for name in wanted] == [
        *("t0_weight", "int_2", "groe", "init", "a_b", "a_b_2", "t")
    ]


def test_short_rows_are_unrolled_whole_and_ragged_ones_are_not(check):
    def function(_, x):
        return x.softmax(1), F.layer_norm(x, (96,)), x[..., :92].softmax(-1)

    text = check(function, torch.randn(2, 64, 96)).cuda.read_text()
    kernels = text.split("__global__")[1:]
    assert ["step * threads::size" in kernel for kernel in kernels] == [True, True, False]


@pytest.mark.parametrize("name", ["gated_mlp", "unet"])
def test_snapshot(name):
    """Read the difference, and then run with UPDATE_SNAPSHOTS=1 to accept it."""
    source = ROOT / "examples" / f"{name}.py"
    example = import_file(source)
    made = planned(example.Model(*example.get_init_inputs()), *example.get_inputs())
    pair = emit(made, source, "Model", source.with_name(f"{name}_cuda.py"))
    for suffix, text in ((".cu", pair.cuda), (".py", pair.module)):
        stable = re.sub(r"stitch_[0-9a-f]{8}/", "stitch_VERSION/", text)
        stable = re.sub(r'(?m)^    "generated": .*$', '    "generated": {},', stable)
        snapshot = Path(__file__).with_name("snapshots") / f"{name}_cuda{suffix}"
        if os.environ.get("UPDATE_SNAPSHOTS"):
            snapshot.write_text(stable)
        assert stable == snapshot.read_text()
