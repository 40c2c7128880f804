// bfloat16 for the CPU build: storage, and conversions that round to nearest even.
#pragma once

#include "cuda_runtime.h"

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;

  __nv_bfloat16(float value) {
    const uint32_t raw = __float_as_uint(value);
    bits = value != value ? 0x7fff : uint16_t((raw + 0x7fff + (raw >> 16 & 1)) >> 16);
  }

  operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};

inline __nv_bfloat16 __float2bfloat16(float x) { return x; }
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline float __bfloat162float(__nv_bfloat16 x) { return x; }
