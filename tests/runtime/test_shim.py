"""Hand-written kernels on the host, and on the GPU to show that the shim means the same."""

import ctypes

import pytest
import torch

from helpers import write
from stitch_runtime import build
from stitch_runtime.build.hostify import hostify
from stitch_runtime.generated import target_of

KERNELS = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define API extern "C" __attribute__((visibility("default")))

template <bool Barrier>
__global__ void reverse(float* x) {
  extern __shared__ float tile[];
  tile[threadIdx.x] = x[threadIdx.x];
  if (Barrier) __syncthreads();
  x[threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x];
}

__global__ void warps(float* x) {
  const int t = threadIdx.y * blockDim.x + threadIdx.x;
  float scan = x[t];
  for (int d = 1; d < 32; d *= 2) {
    const float below = __shfl_up_sync(~0u, scan, d);
    if (t % 32 >= d) scan += below;
  }
  x[t] = scan + __popc(__ballot_sync(~0u, t % 3 == 0)) + __shfl_sync(~0u, float(t), 1, 8);
}

__global__ void count(float* x) { atomicAdd(x + blockIdx.y, 1.0f); }
__global__ void as_half(float* x) { x[blockIdx.x] = float(__half(x[blockIdx.x])); }
__global__ void as_bfloat(float* x) { x[blockIdx.x] = float(__nv_bfloat16(x[blockIdx.x])); }

__global__ void stuck(float*) {
  if (threadIdx.x == 0) __syncthreads(); else __syncwarp();
}

API int run(int which, float* x, int n) {
  if (which == 0) reverse<true><<<1, n, n * sizeof(float)>>>(x);
  if (which == 1) reverse<false><<<1, n, n * sizeof(float)>>>(x);
  if (which == 2) warps<<<1, dim3(16, n / 16)>>>(x);
  if (which == 3) count<<<dim3(3, n), 50>>>(x);
  if (which == 4) as_half<<<n, 1>>>(x);
  if (which == 5) as_bfloat<<<n, 1>>>(x);
  if (which == 6) stuck<<<1, 32>>>(x);
  if (which == 7) count<<<1, 2000>>>(x);
  return cudaGetLastError();
}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = write(tmp_path_factory.mktemp("shim") / "kernels.cu", KERNELS)

    def launch(which, x, status=0):
        library, result = ctypes.CDLL(build.build(source, target_of(x.device))), x.clone()
        assert library.run(which, ctypes.c_void_p(result.data_ptr()), len(x)) == status
        return result

    return launch


@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_barriers_shuffles_and_atomics(run, device, order, monkeypatch):
    monkeypatch.setenv("STITCH_HOST_ORDER", order)
    x = torch.arange(64.0, device=device)
    votes = (x % 3 == 0).view(2, 32).sum(1, keepdim=True)
    assert torch.equal(run(0, x), x.flip(0))
    assert torch.equal(run(2, x), (x.view(2, 32).cumsum(1) + votes).flatten() + x // 8 * 8 + 1)
    assert torch.equal(run(3, x), x + 150)


def test_a_lost_barrier_shows_at_opposite_ends_in_the_two_orders(run, monkeypatch):
    x = torch.arange(64.0)
    assert run(1, x).isnan().tolist() == [True] * 32 + [False] * 32
    monkeypatch.setenv("STITCH_HOST_ORDER", "reverse")
    assert run(1, x).isnan().tolist() == [False] * 32 + [True] * 32


def test_a_deadlock_and_a_bad_configuration_are_launch_errors(run):
    assert torch.equal(run(6, torch.ones(1), status=719), torch.ones(1))
    assert torch.equal(run(7, torch.ones(1), status=9), torch.ones(1))


@pytest.mark.parametrize(("which", "dtype"), [(4, torch.float16), (5, torch.bfloat16)])
def test_sixteen_bit_rounding_is_pytorchs(run, which, dtype):
    ties = (torch.arange(0x33000, 0x47900, dtype=torch.int32) << 12).view(torch.float32)
    special = torch.tensor([0, torch.inf, torch.nan, 65519, 65520, 1e-30])
    x = torch.cat([ties, -ties, torch.randn(999), special])
    torch.testing.assert_close(run(which, x), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_rewriting_keeps_lines_and_leaves_other_text_alone():
    untouched = 'puts("a<<<1, 1>>>()"); operator<<<T>(a, b<c<d>>>);'
    assert hostify(untouched) == untouched
    rewritten = hostify("x; ns::kernel<a<2>, 3>\n  <<<n >> 1,\n 2>>>(y);")
    assert rewritten.startswith("x; ::stitch_host::Launch(n >> 1,\n 2)")
    assert "ns::kernel<a<2>, 3>\n" in rewritten and rewritten.count("\n") == 2
