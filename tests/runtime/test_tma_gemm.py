"""The TMA GEMM on the shim and on the GPU, called as a hand-written launcher would call it."""

import ctypes

import pytest
import torch
import torch.nn.functional as F

from helpers import edit, write
from stitch_runtime import build, support
from stitch_runtime.generated import target_of

KERNELS = r"""
#include "@support/gemm/activations.cuh"
#include "@support/gemm/tma_gemm.cuh"
#define API extern "C" __attribute__((visibility("default")))
using namespace stitch;

void stitch::fail(const char* text, const char*, const char*) { throw text; }

template <class Tiles, class T>
__launch_bounds__(Tiles::threads, Tiles::blocks_per_sm)
__global__ void kernel(const __grid_constant__ typename Tiles::Operands operands, const T* bias,
                       T* out, int n) {
  Tiles::run(operands, add_bias(bias), [&](int64_t row, int column, auto first, auto... second) {
    constexpr int width = 16 / sizeof(T);
    for (int i = 0; i < width; ++i) first[i] = (first[i] - ... - second[i]);
    store<width>(out + row * n + column * width, first);
  });
}

template <class T>
In<T> matrix(const T* data, int rows, int columns, int row_stride) {
  return {{2, {rows, columns}, {row_stride, 1}}, data};
}

template <class T, class Projections, class... Tile>
const char* gemm(T* x, T* w, T* b, T* out, int m, int n, int k, int stride) try {
  using Tiles = TmaGemm<T, T, Projections, Tile...>;
  In<T> weights[Projections::kCount];
  for (int i = 0; i < Projections::kCount; w += Projections::size(i++) * k)
    weights[i] = matrix(w, Projections::kCount == 1 ? n : Projections::size(i), k, k);
  Tiles::launch(kernel<Tiles, T>, nullptr, matrix(x, m, k, stride), weights, b, out, n);
  return cudaGetErrorString(cudaGetLastError());
} catch (const char* text) {
  return text;
}

#define CASE(name, T, ...)                                                          \
  API const char* name(T* x, T* w, T* b, T* out, int m, int n, int k, int stride) { \
    return gemm<T, __VA_ARGS__>(x, w, b, out, m, n, k, stride);                     \
  }
CASE(three, bfloat16, Concatenated<136, 8, 120>, PingPong<128, 96>)
using Split = SplitK<Cooperative<64, 64, 401>, 4>;
CASE(small, float16, Concatenated<264>, Cooperative<32, 32, 300>, Split, Cooperative<64, 96>)
CASE(gated, float16, Gated<264>, SplitK<Cooperative<64, 64, 1>, 2>, Cooperative<192, 192>)
CASE(tf32, float, Concatenated<264>, Cooperative<128, 256>)

__global__ void gelu_kernel(float* x) { x[blockIdx.x] = gelu_16bit(x[blockIdx.x]); }
API void gelu(float* x, int n) { gelu_kernel<<<n, 1>>>(x); }
"""
TYPES = {"three": torch.bfloat16, "small": torch.half, "gated": torch.half, "tf32": torch.float}
N = 264


def source_in(folder):
    support.install(folder)
    return write(folder / "kernels.cu", KERNELS.replace("@support", support.folder_name()))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return source_in(tmp_path_factory.mktemp("tma"))


def run(library, case, m, n, k, device="cpu", gap=8):
    """The status, the result, and the right one. Small integers make every sum exact."""
    torch.manual_seed(0)
    rows = 2 * n if case == "gated" else n
    shapes = [(m, k + gap), (rows, k), (rows,)]
    x, weight, bias = (torch.randint(-3, 4, s, device=device).to(TYPES[case]) for s in shapes)
    x[:, k:] = torch.nan
    out = x.new_full((m + 1, n), torch.inf)
    function = getattr(ctypes.CDLL(library), case)
    function.restype = ctypes.c_char_p
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, weight, bias, out))
    status = function(*pointers, m, n, k, k + gap).decode()
    wanted = F.linear(x[:, :k].double(), weight.double(), bias.double())
    assert out[m].isinf().all()
    wanted = wanted[:, :n] - wanted[:, n:] if case == "gated" else wanted
    return status, out[:m], wanted.to(x.dtype)


def assert_exact(library, *problem):
    status, result, wanted = run(library, *problem)
    assert status == "no error" and torch.equal(result, wanted)


@pytest.mark.parametrize("order", ["forward", "reverse"])
@pytest.mark.parametrize("case", TYPES)
def test_every_tail_and_several_tiles_for_each_block(source, device, case, order, monkeypatch):
    monkeypatch.setenv("STITCH_HOST_ORDER", order)
    library = build.build(source, target_of(torch.device(device)))
    large = [(25003, 1096)] * (device == "cuda")
    for m, k in [(401, 136), (41, 72), (1, 1608), (2200, 8), (0, 64), *large]:
        assert_exact(library, case, m, N, k, device)


def test_the_path_for_other_gpus(source, device):
    """Its PTX runs on any GPU, and the shim's run only shows that it builds."""
    library = build.build(source, "sm_80")
    assert library.is_file()
    for case in TYPES if device == "cuda" else ():
        assert_exact(library, case, 401, N, 136, device)


def test_operands_that_tma_cannot_read_are_refused(source):
    library = build.build(source, build.HOST)
    assert "multiples of 16 bytes" in run(library, "small", 4, N, 64, gap=4)[0]
    assert "multiples of 16 bytes" in run(library, "small", 4, N, 60, gap=4)[0]
    assert "written for" in run(library, "small", 4, 16, 64)[0]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("ring_.wait_full();", ""),
        ("wgmma_wait<!Tile::kPromotes>", "wgmma_wait<2>"),
        ("if (Tile::kInFlight > 1) turns_.take();", ""),
    ],
)
def test_the_shim_shows_a_missing_wait(tmp_path, right, wrong, monkeypatch):
    source = source_in(tmp_path)
    edit(source, "CASE(small", "// ")
    edit(source, "CASE(gated", "// ")
    edit(source, "CASE(tf32", "// ")
    edit(tmp_path / support.folder_name() / "gemm/tma_mainloop.cuh", right, wrong)
    library, passes = build.build(source, build.HOST), []
    for order in ("forward", "reverse"):
        monkeypatch.setenv("STITCH_HOST_ORDER", order)
        status, result, wanted = run(library, "three", 201, N, 648)
        passes.append(status == "no error" and torch.equal(result, wanted))
    assert not all(passes)


def test_gelu_is_exact_to_16_bits_for_every_16_bit_input(source, device):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device)
    x = torch.cat([bits.view(dtype).float() for dtype in (torch.half, torch.bfloat16)])
    result = x.clone()
    library = ctypes.CDLL(build.build(source, target_of(x.device)))
    library.gelu(ctypes.c_void_p(result.data_ptr()), len(x))
    exact = x.double() * torch.special.erfc(-x.double() / 2**0.5) / 2
    # The second term is what float32's 1 + erf loses, and nothing is allowed for far down the tail.
    allowed = 5e-5 * exact.abs() + 2**-24 * x.abs().clamp(max=6) + 1e-44
    assert ((result - exact).abs() <= allowed)[x.isfinite()].all()
    special = ~x.isfinite()
    torch.testing.assert_close(result[special].double(), exact[special], equal_nan=True)
