// TmaGemm's work on GPUs other than Hopper, from sm_80 on: mma.sync on operands read straight from
// global memory. It keeps a program running when it is moved. Stitch the model again there for speed.
#pragma once

#include "../arch/fragments.cuh"
#include "operands.cuh"

namespace stitch {

// Each warp takes tiles of 32 by 32, whatever the grid. A lane reads 8 neighbours along K, which permutes
// K alike for both operands, and takes its weight rows so that it ends with 8 neighbouring columns.
template <Projections kKind, class T, int kCount, class Epilogue>
__device__ __forceinline__ void portable_gemm(const GemmOperands<T, kCount>& operands, Epilogue epilogue) {
  constexpr int kAccumulators = kKind == Projections::gated ? 2 : 1;
  const RowMajor<T>& x = operands.x;
  const int across = count_column_tiles<32, kKind>(operands), group = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  const int64_t tiles = int64_t(x.rows + 31) / 32 * across;
  for (int64_t tile = thread_index() / 32; tile < tiles; tile += gridDim.x * blockDim.x / 32) {
    const int first_row = int(tile / across) * 32 + group;
    const ColumnTile columns = column_tile<32, kKind>(operands, int(tile % across));
    const Projection<T>* projections = operands.projections + columns.projection;
    float accumulator[kAccumulators][2][4][4] = {};
    for (int k = 8 * quad; k - 8 * quad < x.columns; k += 32) {
      const auto read = [&](const RowMajor<T>& matrix, int row) {
        const bool is_inside = row < matrix.rows && k < x.columns;
        return is_inside ? __ldg(reinterpret_cast<const uint4*>(matrix.row(row) + k)) : uint4{};
      };
      const uint4 a[4] = {read(x, first_row), read(x, first_row + 8), read(x, first_row + 16), read(x, first_row + 24)};
#pragma unroll
      for (int j = 0; j < 4 * kAccumulators; ++j) {
        const uint4 b = read(projections[j / 4].weight, columns.start + group / 2 * 8 + j % 4 * 2 + group % 2);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint4 top = a[2 * i], bottom = a[2 * i + 1];
          mma_m16n8k16<T>(accumulator[j / 4][i][j % 4], {top.x, bottom.x, top.y, bottom.y}, b.x, b.y);
          mma_m16n8k16<T>(accumulator[j / 4][i][j % 4], {top.z, bottom.z, top.w, bottom.w}, b.z, b.w);
        }
      }
    }
    const int column = columns.start + 8 * quad;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first_row + 8 * i >= x.rows || column >= projections->weight.rows) continue;
      const auto result = [&](int p) {
        Vec<float, 8> values = projections[p].bias ? load<8>(projections[p].bias + column) : splat<8>(0.0f);
#pragma unroll
        for (int j = 0; j < 8; ++j) values[j] = float(T(values[j] + accumulator[p][i / 2][j / 2][i % 2 * 2 + j % 2]));
        return values;
      };
      if constexpr (kKind == Projections::gated) epilogue(first_row + 8 * i, column / 8, result(0), result(1));
      else epilogue(first_row + 8 * i, (columns.offset + column) / 8, result(0));
    }
  }
}

}  // namespace stitch
