// A ring of stages in shared memory, which fill while earlier ones are in use.
//
// From sm_90 on, bulk copies fill a stage and its mbarrier counts their bytes. sm_80 has cp.async
// and its groups. On the CPU a copy is done at once.
#pragma once

#include "../kernel.cuh"

// On sm_120 a bulk copy to `shared::cluster` compiles to a call that spills. `shared::cta` needs PTX 8.6,
// which any nvcc for such GPUs has.
#if __CUDA_ARCH__ >= 1000
#define STITCH_BULK_DESTINATION "shared::cta"
#else
#define STITCH_BULK_DESTINATION "shared::cluster"
#endif

namespace stitch {

__device__ inline uint4* shared_memory() {
  extern __shared__ __align__(128) uint4 dynamic_shared[];
  return dynamic_shared;
}

// __syncthreads, for warps that arrive from different places in the code.
__device__ inline void block_barrier() {
#ifdef __CUDA_ARCH__
  asm volatile("bar.sync 0;" ::: "memory");
#else
  __syncthreads();
#endif
}

// Starts to copy 16 bytes to shared memory. Unless `is_inside`, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(uint4* to, const uint4* from, bool is_inside = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from), "r"(is_inside ? 16 : 0) : "memory");
#else
  *to = is_inside ? *from : uint4{};
#endif
}

// For all that this thread has started.
__device__ inline void wait_async_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// `STAGES` stages of `UNITS` times 16 bytes, for a block of `THREADS`. Every thread is both producer
// and consumer. For each iteration it calls `expect`, `copy` as needed and `commit`; and later
// `wait_copies`, `block_barrier` and `wait_full`. That barrier also frees the stage before.
template <int STAGES, int UNITS, int THREADS>
class Pipeline {
 public:
  static constexpr int bytes = STAGES * (UNITS * 16 + 8);

  __device__ Pipeline() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < STAGES) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(full_barrier(threadIdx.x)));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
#endif
  }

  // ---- Producer ----

  __device__ void expect(int iteration, int units) const {
#if __CUDA_ARCH__ >= 900
    if (warp_ == 0 && elect_one())
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                   ::"r"(full_barrier(iteration)), "r"(units * 16) : "memory");
#endif
  }

  // `LINES` lines of `length` units, each from `source(line)`, to `PITCH` apart from `offset` on.
  template <int LINES, int PITCH, class Source>
  __device__ void copy(int iteration, int offset, int length, Source source) const {
    uint4* to = stage(iteration) + offset;
#if __CUDA_ARCH__ >= 900
    // A bulk copy takes its operands from uniform registers. So the lines are dealt out among the warps and not the
    // lanes, for which ptxas would write a loop of three times the instructions.
    constexpr int warps = THREADS / 32;
    if (!elect_one()) return;
#pragma unroll
    for (int first = 0; first < LINES; first += warps) {
      const int line = first + warp_;
      if (first + warps <= LINES || line < LINES)
        asm volatile("cp.async.bulk." STITCH_BULK_DESTINATION ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(address(to + line * PITCH)), "l"(source(line)), "r"(length * 16), "r"(full_barrier(iteration))
                     : "memory");
    }
#else
#pragma unroll
    for (int first = 0; first < LINES * PITCH; first += THREADS) {
      const int i = first + threadIdx.x;
      if (i >= LINES * PITCH || i % PITCH >= length) continue;
      copy_async(to + i, source(i / PITCH) + i % PITCH);
    }
#endif
  }

  __device__ void commit() const {
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 900
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
  }

  // ---- Consumer ----

  // Waits for this thread's copies, but for those of the last `IN_FLIGHT` iterations.
  template <int IN_FLIGHT>
  __device__ void wait_copies() const {
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 900
    asm volatile("cp.async.wait_group %0;" ::"n"(IN_FLIGHT) : "memory");
#endif
  }

  __device__ const uint4* wait_full(int iteration) const {
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
                 ::"r"(full_barrier(iteration)), "r"(unsigned(iteration) / STAGES % 2) : "memory");
#endif
    return stage(iteration);
  }

 private:
  __device__ static uint4* stage(unsigned iteration) { return shared_memory() + iteration % STAGES * UNITS; }
#if __CUDA_ARCH__ >= 900
  const int warp_ = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which ptxas then knows to be uniform

  __device__ static bool elect_one() {
    int is_elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(is_elected));
    return is_elected;
  }
#endif
#ifdef __CUDA_ARCH__
  __device__ static uint32_t address(const void* shared) { return __cvta_generic_to_shared(shared); }
  __device__ static uint32_t full_barrier(unsigned iteration) {
    return address(shared_memory() + STAGES * UNITS) + iteration % STAGES * 8;
  }
#endif
};

}  // namespace stitch
