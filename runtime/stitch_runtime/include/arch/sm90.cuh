// Hopper's asynchronous instructions, one wrapper each: mbarriers, TMA and wgmma.
//
// Kernels are written against these alone, so the host shim, which has the same functions, runs their
// bodies unchanged. STITCH_SM90 is defined where they exist.
#pragma once

#include "tensor_map.cuh"

#if defined(STITCH_HOST)
#define STITCH_SM90
#include <stitch_sm90.h>
#elif defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define STITCH_SM90

namespace stitch::sm90 {

// The address of the block's dynamic shared memory, aligned as the 128-byte swizzle needs.
__device__ inline uint32_t shared_base() {
  extern __shared__ __align__(1024) char swizzled_shared[];
  return __cvta_generic_to_shared(swizzled_shared);
}

__device__ inline const void* shared_pointer(uint32_t address) { return __cvta_shared_to_generic(address); }

__device__ inline void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Between initialising mbarriers and the barrier that lets TMA use them.
__device__ inline void mbarrier_init_fence() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void mbarrier_arrive_expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Until the phase of this parity is over. On a new barrier, parity 1 passes at once.
__device__ inline void mbarrier_wait(uint32_t barrier, int parity) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(barrier), "r"(parity) : "memory");
}

__device__ inline void tma_prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the map's box at (row, column), with zeros outside the matrix, and counts its bytes at `barrier`.
__device__ inline void tma_load(uint32_t to, const TensorMap& map, int row, int column, uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

// The same, from a stack of matrices.
__device__ inline void tma_load(uint32_t to, const TensorMap& map, int outer, int middle, int inner, int row, int column,
                                uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
               ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(inner), "r"(middle), "r"(outer), "r"(barrier) : "memory");
}

// A whole warpgroup changes how many registers each of its threads has.
template <int kCount>
__device__ void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount)); }
template <int kCount>
__device__ void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount)); }

// Stores four 8x8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void stmatrix(uint32_t row_address, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(row_address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until all but the last `kPending` committed groups are done.
template <int kPending>
__device__ void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory"); }

// Keeps the compiler from moving work on a wgmma's registers across this point: goes before a fence, and after a wait.
template <class Register, int kCount>
__device__ __forceinline__ void pin(Register (&registers)[kCount]) {
#pragma unroll
  for (Register& value : registers) {
    if constexpr (std::is_same_v<Register, float>) asm volatile("" : "+f"(value)::"memory");
    else asm volatile("" : "+r"(value)::"memory");
  }
}

// A wgmma operand that lies in shared memory as TMA leaves it: in boxes with rows of 128 bytes, swizzled.
// `box_bytes` is the distance to its next 64 columns, which only a transposed operand reaches.
__device__ inline uint64_t describe(uint32_t address, uint32_t box_bytes = 16) {
  constexpr uint64_t eight_rows = 1024 / 16, swizzle_128 = 1;
  return ((address & 0x3FFFF) / 16 | box_bytes / 16 << 16) | eight_rows << 32 | swizzle_128 << 62;
}

__device__ inline uint64_t advanced(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & ~0ull << 32) | (uint32_t(descriptor) + bytes / 16);
}

#define STITCH_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define STITCH_D16(i) STITCH_D4(i), STITCH_D4(i + 4), STITCH_D4(i + 8), STITCH_D4(i + 12)
#define STITCH_D_N64 STITCH_D16(0), STITCH_D16(16)
#define STITCH_D_N128 STITCH_D_N64, STITCH_D16(32), STITCH_D16(48)
#define STITCH_D_N192 STITCH_D_N128, STITCH_D16(64), STITCH_D16(80)
#define STITCH_D_N256 STITCH_D_N192, STITCH_D16(96), STITCH_D16(112)
#define STITCH_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define STITCH_THIRTY(a, b, c) STITCH_TEN(a) STITCH_TEN(b) STITCH_TEN(c)
#define STITCH_TO_60 STITCH_THIRTY(, 1, 2) STITCH_THIRTY(3, 4, 5)
#define STITCH_TO_90 STITCH_TO_60 STITCH_THIRTY(6, 7, 8)
#define STITCH_WGMMA_OF(type, n, registers, operands, flag, transposes, ...)                               \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." \
               type "." type " {" registers "}, " operands ", p, 1, 1, " transposes ";}" : STITCH_D_N##n : __VA_ARGS__)
#define STITCH_WGMMA_IF(n, ...)                                                         \
  if constexpr (2 * kCount == n) {                                                      \
    if constexpr (std::is_same_v<T, bfloat16>) STITCH_WGMMA_OF("bf16", n, __VA_ARGS__); \
    else STITCH_WGMMA_OF("f16", n, __VA_ARGS__);                                        \
  }
#define STITCH_WGMMA_SS(...) STITCH_WGMMA_IF(__VA_ARGS__, "0, 0", "l"(a), "l"(b), "r"(int(accumulates)))
#define STITCH_WGMMA_RS(...) STITCH_WGMMA_IF(__VA_ARGS__, "1", "1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// Starts d = a b' (or d += a b') for a warpgroup, where a is [64, 16] and b is [2 * kCount, 16].
template <class T, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulates) {
  static_assert(kCount % 32 == 0 && kCount <= 128, "N is 64, 128, 192 or 256");
  STITCH_WGMMA_SS(64, STITCH_THIRTY(, 1, 2) "%30,%31", "%32, %33", "%34")
  STITCH_WGMMA_SS(128, STITCH_TO_60 "%60,%61,%62,%63", "%64, %65", "%66")
  STITCH_WGMMA_SS(192, STITCH_TO_90 "%90,%91,%92,%93,%94,%95", "%96, %97", "%98")
  STITCH_WGMMA_SS(256, STITCH_TO_90 STITCH_THIRTY(9, 10, 11) "%120,%121,%122,%123,%124,%125,%126,%127", "%128, %129", "%130")
}

// Starts d += a b, with a in registers, and b transposed: [16, 2 * kCount].
template <class T, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kCount == 32 || kCount == 64, "N is 64 or 128");
  STITCH_WGMMA_RS(64, STITCH_THIRTY(, 1, 2) "%30,%31", "{%32,%33,%34,%35}, %36")
  STITCH_WGMMA_RS(128, STITCH_TO_60 "%60,%61,%62,%63", "{%64,%65,%66,%67}, %68")
}

}  // namespace stitch::sm90

#endif
