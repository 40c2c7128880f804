// Brings float32 values into float16's range: each row of A and each column of B is scaled by a
// power of two. Values far below the largest under their scale then underflow. This file notices
// those, and underflow.cuh recomputes the results that depend on them.
#pragma once

#include "../arch/mma.cuh"

namespace stitch {

// The power of two that brings values below `limit()` to below 2^15.
struct Scale {
  static constexpr int least_exponent = 29;  // keeps the inverses below normal numbers
  int exponent = least_exponent;             // biased, as float32 stores it

  // A scale that is changed at a cost leaves this many bits free, so that it seldom must be.
  static constexpr int headroom = 4;

  __device__ static Scale of(float largest, int free_bits = 0) {
    return {clamp(int(__float_as_uint(largest) >> 23) + free_bits, least_exponent, 254)};
  }

  __device__ static float power(int biased) { return __uint_as_float(maximum(biased, 0) << 23); }
  __device__ float factor() const { return power(268 - exponent); }
  __device__ float limit() const { return power(exponent + 1); }
  // The inverses of A's and B's factors, with 2^14 moved between them so that a running sum has the
  // range of A.
  __device__ float inverse_for_a() const { return power(exponent - 28); }
  __device__ float inverse_for_b() const { return power(exponent); }
  __device__ static float limit_of(float inverse_for_a) { return inverse_for_a * 0x1p29f; }
  // What turns sums under this scale into sums under a wider one.
  __device__ float ratio_to(Scale wider) const { return power(127 + exponent - wider.exponent); }
};

// The most that underflow takes from one value, as a share of its scale's limit: half of float16's
// least subnormal, over 2^15.
constexpr float underflow_error = 0x1p-40f;

// The share of the limit under which a value is said to underflow. Above it, a value keeps all 11
// bits as float16, and at least 18 of its 22 when split.
template <MmaPrecision P>
constexpr float underflow_threshold = P == MmaPrecision::split ? 0x1p-22f : 0x1p-29f;

// The largest and the smallest magnitude among some values, aside from zeros and NaN.
//
// This runs in main loops, so it works on pairs that are cut to bfloat16. On Hopper that takes seven
// instructions for four values, where the largest alone takes four in float32.
class Range {
 public:
  template <int COUNT>
  __device__ void include(const Vec<float, 4> (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) include(values[i]);
  }

  __device__ float largest() const {
    return fmaxf(fabsf(__uint_as_float(largest_ << 16)), fabsf(__uint_as_float(largest_ & 0xffff0000)));
  }
  __device__ bool has_below(float threshold) const {
    return minimum(smallest_ << 16, smallest_ & 0xffff0000) < __float_as_uint(threshold);
  }

 private:
  // The signs of the largest mean nothing. The smallest is kept less at most one in its last place,
  // which takes a zero round to a code above all magnitudes.
  uint32_t largest_ = 0, smallest_ = ~0u;

  __device__ void include(const Vec<float, 4>& four) {
#if __CUDA_ARCH__ >= 800
    uint32_t pairs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pairs[i] = __byte_perm(__float_as_uint(four[2 * i]), __float_as_uint(four[2 * i + 1]), 0x7632);
#if __CUDA_ARCH__ >= 900
      asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest_) : "r"(pairs[i]));
      // Read as float16 the codes keep their order, and only that type gets |x| for free.
      asm("abs.f16x2 %0, %0; sub.f16x2 %0, %0, %1;" : "+r"(pairs[i]) : "r"(0x10001));
#else
      pairs[i] &= 0x7fff7fff;
      asm("max.bf16x2 %0, %0, %1;" : "+r"(largest_) : "r"(pairs[i]));
      asm("min.bf16x2 %0, %0, %1;" : "+r"(smallest_) : "r"(pairs[i] - 0x10001));  // a zero is now NaN
#endif
    }
#if __CUDA_ARCH__ >= 900
    smallest_ = __vimin3_u16x2(smallest_, pairs[0], pairs[1]);
#endif
#else
    for (const float value : four.lanes) {
      const uint32_t bits = value == value ? __float_as_uint(fabsf(value)) >> 16 : 0;
      largest_ = maximum(largest_, bits), smallest_ = minimum(smallest_, (bits - 1) | 0xffff0000);
    }
#endif
  }
};

// Max, but for ignoring NaN.
struct MaxNumber { __device__ float operator()(float a, float b) const { return fmaxf(a, b); } };

// Combines the four threads that share a row.
template <class Combine>
__device__ float over_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

__device__ inline bool any_in_row(bool vote) { return __ballot_sync(~0u, vote) >> (threadIdx.x & 28) & 15; }

// Scales and converts a thread's two rows, and gives what undoes each one's scale. `ranges` takes in
// these values, and the scales suit all that it has seen.
template <MmaPrecision P, int K_STEPS>
__device__ void convert_rows(const Vec<float, 4> (&values)[2][K_STEPS], FragmentA<P, K_STEPS>& to,
                             Range (&ranges)[2], float (&inverses)[2]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float factor = inverses[row] = 1;
    if constexpr (is_scaled<P>) {
      ranges[row].include(values[row]);
      const Scale scale = Scale::of(over_row(ranges[row].largest(), MaxNumber()));
      factor = scale.factor(), inverses[row] = scale.inverse_for_a();
    }
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) to.set(row, step, values[row][step], factor);
  }
}

}  // namespace stitch
