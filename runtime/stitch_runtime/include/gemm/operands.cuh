// The operands of a GEMM that reads them where they lie: x [M, K], and the weights [N, K] of its projections.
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
    if (tensor.stride(-1) != 1 || (tensor.size(-1) | row_stride) * sizeof(T) % 16 || uintptr_t(data) % 16)
      fail("a GEMM operand's rows must be contiguous, and start and end on multiples of 16 bytes");
    if (maximum(count, tensor.size(-1)) > INT32_MAX - 1024) fail("a GEMM operand is too large for TMA");
    rows = int(count), columns = int(tensor.size(-1));
  }

  TensorMap map(int box_rows) const { return tensor_map<T, 2>(data, {columns, rows}, {1, row_stride}, {box_rows}); }
  __device__ const T* row(int index) const { return data + index * row_stride; }
  __device__ const T* find(int index, int k) const { return index < rows && k < columns ? row(index) + k : nullptr; }
};

// The MMA gives each of four lanes 2 of every 8 columns. So TMA shuffles a box of `kRows` rows of weights on
// its way to shared memory, such that a lane ends with `kWidth` neighbours instead, which make one store.
template <int kRows, int kWidth>
struct WeightBox {
  static_assert(kRows % (4 * kWidth) == 0, "four lanes share a row of results");

  __device__ static constexpr int shared_row(int n) { return n % kWidth / 2 * (2 * kRows / kWidth) + n / kWidth * 2 + n % 2; }
  __device__ static constexpr int row_at(int s) { return s % (2 * kRows / kWidth) / 2 * kWidth + s / (2 * kRows / kWidth) * 2 + s % 2; }

  template <class T>
  static TensorMap map(const RowMajor<T>& weight) {
    const int64_t row = weight.row_stride;
    return tensor_map<T, 4>(weight.data, {weight.columns, 2, weight.rows / kWidth, kWidth / 2},
                            {1, row, kWidth * row, 2 * row}, {2, kRows / kWidth, kWidth / 2});
  }
};

// The columns that one tile takes from one projection.
struct ColumnTile {
  int projection;
  int start;        // within the projection
  int offset, end;  // of the projection, among the columns of all
};

// Projections of one x whose columns follow each other in the result, as those of Q, K and V do.
template <int... kSizes>
struct Concatenated {
  static_assert(((kSizes > 0 && kSizes % 8 == 0) && ...), "a GEMM's N is a multiple of 8");
  static constexpr int kCount = sizeof...(kSizes), kPerTile = 1, kResults = (kSizes + ...);
  template <int kWidth> static constexpr int kTiles = (((kSizes + kWidth - 1) / kWidth) + ...);

  __host__ __device__ static constexpr int size(int projection) {
    constexpr int sizes[] = {kSizes...};
    return sizes[projection];
  }

  template <int kWidth>
  __device__ static ColumnTile tile(int index) {
    ColumnTile tile{0, index * kWidth, 0, size(0)};
#pragma unroll
    for (int i = 1; i < kCount; ++i) {
      if (tile.start < size(i - 1)) break;
      tile = {i, tile.start - (size(i - 1) + kWidth - 1) / kWidth * kWidth, tile.end, tile.end + size(i)};
    }
    return tile;
  }
};

// Two projections of which the epilogue gets the same columns, as SwiGLU needs.
template <int kSize>
struct Gated : Concatenated<kSize> {
  static constexpr int kCount = 2, kPerTile = 2;
  __host__ __device__ static constexpr int size(int) { return kSize; }
};

// What the kernel gets, as a __grid_constant__ parameter. The maps are made only where TMA runs.
template <class T, int kCount>
struct GemmOperands {
  using Element = T;
  using Weight = In<T>;
  TensorMap x_map, weight_maps[kCount];
  RowMajor<T> x, weights[kCount];
};

}  // namespace stitch
