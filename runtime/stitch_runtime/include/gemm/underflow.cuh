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

  template <MmaPrecision P>
  __device__ static RowBound of(float largest, bool underflows, Scale scale) {
    return {largest, largest > 0x1p100f ? INFINITY : underflows ? scale.limit() * underflow_error : 0};
  }

  // For a row that four threads share, and that was scaled with so many bits free.
  template <MmaPrecision P>
  __device__ static RowBound of(const Range& range, int free_bits = 0) {
    if constexpr (!is_scaled<P>) return {};
    const float largest = over_row(range.largest(), MaxNumber());
    const Scale scale = Scale::of(largest, free_bits);
    return of<P>(largest, over_row(range.smallest(), MinNumber()) < scale.limit() * underflow_threshold<P>, scale);
  }

  // A result is right from this magnitude on. Both are over the column's inverse, as B is below 2.
  template <MmaPrecision P>
  __device__ float safe_from(int64_t k, float column_loss) const {
    return fmaf(largest / underflow_tolerance<P>, column_loss, loss * (2 * k / underflow_tolerance<P>));
  }
};

// Whether test(acc, per_column) holds for any result in one of a thread's rows.
template <int BLOCK_N, class Test>
__device__ __forceinline__ bool any_result(Accumulator<BLOCK_N>& acc, int row, PerColumn per_column, int64_t first, Test test) {
  bool found = false;
#pragma unroll
  for (int step = 0; step < BLOCK_N / 16; ++step) {
    const int column = first + step * 16 + own_quad() * 4;
    const Vec<float, 4> four = per_column.quad(column);
#pragma unroll
    for (int i = 0; i < 4; ++i) found |= (column < per_column.columns) & test(fabsf(acc(row, step, i)), four[i]);
  }
  return found;
}

// Step 2 for one row, whose accumulator `inverse` unscales.
template <MmaPrecision P, int BLOCK_N>
__device__ __forceinline__ bool is_in_doubt(Accumulator<BLOCK_N>& acc, int row, float inverse, RowBound bound,
                                            const Packed<P>& b, int64_t first, int64_t k) {
  return (bound.loss == INFINITY) | any_result(acc, row, b.losses(), first, [&](float result, float column_loss) {
    return result * inverse < bound.safe_from<P>(k, column_loss);
  });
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
// `b_underflows` is b.losses().any_positive<BLOCK_N>(first), which the caller loads early so that no
// one waits for it here. a(row, quad) gives four values of one of this thread's two rows.
template <MmaPrecision P, int BLOCK_N, class Rows>
__device__ __forceinline__ bool repair_underflow(Accumulator<BLOCK_N>& acc, Unscale& unscale, const RowBound (&bounds)[2], Rows a,
                                                 const Packed<P>& b, bool b_underflows, int64_t first, int64_t k) {
  if constexpr (is_scaled<P>) {
    if (__builtin_expect(!__any_sync(~0u, b_underflows || bounds[0].loss > 0 || bounds[1].loss > 0), true)) return false;
    if (!__any_sync(~0u, is_in_doubt(acc, 0, unscale.rows[0], bounds[0], b, first, k) |
                         is_in_doubt(acc, 1, unscale.rows[1], bounds[1], b, first, k))) return false;

    // A copy in local memory keeps this loop rolled, and frees the accumulator's registers for it.
    // All results are unscaled here, since a recomputed one may be out of the scaled range.
    Accumulator<BLOCK_N> results = acc;
#pragma unroll 1
    for (int i = 0; i < BLOCK_N / 2; ++i) {
      const int row = i % 2, step = i / 8, lane = i / 2 % 4, column = first + step * 16 + own_quad() * 4 + lane;
      if (column >= b.columns) break;
      const RowBound bound = row ? bounds[1] : bounds[0];
      const float inverse = b.inverses().data[column], safe_from = bound.safe_from<P>(k, b.losses().data[column]);
      float& result = results(row, step, lane);
      result *= row ? unscale.rows[1] : unscale.rows[0];
      const bool is_wrong = bound.loss == INFINITY || fabsf(result) < safe_from;
      result *= inverse;
      if (is_wrong) result = recomputed(result, safe_from * inverse, [&](int quad) { return a(row, quad); }, b, column, k);
    }
    acc = results, unscale = {{1, 1}, b.ones()};
  }
  return is_scaled<P>;
}

}  // namespace stitch
