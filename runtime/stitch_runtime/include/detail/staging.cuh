// Copies small inputs to fixed places in the workspace, all in one launch.
#pragma once

#include "definition.cuh"

namespace stitch {

struct Staging {
  static constexpr int max_inputs = 32, threads = 256, blocks_each = 8;
  struct Copy {
    const char* from;
    char* to;
    int bytes;
  };
  Copy copies[max_inputs];
  int count = 0;
};

// Both ends are aligned to 16 bytes.
static __global__ void stitch_stage_inputs(const __grid_constant__ Staging staging) {
  const auto [from, to, bytes] = staging.copies[blockIdx.y];
  const int thread = blockIdx.x * Staging::threads + threadIdx.x;
  for (int i = thread; i < bytes / 16; i += Staging::blocks_each * Staging::threads)
    reinterpret_cast<int4*>(to)[i] = reinterpret_cast<const int4*>(from)[i];
  if (thread < bytes % 16) to[bytes - 1 - thread] = from[bytes - 1 - thread];
}

inline void stage(const Staging& staging, cudaStream_t stream) {
  stitch_stage_inputs<<<dim3(Staging::blocks_each, staging.count), Staging::threads, 0, stream>>>(staging);
  check(cudaGetLastError(), "staging the inputs");
}

}  // namespace stitch
