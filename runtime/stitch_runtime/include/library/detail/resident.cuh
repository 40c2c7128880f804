// A whole sequence in one kernel, with the weights in registers. Needs clusters, so sm_90 or later.
// Part of recurrent.cu.
//
// A cluster takes up to 8 rows of the batch in one direction, and each of its blocks takes 32 units.
// Eight lanes share a unit's dot products, and lane r then keeps its state for row r. New states go
// straight into every block's shared memory, where a barrier counts their bytes.
#pragma once

#include "cell.cuh"

namespace stitch {

constexpr int max_resident_rows = 8;

template <Cell C, int HIDDEN>
__global__ void __launch_bounds__(block_size, 1) resident_kernel(Sequence s, int rows) {
#if __CUDA_ARCH__ >= 900
  static_assert(HIDDEN % 32 == 0 && HIDDEN <= 256, "a cluster has up to 8 blocks of 32 units");
  constexpr int GATES = gates(C), blocks = HIDDEN / 32;
  __shared__ alignas(16) float states[2][max_resident_rows][HIDDEN];
  __shared__ uint64_t full_barriers[2];
  const auto address = [](const void* shared) { return uint32_t(__cvta_generic_to_shared(shared)); };
  const int lane = threadIdx.x % 32, rank = lane % 8, unit = blockIdx.x % blocks * 32 + threadIdx.x / 8;
  const int direction = blockIdx.y, hidden = s.hidden, time = s.time;
  const int64_t first_row = int64_t(blockIdx.x / blocks) * rows, row = first_row + rank;
  rows = minimum(rows, s.batch - first_row);
  const bool keeps = rank < rows && unit < hidden;

  // ---- Weights into registers, and the first state into shared memory ----
  float weights[GATES][HIDDEN / 8], bias[GATES];
#pragma unroll
  for (int g = 0; g < GATES; ++g) {
    const int line = (direction * GATES + g) * hidden + unit;
    bias[g] = unit < hidden ? s.bias[line] : 0;
#pragma unroll
    for (int i = 0; i < HIDDEN / 8; ++i) {
      const int k = i / 4 * 32 + rank * 4 + i % 4;
      weights[g][i] = unit < hidden && k < hidden ? s.weight[line * hidden + k] : 0;
    }
  }
  const int64_t first_state = (direction * s.batch + first_row) * hidden, state = first_state + rank * hidden + unit;
  for (int i = threadIdx.x; i < rows * HIDDEN; i += block_size)
    states[0][i / HIDDEN][i % HIDDEN] =
        i % HIDDEN < hidden ? s.first_h[first_state + i / HIDDEN * hidden + i % HIDDEN] : 0;
  float h = keeps ? s.first_h[state] : 0, c = keeps && C == Cell::lstm ? s.first_c[state] : 0;
  if (threadIdx.x < 2) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address(full_barriers + threadIdx.x)));
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");

  const int64_t stride = (s.position(1, row, direction) - s.position(0, row, direction)) * hidden;
  const float* input = s.inputs + s.position(0, row, direction) * GATES * hidden + unit;
  float* out = s.out + s.position(0, row, direction) * hidden + unit;
  float next[GATES] = {};
  const auto fetch = [&] {
#pragma unroll
    for (int g = 0; g < GATES; ++g) next[g] = __ldg(input + g * hidden);
    input += stride * GATES;
  };
  if (keeps) fetch();
  uint32_t their_states, their_barriers;  // of the block that this lane sends to
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(their_states) : "r"(address(&states[0][0][unit / 4 * 4])), "r"(lane % blocks));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(their_barriers) : "r"(address(full_barriers)), "r"(lane % blocks));

  // ---- One time step in each iteration: wait for the state, multiply, update, broadcast ----
  for (int iteration = 0; iteration < time; ++iteration, out += stride) {
    const int now = iteration % 2;
    const bool goes_on = iteration + 1 < time;
    float from_input[GATES], from_state[GATES] = {};
#pragma unroll
    for (int g = 0; g < GATES; ++g) from_input[g] = next[g];
    if (keeps && goes_on) fetch();
    if (iteration > 0)
      asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
                   ::"r"(address(full_barriers + now)), "r"((iteration - 1) / 2 % 2) : "memory");
    if (threadIdx.x == 0 && goes_on)
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                   ::"r"(address(full_barriers + 1 - now)), "r"(rows * HIDDEN * 4) : "memory");

    for (int r = 0; r < rows; ++r) {
      float acc[GATES] = {};
#pragma unroll
      for (int i = 0; i < HIDDEN / 32; ++i) {
        const Vec<float, 4> values = load<4>(&states[now][r][i * 32 + rank * 4]);
#pragma unroll
        for (int j = 0; j < 4 * GATES; ++j) acc[j % GATES] += weights[j % GATES][i * 4 + j / GATES] * values[j / GATES];
      }
#pragma unroll
      for (int j = 0; j < 3 * GATES; ++j) acc[j % GATES] += __shfl_xor_sync(~0u, acc[j % GATES], 1 << j / GATES);
#pragma unroll
      for (int g = 0; g < GATES; ++g) from_state[g] = rank == r ? acc[g] + bias[g] : from_state[g];
    }
    update<C>(from_input, from_state, h, c);
    h = keeps ? h : 0;

    for (int r = 0; r < rows && goes_on; ++r) {
      float four[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = __shfl_sync(~0u, h, i * 8 + r);
      if (lane < blocks)
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
                     ::"r"(their_states + ((1 - now) * max_resident_rows + r) * HIDDEN * 4), "f"(four[0]),
                     "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(their_barriers + (1 - now) * 8) : "memory");
    }
    if (keeps) *out = h;
  }
  if (keeps && C == Cell::lstm) s.last_c[state] = c;
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// Nothing if the GPU has no clusters, the weights do not fit, or the batch suits a library better.
template <Cell C>
Runner resident(const Sequence& sizes) {
  const int blocks = sizes.hidden <= 64 ? 2 : sizes.hidden <= 128 ? 4 : 8;
  const auto kernel = blocks == 2 ? resident_kernel<C, 64> : blocks == 4 ? resident_kernel<C, 128> : resident_kernel<C, 256>;
  cudaFuncAttributes built;
  STITCH_CHECK(cudaFuncGetAttributes(&built, kernel));
  if (built.ptxVersion < 90 || sizes.hidden > 256) return nullptr;

  const auto configured = [=](dim3 grid, cudaStream_t stream, auto use) {
    cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {unsigned(blocks), 1, 1};
    const cudaLaunchConfig_t config = {grid, dim3(block_size), 0, stream, &cluster, 1};
    check(use(&config), "a cluster launch");
  };
  int at_once = 0;
  configured(dim3(blocks), nullptr, [&](auto config) { return cudaOccupancyMaxActiveClusters(&at_once, kernel, config); });
  const int64_t room = at_once / sizes.directions, wanted = room ? (sizes.batch + room - 1) / room : INT32_MAX;
  if (wanted > 2 * max_resident_rows) return nullptr;
  const int rows = wanted <= max_resident_rows ? wanted : (wanted + 1) / 2;
  const dim3 grid((sizes.batch + rows - 1) / rows * blocks, sizes.directions);
  return [=](const Launch& at, const View* views) {
    configured(grid, at.stream, [&](auto config) { return cudaLaunchKernelEx(config, kernel, Sequence::of(views), rows); });
  };
}

}  // namespace stitch
