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

// As load, with fewer instructions for bfloat16.
template <int N, class T>
__device__ Vec<float, N> load_floats(const T* from) {
  if constexpr (sizeof(T) == 2) return unpack_pairs<T>(*reinterpret_cast<const Vec<uint32_t, N / 2>*>(from));
  else return load<N>(from);
}

// d[0..3] += a b' for a warp, where a has 16 rows of 32 bytes and b has 8. Floats are rounded to TF32.
template <class T>
__device__ __forceinline__ void mma_m16n8k16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  const auto operand = [](uint32_t word) {
    if constexpr (sizeof(T) == 4) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    return word;
  };
#define STITCH_MMA_SYNC(k, type)                                                                                \
  asm volatile("mma.sync.aligned.m16n8k" #k ".row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}," \
               "{%0,%1,%2,%3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                \
               : "r"(operand(a[0])), "r"(operand(a[1])), "r"(operand(a[2])), "r"(operand(a[3])), "r"(operand(b0)), "r"(operand(b1)))
  if constexpr (is_float8<T>) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto widen = [half](uint32_t word) {
        const T* codes = reinterpret_cast<const T*>(&word) + 2 * half;
        return pack_pair<float16>(codes[0], codes[1]);
      };
      mma_m16n8k16<float16>(d, {widen(a[0]), widen(a[1]), widen(a[2]), widen(a[3])}, widen(b0), widen(b1));
    }
  } else if constexpr (std::is_same_v<T, bfloat16>) STITCH_MMA_SYNC(16, "bf16");
  else if constexpr (std::is_same_v<T, float16>) STITCH_MMA_SYNC(16, "f16");
  else STITCH_MMA_SYNC(8, "tf32");
#else
  __trap();
#endif
}

}  // namespace stitch
