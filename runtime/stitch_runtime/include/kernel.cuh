// What kernels are written with: vector accesses, NaN-preserving activations, thread-group reductions.
#pragma once

#include "base.cuh"
#include "detail/division.cuh"
#include "launch.cuh"

namespace stitch {

constexpr int block_size = 256;

// Blocks that give each of `count` items a thread. Never zero, which would not launch.
inline unsigned blocks_for(int64_t count, int per_block = block_size) {
  const int64_t blocks = maximum((count + per_block - 1) / per_block, 1);
  if (blocks > INT32_MAX) fail("the tensor needs more blocks than a grid can hold");
  return unsigned(blocks);
}

__device__ inline int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class T>
constexpr bool is_float8 = std::is_same_v<T, float8_e4m3fn> || std::is_same_v<T, float8_e5m2>;

// Floats of 8 and 16 bits are stored as such and computed as float.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, float16> || std::is_same_v<T, bfloat16> || is_float8<T>, float, T>;

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  T lanes[N];
  __device__ T& operator[](int i) { return lanes[i]; }
  __device__ const T& operator[](int i) const { return lanes[i]; }
};

// N neighbours in as few accesses as possible. `from` and `to` are aligned as Vec<T, N> is.
template <int N, class T>
__device__ Vec<Wide<T>, N> load(const T* from) {
  const Vec<T, N> stored = *reinterpret_cast<const Vec<T, N>*>(from);
  Vec<Wide<T>, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = Wide<T>(stored[i]);
  return values;
}

// nvcc often cuts the assignment of a struct into a store for each member, which can double a
// kernel's time. So the wide instructions are spelled out.
template <class V>
__device__ void store_whole(V* to, const V& value) {
#ifdef __CUDA_ARCH__
  if constexpr (alignof(V) >= 8) {
    if (__isGlobal(to)) {
      uint32_t w[sizeof(V) / 4];
      memcpy(w, &value, sizeof(V));
      const size_t address = __cvta_generic_to_global(to);
#pragma unroll
      for (int i = 0; i < sizeof(V) / 4; i += alignof(V) / 4) {
        if constexpr (alignof(V) == 8)
          asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(address + 4 * i), "r"(w[i]), "r"(w[i + 1]) : "memory");
        else
          asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};"
                       ::"l"(address + 4 * i), "r"(w[i]), "r"(w[i + 1]), "r"(w[i + 2]), "r"(w[i + 3]) : "memory");
      }
      return;
    }
  }
#endif
  *to = value;
}

template <int N, class T>
__device__ void store(T* to, const Vec<Wide<T>, N>& values) {
  Vec<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored[i] = T(values[i]);
  store_whole(reinterpret_cast<Vec<T, N>*>(to), stored);
}

// The first `count` of them, to any address.
template <int N, class T>
__device__ void store_some(T* to, const Vec<Wide<T>, N>& values, int64_t count) {
  if (count >= N && uintptr_t(to) % alignof(Vec<T, N>) == 0) return store(to, values);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i < count) to[i] = T(values[i]);
}

template <int N, class T>
__device__ Vec<T, N> splat(T value) {
  Vec<T, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = value;
  return values;
}

// As load, but gives `fill` and reads nothing unless `inside`.
template <int N, class T>
__device__ Vec<Wide<T>, N> load_if(bool inside, const T* from, Wide<T> fill = Wide<T>()) {
  return inside ? load<N>(from) : splat<N>(fill);
}

__device__ inline bool in_range(int position, int size) { return position >= 0 && position < size; }

// The float that `x` would be after a store as T, where PyTorch keeps an intermediate in 16 bits.
template <class T>
__device__ float round_to(float x) { return float(T(x)); }

template <class T>
__host__ __device__ T relu(T x) { return maximum(x, T(0)); }

template <class T>
__host__ __device__ T clamp(T x, T low, T high) { return minimum(maximum(x, low), high); }

template <class T>
__device__ T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }

// Within a few units in the last place, and half the instructions of an exact division.
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

// x * tanh(log(1 + exp(x))), with one exponential.
template <class T>
__device__ T mish(T x) {
  const T power = exp(minimum(x, T(20))), n = power * (power + 2);
  if constexpr (std::is_same_v<T, float>) return x * __fdividef(n, n + 2);
  else return x * (n / (n + 2));
}

__device__ inline float real_part(complex64 z) { return z.re; }
__device__ inline float imag_part(complex64 z) { return z.im; }
__device__ inline complex64 operator*(complex64 a, complex64 b) {
  return complex64(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re);
}

// A position read from a tensor. One that is out of range ends the launch, as it does in PyTorch.
__device__ inline int64_t checked(int64_t position, int64_t size) {
  if (uint64_t(position) < uint64_t(size)) return position;
  __trap();
  return 0;
}

