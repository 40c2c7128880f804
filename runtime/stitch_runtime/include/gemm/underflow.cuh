// Recomputes the results that float16's underflow may have spoilt.
//
// A timestamp with a weight of zero sets its row's scale, and the rest of the row underflows although
// it makes the whole result. But ordinary data underflows too, harmlessly, in the tails of GELU and
// softmax. So the test is on each result: the most that underflow can have taken from it must be a
// small share of sum |a * b|, which is what PyTorch's own error is relative to. From cheap to dear:
//
//   1. A warp in whose rows and columns nothing underflowed is done, after one vote.
//   2. |result| is at most that sum, so results that are large enough are right.
//   3. For any other, the warp computes those 8 columns again with TF32 MMAs, which have float32's
//      range. It stops early if sum |a * b| grows large enough after all, as it does at once where the
//      result is small by cancellation. Inputs with outliers get to the end of K, and so do results
//      whose terms are all zero, as under a mask.
//   4. Once that has happened with a long K, one pass over A finds the columns in which its underflowed
//      values meet only zeros of B. Those lost nothing by them.
#pragma once

#include "../arch/tf32.cuh"
#include "packed.cuh"

namespace stitch {

// That share, for the worst case in which every value is off by the most, and in the same direction.
// Errors of random sign come to about sqrt(K) * 4 times less, which is as much as rounding costs.
template <MmaPrecision P>
constexpr float underflow_tolerance = P == MmaPrecision::split ? 0x1p-14f : 0x1p-9f;

// Under a scale with a higher limit, a sum can overflow before it is unscaled. Such rows are recomputed.
constexpr float max_limit = 0x1p100f;

// Up to this K, step 3 is short, and a kernel is spared the code of step 4.
constexpr int max_short_k = 256;

// Step 1 for the values of A that a thread has converted, under a scale with this limit.
template <MmaPrecision P>
__device__ bool is_out_of_range(const Range& range, float limit) {
  return is_scaled<P> && range.has_below(limit * underflow_threshold<P>) | (limit > max_limit);
}

template <MmaPrecision P>
__device__ bool is_out_of_range(const Range (&ranges)[2], const float (&inverses)[2]) {
  return is_out_of_range<P>(ranges[0], Scale::limit_of(inverses[0])) |
         is_out_of_range<P>(ranges[1], Scale::limit_of(inverses[1]));
}

// What underflow can have done to the results of one row of A.
struct RowBound {
  float largest = 0;  // magnitude in the row
  float loss = 0;     // of each of its values at most. Infinite where its sums may have overflowed.

  __device__ static RowBound of(float largest, float limit, bool is_out_of_range) {
    return {largest, limit > max_limit ? INFINITY : is_out_of_range ? limit * underflow_error : 0};
  }

