// Programmatic dependent launch (PDL): a kernel starts while the one before it still runs, and waits
// for it only where it first needs memory. From sm_90 on, that hides the gap between two kernels.
//
// Every kernel that starts early waits before it ends. So once the kernel before has finished, all
// earlier ones have, and memory that the workspace hands on is free too. A kernel that is launched
// with <<<>>>, or by a library, starts after all of them, and may stand anywhere between.
// The build refuses a kernel that starts early and uses a tensor before it waits: source/waits.py.
#pragma once

#include "base.cuh"

namespace stitch {

#ifdef STITCH_HOST
inline thread_local bool has_waited;
#endif

// Lets the next kernel start, once every block of this one has called this or ended. Ahead of the wait, it is
// only for a kernel that starts early if its weights are `settled`, and not otherwise.
//
// It pays before a kernel that loads weights meanwhile, and takes an SM for each block. Before any other, chains of
// small kernels took up to 13% longer on an H200 than with the start that a kernel's end gives by itself.
__device__ inline void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when all earlier kernels have finished. A thread calls it before it writes to global memory, or
// reads any that is not `settled`. Without an early start, it does nothing.
__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  // ptxas takes what lies behind a const __restrict__ pointer never to change, and orders its loads freely
  // around this instruction. It lifts none above a loop, and no SM has the number that would repeat this one.
  asm volatile("{.reg .b32 sm; .reg .pred never; again: griddepcontrol.wait;"
               "mov.u32 sm, %%smid; setp.eq.u32 never, sm, %0; @never bra.uni again;}" ::"n"(0xfff) : "memory");
#elif defined(STITCH_HOST)
  has_waited = true;
#endif
}

// Asks L2 for the line at `address`. That is right before the wait too, whoever writes there.
__device__ inline void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// The same for the start of a tensor, shared out among the grid's first blocks, which start soonest.
template <class T>
__device__ void prefetch(const T* data, int64_t count) {
  constexpr unsigned line = 128, most_blocks = 128, most_lines = 4;
  if (blockIdx.x >= most_blocks) return;
#pragma unroll
  for (unsigned i = 0; i < most_lines; ++i) {
    const unsigned offset = ((i * minimum(gridDim.x, most_blocks) + blockIdx.x) * blockDim.x + threadIdx.x) * line;
    if (i * 32 * line < count * sizeof(T) && offset < count * sizeof(T)) prefetch((const char*)data + offset);
  }
}

// Lets `kernel` have more than the default 48 KB.
template <class Kernel>
int allow_shared(Kernel kernel, int bytes) {
  if (bytes > 48 << 10)
    STITCH_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  return bytes;
}

struct LaunchConfig {
  dim3 grid, block;
  int shared_bytes;
  cudaStream_t stream;
  bool may_start_early = true;  // not if the kernel reads something ahead of its wait that is not `settled`
  unsigned cluster = 1;         // blocks in each, along x. The shim has no clusters.
};

// kernel<<<config>>>(arguments...), for a kernel that calls wait_for_inputs.
template <class... Parameters, class... Arguments>
void launch_early(void (*kernel)(Parameters...), const LaunchConfig& config, const Arguments&... arguments) {
  allow_shared(kernel, config.shared_bytes);
#ifdef STITCH_HOST
  has_waited = false;
  kernel<<<config.grid, config.block, config.shared_bytes, config.stream>>>(Parameters(arguments)...);
  if (!has_waited && cudaPeekAtLastError() == cudaSuccess) fail("a kernel that starts early never waited");
#else
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t all = {config.grid, config.block, size_t(config.shared_bytes), config.stream, attributes};
  // Code for an older GPU has no wait, even where a newer one runs it. Graphs keep early starts from CUDA 12.3.
  constexpr int architectures[] = {__CUDA_ARCH_LIST__};
  if (config.may_start_early && architectures[0] >= 900 && CUDART_VERSION >= 12030) {
    attributes[all.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[all.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (config.cluster > 8)
    STITCH_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  if (config.cluster > 1) {
    attributes[all.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[all.numAttrs++].val.clusterDim = {config.cluster, 1, 1};
  }
  check(cudaLaunchKernelEx(&all, kernel, arguments...), "launch");
#endif
}

}  // namespace stitch
