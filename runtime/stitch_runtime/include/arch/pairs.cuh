// Arithmetic on two 16-bit floats in one register, and moving bytes within registers.
#pragma once

#include "fragments.cuh"

namespace stitch {

// a * b + c in each half, rounded once.
template <class T>
__device__ __forceinline__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, bfloat16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
#else
  const Vec<float, 8> x = unpack_pairs<T, 4>({{a, b, c, 0}});
  return pack_pair<T>(x[0] * x[2] + x[4], x[1] * x[3] + x[5]);
#endif
}

// The larger in each half, or NaN if either is.
template <class T>
__device__ __forceinline__ uint32_t max_pairs(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, bfloat16>) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  const Vec<float, 4> x = unpack_pairs<T, 2>({{a, b}});
  return pack_pair<T>(maximum(x[0], x[2]), maximum(x[1], x[3]));
#endif
}

__device__ constexpr uint32_t in_both_halves(uint32_t bits) { return bits * 0x10001; }

template <class T>
constexpr uint32_t kOne = std::is_same_v<T, bfloat16> ? 0x3f80 : 0x3c00;

template <class T>
__device__ __forceinline__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<T>(b, in_both_halves(0x8000 | kOne<T>), a);
}

// Byte i of the result is the one that nibble i of `choice` picks: 0 to 3 from `a`, and 4 to 7 from `b`.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t a, uint32_t b, uint32_t choice) {
#ifdef __CUDA_ARCH__
  return __byte_perm(a, b, choice);
#else
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i) picked |= uint8_t((uint64_t(b) << 32 | a) >> 8 * (choice >> 4 * i & 7)) << 8 * i;
  return picked;
#endif
}

// (bits & mask) ^ flips. With two constants, the compiler would take two instructions.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, (0xf0 & 0xcc) ^ 0xaa;" : "+r"(bits) : "r"(mask), "r"(flips));
  return bits;
#else
  return (bits & mask) ^ flips;
#endif
}

}  // namespace stitch