  // For a row that four threads share, whose last scale `inverse` undoes.
  template <MmaPrecision P>
  __device__ static RowBound of(const Range& range, float inverse) {
    const float limit = Scale::limit_of(inverse);
    return of(over_row(range.largest(), MaxNumber()), limit, any_in_row(is_out_of_range<P>(range, limit)));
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
__device__ __forceinline__ bool has_small_result(Accumulator<BLOCK_N>& acc, const float (&inverses)[2],
                                                 const RowBound (&bounds)[2], float column_loss, int width, int64_t k) {
  float smallest[2] = {INFINITY, INFINITY};
#pragma unroll
  for (int i = 0; i < BLOCK_N / 2; ++i)
    if (i / 8 * 16 < width) smallest[acc.row_of(i)] = fminf(smallest[acc.row_of(i)], fabsf(acc.values[i]));
  return !bounds[0].is_safe<P>(smallest[0] * inverses[0], k, column_loss) ||
         !bounds[1].is_safe<P>(smallest[1] * inverses[1], k, column_loss);
}

// Step 3 for a block of 8 columns, of which this thread brings `column`. A result is right as it is
// once its sum |a * b| exceeds its `needed`. Says whether it got to the end of K.
template <MmaPrecision P, class Rows>
__device__ __forceinline__ bool recompute(Quad& results, Quad needed, Rows a, const Packed<P>& b, int column,
                                          int64_t k) {
  Quad exact = {};
#pragma unroll 1
  for (int quad = own_quad(); quad < ceil_div(k, 16) * 4; quad += 4) {
    if (__all_sync(~0u, needed[0] < 0 && needed[1] < 0 && needed[2] < 0 && needed[3] < 0)) return false;
    const Quad a0 = a(0, quad), a1 = a(1, quad), right = b.exact(column, quad);
    mma_3xtf32(exact, a0, a1, right);
    const auto magnitude = [](float value) { return fabsf(value); };
    mma_tf32(needed, each(a0, magnitude), each(a1, magnitude), each(right, [](float value) { return -fabsf(value); }));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (!(needed[i] < 0)) results[i] = exact[i];
  return true;
}

// Step 4 for `count` blocks of 8 columns. Gives a bit for each, set where the loss of A's rows applies.
template <MmaPrecision P, class Rows>
__device__ __forceinline__ uint32_t find_lossy_blocks(const RowBound (&bounds)[2], Rows a, const Packed<P>& b,
                                                      int first, int count, int64_t k) {
  const uint32_t all = ~0u >> (32 - count);
  const float loss = fmaxf(bounds[0].loss, bounds[1].loss);
  if (!__any_sync(~0u, loss > 0) || __any_sync(~0u, loss == INFINITY)) return all;
  uint32_t found = 0;
#pragma unroll 1
  for (int quad = own_quad(); quad < ceil_div(k, 16) * 4 && found != all; quad += 4) {
    Quad underflows[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float threshold = bounds[row].loss * (underflow_threshold<P> / underflow_error);
      underflows[row] = each(a(row, quad), [&](float value) { return float(value != 0 && fabsf(value) < threshold); });
    }
    if (!__any_sync(~0u, largest_of(underflows[0]) + largest_of(underflows[1]) > 0)) continue;
#pragma unroll 1
    for (int block = 0; block < count; ++block) {
      const Quad right = b.exact(first + operand_column(block), quad);
      Quad meetings = {};
      mma_tf32(meetings, underflows[0], underflows[1], each(right, [](float value) { return float(value != 0); }));
      if (__any_sync(~0u, largest_of(meetings) > 0)) found |= 1u << block;
    }
  }
  return found;
}

// Makes a warp's tile of results right, and says whether that changed `acc` and `unscale`.
//   a_out_of_range  whether is_out_of_range holds for this thread's values of A
//   column_loss     the largest of b.losses().lane_share<BLOCK_N>(first), which the caller loads early
//   bound_of(row)   the RowBound of one of this thread's two rows. The whole warp calls it.
//   a(row, quad)    four values of such a row
template <MmaPrecision P, int BLOCK_N, class Bounds, class Rows>
__device__ __forceinline__ bool repair_underflow(Accumulator<BLOCK_N>& acc, Unscale& unscale, bool a_out_of_range,
                                                 float column_loss, Bounds bound_of, Rows a, const Packed<P>& b,
                                                 int first, int64_t k) {
  if constexpr (is_scaled<P>) {
    if (__builtin_expect(!__any_sync(~0u, a_out_of_range | (column_loss > 0)), true)) return false;
    const RowBound bounds[2] = {bound_of(0), bound_of(1)};
    column_loss = ThreadGroup<32>::reduce(fmaxf(column_loss, 0), MaxNumber());
    const int width = b.columns % BLOCK_N == 0 ? BLOCK_N : b.tile_width(first, BLOCK_N);
    if (!__any_sync(~0u, has_small_result<P>(acc, unscale.rows, bounds, column_loss, width, k))) return false;

    // A copy in local memory keeps this loop rolled, and frees the accumulator's registers for it.
    // All results are unscaled here, since a recomputed one may be out of the scaled range.
    Quad blocks[BLOCK_N / 8];
    memcpy(blocks, &acc, sizeof acc);
    static_assert(BLOCK_N / 8 <= 32, "a block has one bit");
    uint32_t lossy = ~0u;
    bool may_search = k > max_short_k;
#pragma unroll 1
    for (int block = 0; block < width / 8; ++block) {
      const int column = first + result_column(block);
      const Vec<float, 2> inverses = load<2>(b.inverses().data + column), losses = load<2>(b.losses().data + column);
      const bool is_lossy = k <= max_short_k || lossy >> block & 1;
      Quad needed;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const RowBound bound = {bounds[i / 2].largest, is_lossy ? bounds[i / 2].loss : 0};
        const float scaled = blocks[block][i] * unscale.rows[i / 2];
        blocks[block][i] = scaled * inverses[i % 2];
        const bool is_safe = bound.is_safe<P>(scaled, k, losses[i % 2]);
        needed[i] = is_safe ? -INFINITY : bound.safe_from<P>(k, losses[i % 2]) * inverses[i % 2];
      }
      if (recompute(blocks[block], needed, a, b, first + operand_column(block), k) && may_search)
        lossy = find_lossy_blocks(bounds, a, b, first, width / 8, k), may_search = false;
    }
    memcpy(&acc, blocks, sizeof acc);
    unscale = {{1, 1}, b.ones()};
  }
  return is_scaled<P>;
}

}  // namespace stitch
