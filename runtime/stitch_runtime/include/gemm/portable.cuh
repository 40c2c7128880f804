// TmaGemm's main loop on GPUs other than Hopper, from sm_80 on: mma.sync on operands read straight from
// global memory. It keeps a program running when it is moved. Stitch the model again there for speed.
#pragma once

#include "../arch/fragments.cuh"
#include "tiles.cuh"

namespace stitch {

template <class T, class Tile, class Operands>
class GemmMainloop {
 public:
  __device__ GemmMainloop(const Operands& operands, int warp)
      : operands_(operands), warp_(warp % (4 * Tile::kWarpgroups / Tile::kInFlight)) {}

  __device__ void load() {}
  __device__ void become_math() {}

  // A lane reads 16 bytes along K, which permutes K alike for both operands.
  __device__ __forceinline__ void multiply(const Tile& tile, typename Tile::Accumulators& accumulators) {
    constexpr int kPiece = 16 / sizeof(T), kWidth = Tile::kWidth;
    const int group = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < Tile::kSlabs * Tile::BLOCK_N / 2; ++i) accumulators[i % Tile::kSlabs][i / Tile::kSlabs] = 0;
#pragma unroll 1
    for (int first = 0; first < operands_.x.columns; first += 4 * kPiece) {
      const auto read = [&, k = first + kPiece * quad](const RowMajor<T>& matrix, int row) {
        const bool is_inside = row < matrix.rows && k < matrix.columns;
        return is_inside ? __ldg(reinterpret_cast<const uint4*>(matrix.row(row) + k)) : uint4{};
      };
      uint4 a[2 * Tile::kSlabs];
#pragma unroll
      for (int r = 0; r < 2 * Tile::kSlabs; ++r) a[r] = read(operands_.x, tile.row + 16 * warp_ + group + r / 2 * 64 + r % 2 * 8);
#pragma unroll
      for (int j = 0; j < Tile::BLOCK_N / 8; ++j) {
        const int box = j * 8 / Tile::kColumns, within = j * 8 % Tile::kColumns;
        const int n = within / (4 * kWidth) * 4 * kWidth + within % (4 * kWidth) / 4;  // of the first of 8 MMA columns
        const uint4 b = read(operands_.weights[tile.columns.projection + box], tile.columns.start + n + group / 2 * kWidth + group % 2);
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab) {
          float* d = accumulators[slab] + (box * Tile::kColumns + Tile::Box::shared_row(n)) / 2;
          const uint4 top = a[2 * slab], bottom = a[2 * slab + 1];
          mma_m16n8k16<T>(d, {top.x, bottom.x, top.y, bottom.y}, b.x, b.y);
          mma_m16n8k16<T>(d, {top.z, bottom.z, top.w, bottom.w}, b.z, b.w);
        }
      }
    }
  }

 private:
  const Operands& operands_;
  int warp_;
};

}  // namespace stitch
