// The two 8-bit floats. The toolkit's own header for them would slow every build.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace stitch {

// A sign, 7 - kMantissa bits of exponent and kMantissa of mantissa. `kLargest` has the bits of the largest finite
// value. Rounding is to nearest even. E5M2 overflows to infinity, and E4M3, which has none, saturates.
template <int kMantissa, int kLargest>
struct Float8 {
  static constexpr bool kIsE4M3 = kMantissa == 3;
  static constexpr int kDropped = 23 - kMantissa, kBias = (1 << (6 - kMantissa)) - 1, kRebias = (127 - kBias) << 23;
  static constexpr float kLeastNormal = 1.0f / (1 << (kBias - 1)), kLeast = kLeastNormal / (1 << kMantissa);
  uint8_t bits;

  Float8() = default;

  __device__ Float8(float value) {
#if __CUDA_ARCH__ >= 890
    if constexpr (kIsE4M3) {
      uint16_t both;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(both) : "f"(value));
      bits = uint8_t(both);
      return;
    }
#endif
    const float size = fabsf(value);
    const uint32_t raw = __float_as_uint(size) - kRebias, most = kLargest + !kIsE4M3;
    const uint32_t rounded = (raw + (1 << (kDropped - 1)) - 1 + (raw >> kDropped & 1)) >> kDropped;
    bits = value != value ? 0x7f : size < kLeastNormal ? uint8_t(rintf(size / kLeast)) : rounded < most ? rounded : most;
    bits |= __float_as_uint(value) >> 24 & 0x80;
  }

  __device__ operator float() const {
#if __CUDA_ARCH__ >= 890
    if constexpr (kIsE4M3) {
      float value;
      asm("{.reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %1; mov.b32 {low, high}, both;"
          "cvt.f32.f16 %0, low;}" : "=f"(value) : "h"(uint16_t(bits)));
      return value;
    }
#endif
    const uint32_t rest = bits & 0x7f;
    const float size = rest < 1 << kMantissa ? rest * kLeast
                       : rest <= kLargest    ? __uint_as_float((rest << kDropped) + kRebias)
                                             : __uint_as_float(0x7f800000 | (rest % 4) << 21);
    return bits & 0x80 ? -size : size;
  }
};

using float8_e4m3fn = Float8<3, 0x7e>;
using float8_e5m2 = Float8<2, 0x7b>;

}  // namespace stitch
