"""What is planned for GPUs that are described by their own figures, and that it fits them."""

import re
import subprocess
from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Function, kinds, planned, stitch
from stitch_agents.planner.devices import for_device
from stitch_compiler.options import Options
from stitch_profiles.gpus import Device
from stitch_runtime.build import toolchain

GPUS = {
    "T4": Device("Tesla T4", (7, 5), 40, 1.59e9, 320e9),
    "A100": Device("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1.41e9, 2039e9),
    "A10": Device("NVIDIA A10", (8, 6), 72, 1.695e9, 600e9),
    "RTX 4090": Device("NVIDIA GeForce RTX 4090", (8, 9), 128, 2.52e9, 1008e9),
    "H100": Device("NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98e9, 3350e9),
    "H100 MIG": Device("NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), 16, 1.98e9, 419e9),
    "H200": Device("NVIDIA H200", (9, 0), 132, 1.98e9, 4800e9),
    "B200": Device("NVIDIA B200", (10, 0), 148, 1.965e9, 7700e9),
    "RTX 5090": Device("NVIDIA GeForce RTX 5090", (12, 0), 170, 2.41e9, 1792e9),
}
SHARED_KB = {"T4": 64, "A100": 163, "A10": 99, "RTX 4090": 99, "H100": 227, "B200": 227}
SHARED_KB["RTX 5090"] = 99
"""For one block, from the table of compute capabilities in the CUDA Programming Guide."""


def options_for(gpu, **given):
    options = asdict(for_device(Options(**given), GPUS[gpu]))
    return {"precision": options.pop("precision"), "options": options}


@pytest.mark.parametrize("gpu", ["H100", "H100 MIG", "H200"])
def test_a_hopper_gpu_has_the_defaults(gpu):
    sms, name = GPUS[gpu].multiprocessors, GPUS[gpu].name
    assert for_device(Options(), GPUS[gpu]) == Options(sms=sms, hopper_sms=sms, gpu=name)


@pytest.mark.parametrize(
    ("gpu", "pays"),
    [("A100", True), ("B200", True), ("A10", False), ("RTX 4090", False), ("RTX 5090", False)],
)
def test_float32_is_split_only_where_that_is_faster(gpu, pays):
    module = Function(
        lambda m, x, y: (m.fc(x), m.conv(y)), fc=nn.Linear(512, 512), conv=nn.Conv2d(64, 64, 3)
    )
    x, y = torch.empty(512, 512), torch.empty(8, 64, 32, 32)
    made = planned(module, x, y, **options_for(gpu, tf32_convolutions=False))
    assert {"matmul", "convolution"} & {*kinds(made)} == (
        set() if pays else {"matmul", "convolution"}
    )


def test_a_t4_gets_no_bfloat16_and_refuses_a_program_that_has_it():
    module, x = nn.Conv2d(256, 256, 3), torch.empty(1, 256, 8, 8)
    own = planned(module, x, **options_for("T4", precision="fast"))
    assert not own.uses_16_bits and own.needs == []
    other = planned(module, x, precision="fast", options={"tensor_cores": "never"})
    assert other.uses_16_bits and other.needs == ["sm_80"]


def network(m, x, q, image, sequence, x16, q16):
    attention = F.scaled_dot_product_attention(q, q, q)
    gate, up = m.half_fc(x16).chunk(2, -1)
    half = F.silu(gate) * up, F.scaled_dot_product_attention(q16, q16, q16)
    return m.fc(x).relu(), attention, m.conv(image).relu(), m.lstm(sequence)[0], half


# Those that take the largest tiles.
SHAPES = ((4096, 1024), (2, 8, 512, 128), (16, 128, 32, 32), (4, 8, 256))
# mma.sync needs registers for B, where wgmma reads shared memory. So off Hopper the largest tiles
# spill a few, and attention with heads of 128 up to two hundred, on Blackwell.
MOST_SPILLED, MOST_SPILLED_BY_ATTENTION = 96, 832


@pytest.mark.parametrize("gpu", SHARED_KB)
def test_kernels_fit_the_gpu(tmp_path, gpu, optimising_nvcc):
    arch = "sm_{}{}".format(*GPUS[gpu].capability)
    layers = {"fc": nn.Linear(1024, 1024), "conv": nn.Conv2d(128, 64, 3, padding=1)}
    module = Function(
        network, **layers, lstm=nn.LSTM(256, 256), half_fc=nn.Linear(1024, 1024).half()
    )
    inputs = [*map(torch.empty, SHAPES), *(torch.empty(shape).half() for shape in SHAPES[:2])]
    # An H100 gets every kind of kernel, and its modules may be shipped to any GPU from sm_80.
    chosen = options_for("T4" if gpu == "T4" else "H100")
    with torch.no_grad():
        cuda = stitch(tmp_path, module, *inputs, **chosen).cuda
    text = cuda.read_text()
    found = {*re.findall(r"= ((?:Tma)?(?:Gemm|Attention)|DirectConv)<", text)}
    assert len(found) == (0 if gpu == "T4" else 5), found
    # The TMA kernels take dynamic shared memory on Hopper only, and assert their own limit.
    configs = re.findall(r"struct (\w+_config) \{[^}]*Tiles = (?!Tma)", text)
    assert len(configs) >= 3 or gpu == "T4"
    text = text.replace("library/recurrent.cuh", "library/recurrent.cu")
    for config in configs:
        text += f"static_assert({config}::Tiles::shared_bytes <= {SHARED_KB[gpu]} << 10);\n"
    cuda.write_text(text)

    cubin, nvcc = tmp_path / "kernels.cubin", toolchain.find_nvcc()
    flags = [toolchain.arch_flag(arch), "-std=c++17", "-Xptxas=-v", "-cubin"]
    done = subprocess.run(
        [*nvcc.command, *flags, cuda, "-o", cubin], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    spills = re.findall(r"properties for (\S+)\n.* (\d+) bytes spill stores", done.stderr)
    assert len(spills) > len(configs)
    for kernel, spilled in spills:
        most = MOST_SPILLED_BY_ATTENTION if "attention" in kernel else MOST_SPILLED
        assert int(spilled) <= (0 if gpu == "H100" else most), kernel
    # An instruction that the GPU lacks becomes a call into the driver, with a large stack.
    symbols = subprocess.check_output(["readelf", "--syms", "--wide", cubin], text=True)
    assert "resident_kernel" in symbols and re.findall(r"FUNC .* UND (\S+)", symbols) == []
