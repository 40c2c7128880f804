import json

from helpers import codes, edit, job, line_with, write
from stitch_agents.jobs import Settings

KERNELS = """
#include <tile.cuh>

// __global__ void crowded(float* x) {}
__global__ void plain(float* x) { x[threadIdx.x] *= 2; }

template <int N>
__global__ void __launch_bounds__(1024, 2)
crowded(float* x) {
  float v[N];
#pragma unroll
  for (int i = 0; i < N; ++i) v[i] = x[i * 1024 + threadIdx.x];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) x[i * 1024 + threadIdx.x] = v[i] * v[N - 1 - i];
}
template __global__ void crowded<TILE>(float*);
"""


def test_any_cuda_file_gets_errors_and_spills_on_its_lines(pool, tmp_path):
    source = write(tmp_path / "kernels.cu", KERNELS)
    write(tmp_path / "third" / "tile.cuh", "constexpr int TILE = 2 * HALF;\n")
    missing = job(pool, "build", source)
    assert missing.correct is None and codes(missing) == ["missing-header"]

    command = "nvcc -ccbin ./absent -I third -DHALF=48 -c kernels.cu"
    entry = {"directory": str(tmp_path), "file": "kernels.cu", "command": command}
    write(tmp_path / "build" / "compile_commands.json", json.dumps([entry]))
    optimising = Settings(environment={"NVCC_APPEND_FLAGS": ""})
    (spill,) = job(pool, "build", source, settings=optimising).findings
    assert (spill.code, spill.line) == ("spills", line_with(source, "__launch_bounds__") + 1)
    assert spill.message.startswith("crowded spills at 32 registers")

    edit(source, "*= 2", "*= two")
    (error,) = job(pool, "build", source).findings
    assert (error.severity, error.line) == ("error", line_with(source, "two"))
