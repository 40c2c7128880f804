// A warp's MMA of 16 rows, 8 columns and 16 of K, with both operands in registers and float32's range.
//
// A thread brings a quad along K for its two rows of A, and for one column of B. It gets [row][2]
// results: values 4 * block and on of an Accumulator, where a block is half a step.
#pragma once

#include "mma.cuh"

namespace stitch {

using Quad = Vec<float, 4>;

// The column of B that this thread brings, and the first of the two whose results it gets.
__device__ inline int operand_column(int block) {
  return block / 2 * 16 + threadIdx.x % 32 / 8 * 4 + block % 2 * 2 + threadIdx.x / 4 % 2;
}
__device__ inline int result_column(int block) { return block / 2 * 16 + own_quad() * 4 + block % 2 * 2; }

__device__ inline float cut_to_tf32(float value) { return __uint_as_float(__float_as_uint(value) & 0xffffe000); }

template <class Function>
__device__ __forceinline__ Quad each(const Quad& four, Function function) {
  return {{function(four[0]), function(four[1]), function(four[2]), function(four[3])}};
}

// acc += a * b, with the operands cut to TF32.
__device__ __forceinline__ void mma_tf32(Quad& acc, const Quad& a0, const Quad& a1, const Quad& b) {
#if __CUDA_ARCH__ >= 800
  const auto bits = [](float value) { return __float_as_uint(value); };
#pragma unroll
  for (int i = 0; i < 4; i += 2)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
                 : "r"(bits(a0[i])), "r"(bits(a1[i])), "r"(bits(a0[i + 1])), "r"(bits(a1[i + 1])),
                   "r"(bits(b[i])), "r"(bits(b[i + 1])));
#elif defined(STITCH_HOST)
  struct Lane { Quad &acc, a[2], b; } own = {acc, {each(a0, cut_to_tf32), each(a1, cut_to_tf32)}, each(b, cut_to_tf32)};
  stitch_host::once_for_warp(own, [](auto lane) {
    stitch_host::multiply_rows<16>(
        8, [&](unsigned row, unsigned k) { return lane(row % 8 * 4 + k / 4).a[row / 8][k % 4]; },
        [&](unsigned k, unsigned column) { return lane(column * 4 + k / 4).b[k % 4]; },
        [&](int row, int column) -> float& { return lane(stitch_host::lane_of(row, column)).acc[stitch_host::register_of(row, column)]; });
  });
#else
  __trap();
#endif
}

// acc += a * b with float32's accuracy, by three MMAs of high and low parts.
__device__ __forceinline__ void mma_3xtf32(Quad& acc, const Quad& a0, const Quad& a1, const Quad& b) {
  // An infinity has no low part, and must not meet one of 0.
  const auto finite = [](float value) { return fabsf(value) < INFINITY ? value : 0; };
  // Scaled up as far as cannot overflow, so that the low parts of the least values keep their bits.
  const auto low = [&](float value) { return (finite(value) - cut_to_tf32(finite(value))) * 0x1p9f; };
  Quad partial = {};  // apart from `acc`, since tensor cores round their sums towards zero
  mma_tf32(partial, each(a0, low), each(a1, low), each(b, finite));
  mma_tf32(partial, each(a0, finite), each(a1, finite), each(b, low));
  partial = each(partial, [](float value) { return value * 0x1p-9f; });
  mma_tf32(partial, a0, a1, b);
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i] += partial[i];
}

}  // namespace stitch