__device__ inline int64_t wrapped(int64_t position, int64_t size) {
  return checked(position < 0 ? position + size : position, size);
}

// An integer that orders as the value does, with NaN highest and earlier positions winning ties.
__device__ inline int64_t rank_max(int32_t value, int64_t position) {
  return int64_t(uint64_t(value) << 32 | uint32_t(INT32_MAX - position));
}
__device__ inline int64_t rank_min(int32_t value, int64_t position) { return rank_max(~value, position); }
__device__ inline int64_t rank_max(float value, int64_t position) {
  const int32_t bits = __float_as_int(fabsf(value));
  return rank_max(value != value ? INT32_MAX : value < 0 ? -bits : bits, position);
}
__device__ inline int64_t rank_min(float value, int64_t position) { return rank_max(-value, position); }
__device__ inline int64_t position_of(int64_t rank) { return INT32_MAX - (rank & INT32_MAX); }

struct Sum { template <class T> __device__ T operator()(T a, T b) const { return a + b; } };
struct Prod { template <class T> __device__ T operator()(T a, T b) const { return a * b; } };
struct Max { template <class T> __device__ T operator()(T a, T b) const { return maximum(a, b); } };
struct Min { template <class T> __device__ T operator()(T a, T b) const { return minimum(a, b); } };
struct LogSumExp {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a == b && isinf(a) ? a : maximum(a, b) + log1p(exp(-fabs(a - b)));
  }
};

// `Size` threads of a block, `Stride` apart, that share one row of a reduction. Neighbours
// (Stride 1) suit a row that is contiguous in memory; otherwise neighbouring threads take
// neighbouring rows. Both are powers of two.
template <int Size, int Stride = 1>
struct ThreadGroup {
  static constexpr int size = Size, width = Size * Stride;
  static constexpr int per_block = block_size / Size;
  static_assert(block_size % width == 0, "thread groups must tile the block");

  __device__ static int rank() { return threadIdx.x / Stride % Size; }

  // The ranks, rotated so that warps take whole sectors of a row that starts at element `offset`.
  __device__ static int aligned_rank(int64_t offset) { return (rank() - offset) & (Size - 1); }

  __device__ static int64_t index() {
    return int64_t(blockIdx.x) * per_block + threadIdx.x / width * Stride + threadIdx.x % Stride;
  }

  // The group's row. Spare groups redo the last one, since every thread must reach the barriers.
  __device__ static int64_t row(int64_t rows) { return minimum(index(), rows - 1); }

  // Gives every member the group's result. The whole block must call it.
  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = Stride; distance < width && distance < 32; distance *= 2)
      value = combine(value, T(__shfl_xor_sync(0xffffffff, value, distance)));

    constexpr int step = Stride > 32 ? Stride : 32;
    if constexpr (width > step) {
      __shared__ T partial[block_size];
      partial[threadIdx.x] = value;
      __syncthreads();
      const int first = threadIdx.x / width * width + threadIdx.x % step;
      value = partial[first];
#pragma unroll
      for (int i = step; i < width; i += step) value = combine(value, partial[first + i]);
      __syncthreads();
    }
    return value;
  }

  // Turns the members' values, in order of rank, into running results that go on from `carry`.
  // The whole block must call it.
  template <class T, int N, class Combine>
  __device__ static void scan(Vec<T, N>& values, T& carry, Combine combine) {
    static_assert(Stride == 1, "a scan's members are neighbours");
    constexpr int span = Size < 32 ? Size : 32;
#pragma unroll
    for (int i = 1; i < N; ++i) values[i] = combine(values[i - 1], values[i]);
    T through = values[N - 1], before = carry;
    if constexpr (Size > 1) {
#pragma unroll
      for (int distance = 1; distance < span; distance *= 2) {
        const T earlier = __shfl_up_sync(0xffffffff, through, distance, span);
        if (threadIdx.x % span >= distance) through = combine(earlier, through);
      }
      const T earlier = __shfl_up_sync(0xffffffff, through, 1, span);
      through = __shfl_sync(0xffffffff, through, span - 1, span);
      if constexpr (Size > 32) {
        __shared__ T totals[block_size / 32];
        if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = through;
        __syncthreads();
#pragma unroll
        for (int warp = 0; warp < Size / 32; ++warp) {
          if (warp == rank() / 32) before = carry;
          carry = combine(carry, totals[threadIdx.x / Size * (Size / 32) + warp]);
        }
        __syncthreads();
      }
      if (threadIdx.x % span > 0) before = combine(before, earlier);
    }
    if constexpr (Size <= 32) carry = combine(carry, through);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = combine(before, values[i]);
  }
};

}  // namespace stitch
