// Stands in for the CUDA runtime when a .cu file is built for the CPU. Everything is synchronous.
#pragma once

#include <math.h>

#include <type_traits>

#include "stitch_fibers.h"

#define __host__
#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static thread_local

enum cudaError_t {
  cudaSuccess = 0, cudaErrorInvalidConfiguration = 9, cudaErrorIllegalInstruction = 715,
  cudaErrorLaunchFailure = 719
};
enum cudaMemcpyKind {
  cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16, cudaDevAttrComputeCapabilityMajor = 75 };
using cudaStream_t = struct CUstream_st*;

namespace stitch_host {

inline thread_local cudaError_t last_error = cudaSuccess;

// The build rewrites kernel<<<config>>>(args) as Launch(config).run(calls the kernel)(args).
struct Launch {
  dim3 grid, block;
  size_t shared_bytes;

  Launch(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t = nullptr)
      : grid(grid), block(block), shared_bytes(shared_bytes) {}

  void start(void (*body)(void*), void* closure) const {
    const uint64_t threads = uint64_t(block.x) * block.y * block.z;
    if (threads == 0 || threads > 1024 || block.z > 64 || grid.x == 0 || grid.y == 0 ||
        grid.z == 0 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
      last_error = cudaErrorInvalidConfiguration;
    else if (!Scheduler::instance().run(grid, block, shared_bytes, body, closure))
      last_error = cudaErrorLaunchFailure;
  }

  template <class Kernel>
  auto run(Kernel kernel) const {
    return [*this, kernel](auto... args) {
      auto thread = [&] { kernel(args...); };
      start([](void* closure) { (*static_cast<decltype(thread)*>(closure))(); }, &thread);
    };
  }
};

inline int lane() { return Scheduler::instance().lane(); }

// The value of lane `source`, or the caller's own if `valid` is false.
template <class T>
T shuffle(unsigned mask, T value, int source, bool valid) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const uint64_t* all = Scheduler::instance().exchange(mask, bits);
  if (valid) std::memcpy((void*)&value, all + source, sizeof value);
  return value;
}

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace stitch_host

inline cudaError_t cudaPeekAtLastError() { return stitch_host::last_error; }
inline cudaError_t cudaGetLastError() {
  const cudaError_t error = stitch_host::last_error;
  stitch_host::last_error = cudaSuccess;
  return error;
}
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess                     ? "no error"
         : error == cudaErrorInvalidConfiguration ? "invalid configuration argument"
         : error == cudaErrorIllegalInstruction   ? "a kernel trapped, as it does on a position out of range"
                                                  : "threads wait at a barrier that others never reach";
}

// A thread has a current context or none, and choosing a device makes that device's.
struct CUctx_st { bool is_made; };
namespace stitch_host {
inline CUctx_st contexts[8];
inline thread_local CUctx_st* context;
}  // namespace stitch_host
inline cudaError_t cudaGetDevice(int* device) {
  return *device = stitch_host::context ? stitch_host::context - stitch_host::contexts : 0, cudaSuccess;
}
inline cudaError_t cudaSetDevice(int device) {
  stitch_host::context = stitch_host::contexts + device % 8;
  return stitch_host::context->is_made = true, cudaSuccess;
}

inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t count, cudaStream_t = nullptr) {
  return std::memset(to, byte, count), cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t count, cudaMemcpyKind,
                                   cudaStream_t = nullptr) {
  return std::memmove(to, from, count), cudaSuccess;
}
template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) { return cudaSuccess; }

// A Hopper GPU of three SMs, so that a persistent kernel's blocks take several tiles of a small problem.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute == cudaDevAttrMultiProcessorCount ? 3 : 9, cudaSuccess;
}

// Barriers, shuffles and votes.
inline void __syncthreads() { stitch_host::Scheduler::instance().block_barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { stitch_host::Scheduler::instance().exchange(mask, 0); }
inline void __trap() { stitch_host::last_error = cudaErrorIllegalInstruction; }
inline void __threadfence() {}
inline void __threadfence_block() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return stitch_host::shuffle(mask, value, stitch_host::lane() / width * width + (source & (width - 1)), true);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = stitch_host::lane();
  return stitch_host::shuffle(mask, value, lane ^ bits, (lane ^ bits) / width <= lane / width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int lane = stitch_host::lane();
  return stitch_host::shuffle(mask, value, lane + delta, lane % width + int(delta) < width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int lane = stitch_host::lane();
  return stitch_host::shuffle(mask, value, lane - delta, lane % width >= int(delta));
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  const uint64_t* votes = stitch_host::Scheduler::instance().exchange(mask, vote != 0);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(votes[lane]) << lane;
  return ballot;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// One fiber runs at a time, so plain updates are atomic.
#define STITCH_ATOMIC(name, updated)              \
  template <class T>                              \
  T name(T* at, std::common_type_t<T> value) {    \
    const T old = *at;                            \
    return *at = (updated), old;                  \
  }
STITCH_ATOMIC(atomicAdd, old + value)
STITCH_ATOMIC(atomicSub, old - value)
STITCH_ATOMIC(atomicExch, value)
STITCH_ATOMIC(atomicMin, value < old ? value : old)
STITCH_ATOMIC(atomicMax, value > old ? value : old)
STITCH_ATOMIC(atomicAnd, old & value)
STITCH_ATOMIC(atomicOr, old | value)
#undef STITCH_ATOMIC

template <class T>
T atomicCAS(T* at, std::common_type_t<T> expected, std::common_type_t<T> value) {
  const T old = *at;
  if (old == expected) *at = value;
  return old;
}

// Vector types and device-only arithmetic.
#define STITCH_VECTORS(name, T)                                           \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                      \
  struct alignas(16) name##4 { T x, y, z, w; };                           \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }              \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
STITCH_VECTORS(float, float)
STITCH_VECTORS(int, int)
STITCH_VECTORS(uint, unsigned)
#undef STITCH_VECTORS

template <class T> T __ldg(const T* at) { return *at; }
template <class A, class B>
std::common_type_t<A, B> min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) { return a > b || b != b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
#define __expf expf
#define __logf logf
inline float __fmul_rn(float a, float b) {
  volatile float product = a * b;  // never part of an FMA
  return product;
}
inline float __fdividef(float a, float b) { return a / b; }
inline float __int_as_float(int x) { return stitch_host::bit_cast<float>(x); }
inline int __float_as_int(float x) { return stitch_host::bit_cast<int>(x); }
inline float __uint_as_float(unsigned x) { return stitch_host::bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return stitch_host::bit_cast<unsigned>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
