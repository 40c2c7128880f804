// IEEE half precision for the CPU build: storage, and conversions that round to nearest even.
#pragma once

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;

  __half() = default;

  __half(float value) {
    const float size = fabsf(value);
    const uint32_t raw = __float_as_uint(size) - (112u << 23);  // rebias the exponent
    bits = value != value      ? 0x7e00
           : size >= 65520     ? 0x7c00
           : size < 0x1p-14f   ? uint16_t(rintf(size * 0x1p24f))
                               : uint16_t((raw + 0xfff + (raw >> 13 & 1)) >> 13);
    bits |= __float_as_uint(value) >> 16 & 0x8000;
  }

  operator float() const {
    const uint32_t rest = bits & 0x7fff;
    const float size = rest < 0x400     ? rest * 0x1p-24f
                       : rest >= 0x7c00 ? __uint_as_float(rest << 13 | 0x7f800000)
                                        : __uint_as_float((rest << 13) + (112u << 23));
    return bits & 0x8000 ? -size : size;
  }
};

using half = __half;
inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline float __half2float(__half x) { return x; }
