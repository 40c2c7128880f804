// A ring of tiles in shared memory, which fills while earlier tiles are in use.
#pragma once

#include "../kernel.cuh"

namespace stitch {

__device__ inline uint4* shared_memory() {
  extern __shared__ __align__(128) uint4 dynamic_shared[];
  return dynamic_shared;
}

// __syncthreads, for warps that meet at different places in the code.
__device__ inline void block_barrier() {
#ifdef __CUDA_ARCH__
  asm volatile("bar.sync 0;" ::: "memory");
#else
  __syncthreads();
#endif
}

// `Count` stages of `Units` times 16 bytes, for a block of `Threads`. For each turn, every thread
// calls, in this order: `expect`, `copy` as needed, `commit`, then later `settle`, `meet`, `take`.
template <int Count, int Units, int Threads>
class Pipeline {
 public:
  static constexpr int bytes = Count * (Units * 16 + 8);

  __device__ Pipeline() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < Count) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier(threadIdx.x)));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
#endif
  }

  __device__ void expect(int turn, int units) const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(turn)), "r"(units * 16) : "memory");
#endif
  }

  // `Lines` lines of `length` units, each from `source(line)`, to `Pitch` apart from `offset` on.
  template <int Lines, int Pitch, class Source>
  __device__ void copy(int turn, int offset, int length, Source source) const {
    uint4* to = stage(turn) + offset;
#if __CUDA_ARCH__ >= 900
    // A warp issues its lanes' copies one by one, so the lines are dealt out among the warps.
    const int line = threadIdx.x % 32 * (Threads / 32) + threadIdx.x / 32;
    if (line < Lines)
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                   ::"r"(address(to + line * Pitch)), "l"(source(line)), "r"(length * 16), "r"(barrier(turn))
                   : "memory");
#else
#pragma unroll
    for (int first = 0; first < Lines * Pitch; first += Threads) {
      const int i = first + threadIdx.x;
      if (i >= Lines * Pitch || i % Pitch >= length) continue;
#if __CUDA_ARCH__ >= 800
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   ::"r"(address(to + i)), "l"(source(i / Pitch) + i % Pitch) : "memory");
#else
      to[i] = source(i / Pitch)[i % Pitch];
#endif
    }
#endif
  }

  __device__ void commit() const {
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 900
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
  }

  // Waits for this thread's copies, but for the last `Later` turns'.
  template <int Later>
  __device__ void wait_copies() const {
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 900
    asm volatile("cp.async.wait_group %0;" ::"n"(Later) : "memory");
#endif
  }

  __device__ const uint4* take(int turn) const {
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
                 ::"r"(barrier(turn)), "r"(unsigned(turn) / Count % 2) : "memory");
#endif
    return stage(turn);
  }

 private:
  __device__ static uint4* stage(unsigned turn) { return shared_memory() + turn % Count * Units; }
#ifdef __CUDA_ARCH__
  __device__ static uint32_t address(const void* shared) { return __cvta_generic_to_shared(shared); }
  __device__ static uint32_t barrier(unsigned turn) {
    return address(shared_memory() + Count * Units) + turn % Count * 8;
  }
#endif
};

// Lets `kernel` have more than the default 48 KB.
template <class Kernel>
int allow_shared(Kernel kernel, int bytes) {
  if (bytes > 48 << 10)
    STITCH_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  return bytes;
}

}  // namespace stitch
