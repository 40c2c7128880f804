// Thread block clusters, from sm_90 on. Elsewhere, and on the CPU, each block is a cluster of its own.
#pragma once

#include "../kernel.cuh"

namespace stitch::cluster {

// Whether the code that is being built has them. That for an older GPU has none, even where a newer one runs it.
inline bool is_compiled() {
#ifdef STITCH_HOST
  return false;
#else
  constexpr int architectures[] = {__CUDA_ARCH_LIST__};
  return architectures[0] >= 900;
#endif
}

#if __CUDA_ARCH__ >= 900
__device__ inline int size() { return __clusterSizeInBlocks(); }
__device__ inline int rank() { return __clusterRelativeBlockRank(); }
#else
__device__ inline int size() { return 1; }
__device__ inline int rank() { return 0; }
#endif

// Lets the blocks of a cluster write to each other's shared memory, once. It lies in shared memory itself, and
// counts the bytes that arrive. A barrier of the whole cluster would also wait for all stores to global memory.
class Inbox {
 public:
  // Every thread of the cluster calls this first. This block is to receive `bytes`.
  __device__ void open(int bytes) {
#if __CUDA_ARCH__ >= 900
    if (size() == 1) return;
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address(this)) : "memory");
    __syncwarp();  // racecheck takes the initialisation for the whole warp's
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; fence.mbarrier_init.release.cluster;"
                   ::"r"(address(this)), "r"(bytes) : "memory");
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

  // To the same place in the shared memory of block `rank` as `to` is in this block's.
  __device__ void send(int rank, Vec<float, 4>* to, const Vec<float, 4>& x) {
#if __CUDA_ARCH__ >= 900
    if (size() > 1) {
      asm volatile("{.reg .b32 to, counter; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 counter, %1, %2;"
                   "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3,%4,%5,%6}, [counter];}"
                   ::"r"(address(to)), "r"(address(this)), "r"(rank), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
      return;
    }
#endif
    *to = x;
  }

  // Every thread of the block calls this, after its own sends.
  __device__ void wait() {
#if __CUDA_ARCH__ >= 900
    if (size() > 1) {
      asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], 0;"
                   "@!done bra again;}" ::"r"(address(this)) : "memory");
      return;
    }
#endif
    __syncthreads();
  }

 private:
#if __CUDA_ARCH__ >= 900
  __device__ static uint32_t address(const void* shared) { return __cvta_generic_to_shared(shared); }
#endif
  uint64_t mbarrier_;
};

}  // namespace stitch::cluster
