// Recomputes in float32 the results that float16's underflow may have spoilt.
//
// A timestamp with a weight of zero sets its row's scale, and the rest of the row underflows although
// it makes the whole result. But ordinary data underflows too, harmlessly, in the tails of GELU and
// softmax. So the test is on each result: the most that underflow can have taken from it must be a
// small share of sum |a * b|, which is what PyTorch's own error is relative to. From cheap to dear:
//
//   1. A warp in whose rows and columns nothing underflowed is done, after one vote.
//   2. |result| is at most that sum, so results that are large enough are right.
//   3. For any other, one thread adds up a * b in float32. It stops early if sum |a * b| grows large
//      enough after all, as it does at once where the result is small by cancellation.
//
// The last takes about as long as a plain loop over K, and only inputs with outliers get to its end.
#pragma once

#include "packed.cuh"

namespace stitch {

// That share, for the worst case in which every value is off by the most, and in the same direction.
// Errors of random sign come to about sqrt(K) * 4 times less, which is as much as rounding costs.
template <MmaPrecision P>
constexpr float underflow_tolerance = P == MmaPrecision::split ? 0x1p-14f : 0x1p-9f;

// What underflow can have done to the results of one row of A.
struct RowBound {
  float largest = 0;  // magnitude in the row
  float loss = 0;     // of each of its values at most. Infinite where its sums may have overflowed.

  __device__ static RowBound of(float largest, bool underflows, Scale scale) {
    return {largest, largest > 0x1p100f ? INFINITY : underflows ? scale.limit() * underflow_error : 0};
  }

  // For a row that four threads share, and that was scaled with so many bits free.
  template <MmaPrecision P>
  __device__ static RowBound of(const Range& range, int free_bits = 0) {
    if constexpr (!is_scaled<P>) return {};
    const float largest = over_row(range.largest(), MaxNumber());
    const Scale scale = Scale::of(largest, free_bits);
    return of(largest, any_in_row(range.has_below(scale.limit() * underflow_threshold<P>)), scale);
  }

  // A result is right from this magnitude on. Both are over the column's inverse, as B is below 2.
  template <MmaPrecision P>
  __device__ float safe_from(int64_t k, float column_loss) const {
    return fmaf(largest / underflow_tolerance<P>, column_loss, loss * (2 * k / underflow_tolerance<P>));
  }

  template <MmaPrecision P>
  __device__ bool is_safe(float result, int64_t k, float column_loss) const {
    return loss < INFINITY && !(fabsf(result) < safe_from<P>(k, column_loss));
  }
};

// Step 2 for all of a thread's results in the first `width` columns of its tile.
template <MmaPrecision P, int BLOCK_N>
__device__ __forceinline__ bool has_small_result(Accumulator<BLOCK_N>& acc, const float (&inverses)[2], const RowBound (&bounds)[2],
                                                 float column_loss, int width, int64_t k) {
  float smallest[2] = {INFINITY, INFINITY};
#pragma unroll
  for (int i = 0; i < BLOCK_N / 2; ++i)
    if (i / 8 * 16 < width) smallest[acc.row_of(i)] = fminf(smallest[acc.row_of(i)], fabsf(acc.values[i]));
  return !bounds[0].is_safe<P>(smallest[0] * inverses[0], k, column_loss) ||
         !bounds[1].is_safe<P>(smallest[1] * inverses[1], k, column_loss);
}

// Step 3 for one result. a(quad) gives the row's four values from 4 * quad on.
template <MmaPrecision P, class Row>
__device__ __forceinline__ float recomputed(float result, float safe_from, Row a, const Packed<P>& b, int column, int64_t k) {
  float sum = 0, magnitudes = 0;
#pragma unroll 1
  for (int quad = 0; quad < ceil_div(k, 4); ++quad) {
    const Vec<float, 4> left = a(quad), right = b.exact(column, quad);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = fmaf(left[i], right[i], sum), magnitudes = fmaf(fabsf(left[i]), fabsf(right[i]), magnitudes);
    if (magnitudes > safe_from) return result;
  }
  return sum;
}

// Makes a warp's tile of results right, and says whether that changed `acc` and `unscale`.
// `column_loss` is b.losses().largest_in_lane<BLOCK_N>(first), which the caller loads early so that no
// one waits for it here. a(row, quad) gives four values of one of this thread's two rows.
template <MmaPrecision P, int BLOCK_N, class Rows>
__device__ __forceinline__ bool repair_underflow(Accumulator<BLOCK_N>& acc, Unscale& unscale, const RowBound (&bounds)[2], Rows a,
                                                 const Packed<P>& b, float column_loss, int first, int64_t k) {
  if constexpr (is_scaled<P>) {
    if (__builtin_expect(!__any_sync(~0u, column_loss + bounds[0].loss + bounds[1].loss > 0), true)) return false;
    column_loss = ThreadGroup<32>::reduce(column_loss, MaxNumber());
    const int width = b.columns % BLOCK_N == 0 ? BLOCK_N : b.tile_width(first, BLOCK_N);
    if (!__any_sync(~0u, has_small_result<P>(acc, unscale.rows, bounds, column_loss, width, k))) return false;

    // A copy in local memory keeps this loop rolled, and frees the accumulator's registers for it.
    // All results are unscaled here, since a recomputed one may be out of the scaled range.
    Accumulator<BLOCK_N> results = acc;
#pragma unroll 1
    for (int i = 0; i < width / 2; ++i) {
      const int row = i % 2, step = i / 8, j = i / 2 % 4, column = first + step * 16 + own_quad() * 4 + j;
      const RowBound bound = row ? bounds[1] : bounds[0];
      const float inverse = b.inverses().data[column], loss = b.losses().data[column];
      const float scaled = results(row, step, j) * (row ? unscale.rows[1] : unscale.rows[0]);
      float result = scaled * inverse;
      if (!bound.is_safe<P>(scaled, k, loss))
        result = recomputed(result, bound.safe_from<P>(k, loss) * inverse, [&](int quad) { return a(row, quad); }, b, column, k);
      results(row, step, j) = result;
    }
    __syncwarp();
    acc = results, unscale = {{1, 1}, b.ones()};
  }
  return is_scaled<P>;
}

}  // namespace stitch
