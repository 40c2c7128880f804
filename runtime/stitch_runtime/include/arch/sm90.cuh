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
#include "wgmma.cuh"

namespace stitch::sm90 {

// The address of the block's dynamic shared memory, aligned as the 128-byte swizzle needs.
__device__ inline uint32_t shared_base() {
  extern __shared__ __align__(1024) char swizzled_shared[];
  return __cvta_generic_to_shared(swizzled_shared);
}

__device__ inline const void* shared_pointer(uint32_t address) { return __cvta_shared_to_generic(address); }

template <int kWords>
__device__ __forceinline__ void store_shared(uint32_t address, const uint32_t (&w)[kWords]) {
  static_assert(kWords == 1 || kWords == 4);
  if constexpr (kWords == 1) asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(w[0]) : "memory");
  else asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
}

// Between a thread's stores to shared memory and the barrier that lets wgmma read them.
__device__ inline void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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

// Copies the map's box at these coordinates, innermost first, with zeros outside the tensor, and counts its
// bytes at `barrier`.
template <int kRank>
__device__ __forceinline__ void tma_load(uint32_t to, const TensorMap& map, const int (&at)[kRank], uint32_t barrier) {
  static_assert(kRank == 2 || kRank == 4 || kRank == 5, "the ranks that the kernels use");
#define STITCH_TMA_LOAD(rank, further, ...)                                                                         \
  if constexpr (kRank == rank)                                                                                      \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4" \
                 further "}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(at[0]), __VA_ARGS__ : "memory");
  STITCH_TMA_LOAD(2, "", "r"(at[1]))
  STITCH_TMA_LOAD(4, ", %5, %6", "r"(at[1]), "r"(at[2]), "r"(at[3]))
  STITCH_TMA_LOAD(5, ", %5, %6, %7", "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]))
}

// Copies the pixels that lie `tap` on from each of the windows that follow the one at `at`: see im2col_map.
__device__ __forceinline__ void tma_load_im2col(uint32_t to, const TensorMap& map, const int (&at)[4], const int (&tap)[2], uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(uint16_t(tap[0])), "h"(uint16_t(tap[1]))
               : "memory");
}

// Brings a box into L2.
__device__ inline void tma_prefetch(const TensorMap& map, const int (&at)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               ::"l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]) : "memory");
}

// A whole warpgroup changes how many registers each of its threads has.
template <int kCount>
__device__ void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount)); }
template <int kCount>
__device__ void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount)); }

}  // namespace stitch::sm90

#endif
