// Thread block clusters, from sm_90 on. Elsewhere, and on the CPU, each block is a cluster of its own.
#pragma once

#include "../base.cuh"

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

// Every thread arrives and waits in turn. After `wait`, what any did before it arrived can be seen.
__device__ inline void arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;"); }  // shows only that it has started
__device__ inline void wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in another block's shared memory. That block must have started.
template <class T>
__device__ T* in_block(int rank, T* shared) { return static_cast<T*>(__cluster_map_shared_rank(shared, rank)); }
#else
__device__ inline int size() { return 1; }
__device__ inline int rank() { return 0; }
__device__ inline void arrive() {}
__device__ inline void arrive_relaxed() {}
__device__ inline void wait() { __syncthreads(); }

template <class T>
__device__ T* in_block(int, T* shared) { return shared; }
#endif

}  // namespace stitch::cluster
