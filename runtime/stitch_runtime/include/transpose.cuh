// The stores of a reduction that reads each row in one piece and writes its results far apart, as a softmax over
// channels does from channels-last to NCHW. They pass through shared memory, so that loads and stores both coalesce.
#pragma once

#include "kernel.cuh"

namespace stitch {

// A block's results: COLUMNS for each of its thread groups, whose members are neighbours.
template <class Threads, int COLUMNS>
class TransposedRows {
  static_assert(Threads::width == Threads::size, "a group's members are neighbours");
  static constexpr int ROWS = Threads::per_block, SECTOR = 8;
  // With four neighbouring columns in each thread, a warp's `put` then reaches all 32 banks.
  static constexpr int PITCH = ROWS + maximum(ROWS / 32, 1);

 public:
  __device__ void put(int column, float value) const { values()[column * PITCH + threadIdx.x / Threads::size] = value; }

  // To a contiguous [rows / pixels, COLUMNS, pixels]. The whole block calls it.
  __device__ void store(float* out, int64_t rows, int64_t pixels) const {
    constexpr int lanes = minimum(ROWS, 32), abreast = block_size / lanes;
    static_assert(abreast % SECTOR == 0, "a thread's columns all start at the same place in a sector");
    const int first_column = threadIdx.x / lanes;
    const int64_t first_row = int64_t(blockIdx.x) * ROWS;
    const auto offset_of = [&](int64_t row) { return (row / pixels * (COLUMNS - 1) + first_column) * pixels + row; };
    __syncthreads();
    if (first_row >= rows) return;
    // The rows are rotated, so that only the sectors at the block's two ends are written in parts.
    const unsigned shift = (uintptr_t(out) / sizeof(float) + offset_of(first_row)) % SECTOR;
#pragma unroll
    for (int first = 0; first < ROWS; first += lanes) {
      const int own = (first + threadIdx.x % lanes - shift) % ROWS;
      if (first_row + own >= rows) continue;
      const float* from = values() + first_column * PITCH + own;
      float* to = out + offset_of(first_row + own);
#pragma unroll
      for (int column = 0; column < COLUMNS; column += abreast)
        if (COLUMNS % abreast == 0 || first_column + column < COLUMNS) to[column * pixels] = from[column * PITCH];
    }
  }

 private:
  __device__ static float* values() {
    __shared__ float all[COLUMNS * PITCH];
    return all;
  }
};

}  // namespace stitch
