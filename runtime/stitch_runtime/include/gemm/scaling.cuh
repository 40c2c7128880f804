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
// This runs in main loops, so it works on pairs that are cut to bfloat16: three instructions for two
// values on Hopper, where the largest alone takes two in float32.
class Range {
 public:
  template <int COUNT>
  __device__ void include(const Vec<float, 4> (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i) include(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
  }

  __device__ float largest() const { return fmaxf(low(largest_), high(largest_)); }
  __device__ float smallest() const { return fminf(low(smallest_), high(smallest_)); }  // NaN if none

 private:
  // The smallest is kept less one in its last place, which turns a zero into a NaN.
  uint32_t largest_ = 0, smallest_ = ~0u;

  __device__ static float low(uint32_t pair) { return __uint_as_float(pair << 16); }
  __device__ static float high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

  __device__ void include(float a, float b) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rz.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(fabsf(a)), "f"(fabsf(b)));
    asm("max.bf16x2 %0, %0, %1;" : "+r"(largest_) : "r"(pair));
#if __CUDA_ARCH__ >= 900
    smallest_ = __viaddmin_u16x2(pair, ~0u, smallest_);
#else
    asm("min.bf16x2 %0, %0, %1;" : "+r"(smallest_) : "r"(pair - 0x10001));
#endif
#else
    const auto one = [&](float value) {
      const uint32_t bits = value == value ? __float_as_uint(fabsf(value)) >> 16 : 0;
      largest_ = maximum(largest_, bits), smallest_ = minimum(smallest_, (bits - 1) | 0xffff0000);
    };
    one(a), one(b);
#endif
  }
};

struct MaxNumber { __device__ float operator()(float a, float b) const { return fmaxf(a, b); } };
struct MinNumber { __device__ float operator()(float a, float b) const { return fminf(a, b); } };

// Combines the four threads that share a row.
template <class Combine>
__device__ float over_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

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
