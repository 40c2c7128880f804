// For a GEMM whose rows are neighbours in memory, as the pixels of an NCHW image are.
//
// In the MMA's order, each access of a warp takes one sector from each of four lines. Through shared memory a warp
// has 32 rows of one column instead, which are a whole line.
#pragma once

#include "../arch/mma.cuh"

namespace stitch {

// Which of A and the result go that way.
enum class Planar { neither, a, result, both };

// 64 rows by COLUMNS in shared memory, for a block of 128 threads. Outside the MMA's order, a thread has one row and
// every second quad.
template <int COLUMNS>
struct PlanarTile {
  using Cell = Vec<float, 4>;
  static constexpr int ROWS = 64, PITCH = ROWS + 2;  // with which neither order has bank conflicts
  static constexpr int bytes = COLUMNS / 4 * PITCH * sizeof(Cell);

  Cell* cells;

  __device__ static int row() { return threadIdx.x % ROWS; }
  __device__ static int quad(int i) { return 2 * i + threadIdx.x / ROWS; }
  __device__ Cell& at(int row, int quad) const { return cells[quad * PITCH + row]; }

  // From this thread's quads of `row()` to its share of A. The whole block calls it.
  template <int K_STEPS>
  __device__ __forceinline__ void to_mma_order(Cell (&values)[2][K_STEPS]) const {
#pragma unroll
    for (int i = 0; i < 2 * K_STEPS; ++i) at(row(), quad(i)) = values[i / K_STEPS][i % K_STEPS];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * K_STEPS; ++i)
      values[i / K_STEPS][i % K_STEPS] = at(own_row() + i / K_STEPS * 8, i % K_STEPS * 4 + own_quad());
  }

  // Hands this thread's share of BLOCK_N columns, from `first` on and short of `n`, to use(column / WIDTH, results).
  template <int WIDTH, int BLOCK_N, class Use>
  __device__ __forceinline__ void hand_out(int first, int64_t n, Use use) const {
#pragma unroll
    for (int i = 0; i < BLOCK_N / 8; ++i) {
      const Cell cell = at(row(), quad(i));
#pragma unroll
      for (int start = 0; start < 4; start += WIDTH) {
        const int column = first + 4 * quad(i) + start;
        Vec<float, WIDTH> results;
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) results[j] = cell[start + j];
        if (n % BLOCK_N == 0 || column < n) use(unsigned(column) / WIDTH, results);
      }
    }
  }
};

}  // namespace stitch
