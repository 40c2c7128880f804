// Errors, element types and tensor views: what every other header shares.
//
// The headers that a program includes use no standard containers, which would double its build time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "detail/float8.cuh"

namespace stitch {

// Throws, with the texts joined. The C interface turns that into an error message.
[[noreturn]] void fail(const char* text, const char* more = "", const char* yet_more = "");

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) fail(call, ": ", cudaGetErrorString(status));
}

#define STITCH_CHECK(call) ::stitch::check((call), #call)

using float16 = __half;
using bfloat16 = __nv_bfloat16;
struct complex64 {
  float re, im;
  complex64() = default;
  __host__ __device__ explicit complex64(float re, float im = 0) : re(re), im(im) {}
};
struct complex128 { double re, im; };

// An element type, under its PyTorch name.
struct DType {
  const char* name = "";
  int bytes = 0;
  bool operator==(const DType& other) const { return __builtin_strcmp(name, other.name) == 0; }
};

template <class T> constexpr DType dtype_of();
#define STITCH_DTYPE(T, name) \
  template <> constexpr DType dtype_of<T>() { return {name, sizeof(T)}; }
STITCH_DTYPE(float, "float32")
STITCH_DTYPE(double, "float64")
STITCH_DTYPE(float16, "float16")
STITCH_DTYPE(bfloat16, "bfloat16")
STITCH_DTYPE(float8_e4m3fn, "float8_e4m3fn")
STITCH_DTYPE(float8_e5m2, "float8_e5m2")
STITCH_DTYPE(int64_t, "int64")
STITCH_DTYPE(int32_t, "int32")
STITCH_DTYPE(int16_t, "int16")
STITCH_DTYPE(int8_t, "int8")
STITCH_DTYPE(uint8_t, "uint8")
STITCH_DTYPE(bool, "bool")
STITCH_DTYPE(complex64, "complex64")
STITCH_DTYPE(complex128, "complex128")
#undef STITCH_DTYPE

constexpr int max_rank = 10;

// Sizes in PyTorch's order, whatever the order in memory. Strides count elements.
struct Shape {
  int rank = 0;
  int64_t sizes[max_rank] = {};
  int64_t strides[max_rank] = {};

  __host__ __device__ int64_t size(int d) const { return sizes[d < 0 ? d + rank : d]; }
  __host__ __device__ int64_t stride(int d) const { return strides[d < 0 ? d + rank : d]; }

  __host__ __device__ int64_t numel() const {
    int64_t count = 1;
    for (int d = 0; d < rank; ++d) count *= sizes[d];
    return count;
  }

  // Elements from the first to the last, gaps included.
  int64_t span() const {
    if (numel() == 0) return 0;
    int64_t last = 0;
    for (int d = 0; d < rank; ++d) last += (sizes[d] - 1) * strides[d];
    return last + 1;
  }
};

struct View : Shape {
  DType type;
  int alignment = 16;    // bytes, known before `data` is
  void* data = nullptr;
  bool settled = false;  // as in In

  bool present() const { return type.bytes != 0; }
  size_t bytes() const { return size_t(numel()) * type.bytes; }
};

// A launcher's parameters. Their types declare what the step reads and writes, which is all that
// the memory planner and graph replay know of it.
template <class T> struct In : Shape {
  const T* data;
  bool settled = false;  // no kernel that may still be running writes it: see launch.cuh
};
template <class T> struct Out : Shape { T* data; };
template <class T> struct InOut : Shape { T* data; };  // updated in place: what is not written stays

// Python's // and %, which round down.
template <class A, class B>
__host__ __device__ constexpr auto floor_div(A a, B b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class A, class B>
__host__ __device__ constexpr auto floor_mod(A a, B b) {
  return a - floor_div(a, b) * b;
}

template <class A, class B>
__host__ __device__ constexpr std::common_type_t<A, B> minimum(A a, B b) {
  return a < b || a != a ? a : b;  // unlike fminf, keeps a NaN from either side
}

template <class A, class B>
__host__ __device__ constexpr std::common_type_t<A, B> maximum(A a, B b) {
  return a > b || a != a ? a : b;
}

#if __CUDA_ARCH__ >= 800
// One instruction, where the comparisons take three.
__host__ __device__ inline float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__host__ __device__ inline float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

}  // namespace stitch
