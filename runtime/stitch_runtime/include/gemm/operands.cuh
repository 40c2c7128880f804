// The operands of a 16-bit GEMM that reads them where they lie: x [M, K], and weights [N, K] with biases.
#pragma once

#include "../arch/tensor_map.cuh"
#include "../kernel.cuh"

namespace stitch {

// A tensor whose leading dimensions count as rows.
template <class T>
struct RowMajor {
  const T* data = nullptr;
  int64_t row_stride = 0;
  int rows = 0, columns = 0;

  RowMajor() = default;

  RowMajor(const In<T>& tensor) : data(tensor.data), row_stride(tensor.size(-1)) {
    int64_t count = 1;
    for (int d = tensor.rank - 2; d >= 0; count *= tensor.size(d--)) {
      if (tensor.size(d) <= 1) continue;
      if (count == 1) row_stride = tensor.stride(d);
      if (count > 0 && tensor.stride(d) != row_stride * count) fail("a GEMM operand's rows must be evenly spaced");
    }
    if (tensor.stride(-1) != 1 || tensor.size(-1) % 8 || row_stride % 8 || uintptr_t(data) % 16)
      fail("a GEMM operand's rows must be contiguous, and start and end on multiples of 16 bytes");
    if (maximum(count, tensor.size(-1)) > INT32_MAX - 1024) fail("a GEMM operand is too large for TMA");
    rows = int(count), columns = int(tensor.size(-1));
  }

  TensorMap map(int box_rows) const { return tensor_map<2>(data, {columns, rows}, {1, row_stride}, box_rows); }
  __device__ const T* row(int index) const { return data + index * row_stride; }
};

// The parameters of one nn.Linear.
template <class T>
struct Projection {
  RowMajor<T> weight;
  const T* bias = nullptr;

  Projection() = default;

  Projection(const In<T>& weight) : weight(weight) {
    if (this->weight.rows % 8) fail("a GEMM's N must be a multiple of 8");
  }

  Projection(const In<T>& weight, const In<T>& bias) : Projection(weight) {
    if (bias.numel() != this->weight.rows || bias.stride(-1) != 1 || uintptr_t(bias.data) % 16)
      fail("a GEMM's bias must be contiguous and aligned to 16 bytes, with a value for each column");
    this->bias = bias.data;
  }
};

// What the kernel gets, as a __grid_constant__ parameter. The maps are made only where TMA runs.
template <class T, int kCount>
struct GemmOperands {
  TensorMap x_map, weight_maps[kCount];
  RowMajor<T> x;
  Projection<T> projections[kCount];
};

// What several projections of one x are to each other.
enum class Projections {
  concatenated,  // their columns follow each other, as those of Q, K and V do
  gated,         // there are two of one size, and the epilogue gets the same columns of both, as SwiGLU needs
};

// The columns that one tile takes from one projection.
struct ColumnTile {
  int projection;
  int start;   // within the projection
  int offset;  // of the projection in the result
};

template <int kWidth, Projections kKind, class T, int kCount>
__host__ __device__ int count_column_tiles(const GemmOperands<T, kCount>& operands) {
  int count = 0;
  for (int i = 0; i < (kKind == Projections::gated ? 1 : kCount); ++i)
    count += (operands.projections[i].weight.rows + kWidth - 1) / kWidth;
  return count;
}

template <int kWidth, Projections kKind, class T, int kCount>
__device__ ColumnTile column_tile(const GemmOperands<T, kCount>& operands, int index) {
  ColumnTile tile{0, index * kWidth, 0};
#pragma unroll
  for (int i = 0; i < (kKind == Projections::gated ? 0 : kCount - 1); ++i) {
    const int n = operands.projections[i].weight.rows;
    if (tile.start < n) break;
    tile = {i + 1, tile.start - (n + kWidth - 1) / kWidth * kWidth, tile.offset + n};
  }
  return tile;
}

}  // namespace stitch
