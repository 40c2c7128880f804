// 16-bit floats in pairs, as the tensor cores take them, and mma.sync for GPUs that have no wgmma.
#pragma once

#include "../kernel.cuh"

namespace stitch {

template <class T>
__device__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, bfloat16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  const T both[] = {T(low), T(high)};
  memcpy(&pair, both, 4);
#endif
  return pair;
}

// The toolkit's conversion of bfloat16 takes half as many instructions again.
template <class T, int kCount>
__device__ Vec<float, 2 * kCount> unpack_pairs(const Vec<uint32_t, kCount> pairs) {
  Vec<float, 2 * kCount> values;
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    if constexpr (std::is_same_v<T, float16>) values[i] = float(reinterpret_cast<const T*>(&pairs)[i]);
    else values[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  }
  return values;
}

// d[0..3] += a b' for a warp, where a is [16, 16] and b is [8, 16].
template <class T>
__device__ __forceinline__ void mma_m16n8k16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define STITCH_MMA_SYNC(type)                                                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}," \
               "{%0,%1,%2,%3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, bfloat16>) STITCH_MMA_SYNC("bf16");
  else STITCH_MMA_SYNC("f16");
#else
  __trap();
#endif
}

}  // namespace stitch
