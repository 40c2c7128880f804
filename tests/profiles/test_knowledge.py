"""Cards, kernel names, and where kernels are defined."""

import pytest

from helpers import line_with, write
from stitch_profiles import gpus
from stitch_profiles.gpus import Device
from stitch_profiles.sources import Definitions, short_name


@pytest.mark.parametrize(
    "device",
    [
        Device("Tesla T4", (7, 5), 40, 1.59e9, 320e9),
        Device("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1.41e9, 2039e9),
        Device("NVIDIA A100 80GB PCIe", (8, 0), 108, 1.41e9, 1935e9),
        Device("NVIDIA A100-PCIE-40GB", (8, 0), 108, 1.41e9, 1555e9),
        Device("NVIDIA L4", (8, 9), 58, 2.04e9, 300e9),
        Device("NVIDIA GeForce RTX 4090", (8, 9), 128, 2.52e9, 1008e9),
        Device("NVIDIA H100 PCIe", (9, 0), 114, 1.755e9, 2039e9),
        Device("NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98e9, 3352e9),
        Device("NVIDIA H200", (9, 0), 132, 1.98e9, 4814e9),
        Device("NVIDIA B200", (10, 0), 148, 1.965e9, 7672e9),
    ],
    ids=lambda device: device.name,
)
def test_each_data_sheet_agrees_with_its_devices_clocks(device):
    sheet, derived = gpus.from_sheet(device.name), gpus.from_device(device)
    assert gpus.gpu_of(device) == sheet
    for rate in ("bandwidth", "float64", "float32", "tf32", "half"):
        assert getattr(derived, rate) == pytest.approx(getattr(sheet, rate), rel=0.1), rate


@pytest.mark.parametrize(
    "name",
    ["NVIDIA L40S", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"],
)
def test_a_card_with_a_similar_name_is_read_from_the_device(name):
    assert gpus.gpu_of(Device(name, (8, 9), 10, 1e9, 100e9)).bandwidth == 100
    assert gpus.gpu_of(Device(name)) is None


@pytest.mark.parametrize(
    ("demangled", "short"),
    [
        ("scale(float const*, float*)", "scale"),
        ("void ns::<unnamed>::scale<(int)4, a::b<float>>(T1, int)", "scale"),
        ("void (anonymous namespace)::scale<f()::{lambda(float)#1}>(int)", "scale"),
        ("sm90_xmma_gemm_5x_cublas", "sm90_xmma_gemm_5x_cublas"),
    ],
)
def test_short_names(demangled, short):
    assert short_name(demangled) == short


def test_definitions_in_cuda_in_python_strings_and_in_triton(tmp_path):
    cuda = write(
        tmp_path / "k.cu",
        r"""
        __global__ void bounded(float* x);
        // __global__ void bounded(float* x) {}
        template <int N>
        __global__ void __launch_bounds__(256, (N + 1) / 2)
        bounded(float* x) {}
        extern "C" __global__ static void reduce_kernel(float* x,
                                                        int n) {}
        void stitch::define(Program& p) { p.step("gr\303\266\303\237e", "m.py:3", Linear{}); }
        """,
    )
    python = write(
        tmp_path / "m.py",
        '''
        SOURCE = """__global__ void inlined(float* x) {
            x[0] = 1;
        }"""
        @triton.jit
        def fused(x): ...
        ''',
    )
    found = Definitions([cuda, python])
    assert found.kernel("void bounded<2>(float*)").line == line_with(cuda, "__launch_bounds__")
    assert found.kernel("reduce_kernel(float*, int)").line == line_with(cuda, "reduce_kernel")
    assert found.kernel("void at::native::reduce_kernel<512>(T)") is None
    assert found.kernel("fused").line == line_with(python, "def fused")
    assert found.embedded("x[0] = 1;", found.kernel("inlined(float*)")).line == 2
    assert found.step("größe").line == line_with(cuda, "p.step")
