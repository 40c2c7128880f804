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

  static constexpr int kSplits = 1;

  __device__ static Scratch scratch() { return {}; }
  __device__ void load(bool = true) {}
  __device__ void become_math() {}

  __device__ __forceinline__ void multiply(const Tile& tile, typename Tile::Accumulators& accumulators) {
    constexpr int kWidth = Tile::kWidth;
    const int group = threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < Tile::kSlabs * Tile::BLOCK_N / 2; ++i) accumulators[i % Tile::kSlabs][i / Tile::kSlabs] = 0;
#pragma unroll 1
    for (int k = 0; k < operands_.x.columns; k += chunk()) {
#pragma unroll
      for (int j = 0; j < Tile::BLOCK_N / 8; ++j) {
        const int box = j * 8 / Tile::kColumns, within = j * 8 % Tile::kColumns;
        const int n = within / (4 * kWidth) * 4 * kWidth + within % (4 * kWidth) / 4;  // of the first of 8 MMA columns
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab)
          multiply_chunk(accumulators[slab] + (box * Tile::kColumns + Tile::Box::shared_row(n)) / 2,
                         tile.row + 16 * warp_ + group + slab * 64, operands_.weights[tile.columns.projection + box],
                         tile.columns.start + n + group / 2 * kWidth + group % 2, k);
        if (j % 4 == 3) __syncwarp();  // or ptxas loads all the weights first, and spills
      }
    }
  }

 private:
  __device__ static constexpr int chunk() {
    if constexpr (Tile::kDecodingWarps) return Operands::Format::kChunk;
    else return 64 / sizeof(T);
  }

  // A lane reads 16 bytes along K, which permutes K alike for both operands.
  __device__ __forceinline__ void multiply_chunk(float* d, int row, const RowMajor<T>& weight, int column, int first) const {
    const auto read = [k = first + threadIdx.x % 4 * chunk() / 4](const auto& matrix, int at) {
      const T* found = matrix.find(at, k);
      return found ? __ldg(reinterpret_cast<const uint4*>(found)) : uint4{};
    };
    const uint4 top = read(operands_.x, row), bottom = read(operands_.x, row + 8), b = read(weight, column);
    mma_m16n8k16<T>(d, {top.x, bottom.x, top.y, bottom.y}, b.x, b.y);
    mma_m16n8k16<T>(d, {top.z, bottom.z, top.w, bottom.w}, b.z, b.w);
  }

  // The same for quantised weights, with x read where the format has its pairs.
  template <class Matrix>
  __device__ __forceinline__ void multiply_chunk(float* d, int row, const Matrix& matrix, int column, int first) const {
    using Format = typename Operands::Format;
    const auto codes = matrix.weights.load_row(minimum(column, matrix.rows - 1), first);
    const auto x = [&](int below, int p) {
      const T* own = operands_.x.row(minimum(row + below, operands_.x.rows - 1));
      return __ldg(reinterpret_cast<const uint32_t*>(own + first + Format::position(p)));
    };
#pragma unroll
    for (int p = 0; p < Format::kPairs; p += 2) {
      const auto b = Format::decode(codes, p);
      mma_m16n8k16<T>(d, {x(0, p), x(8, p), x(0, p + 1), x(8, p + 1)}, b[0], b[1]);
    }
  }

  const Operands& operands_;
  int warp_;
};

}  // namespace stitch
