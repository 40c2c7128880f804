// The MMA of a warp's 16 rows of A, held in registers, with a tile of B in shared memory.
//
// The instruction is wgmma on Hopper, mma.sync on other GPUs from sm_80, and plain arithmetic on
// the CPU. All three have the same register layout, so the main loops above do not know which runs.
#pragma once

#include "../kernel.cuh"

#ifdef STITCH_HOST
#include <stitch_mma.h>
#endif

namespace stitch {

// How float32 values reach the 16-bit tensor cores.
//
// Splitting into bfloat16 parts would need no scaling. But three such MMAs have ten times PyTorch's
// error, which a saturated softmax or tanh turns into a miss of the `match` tolerance.
enum class MmaPrecision {
  bfloat16,  // rounded, as under autocast
  float16,   // scaled by a power of two, then rounded: TF32's accuracy at twice its rate
  split,     // scaled, then split into a high and a low float16: float32's accuracy for three MMAs
};

template <MmaPrecision P> constexpr int parts = P == MmaPrecision::split ? 2 : 1;
template <MmaPrecision P> constexpr bool is_scaled = P != MmaPrecision::bfloat16;
template <MmaPrecision P> using Half = std::conditional_t<is_scaled<P>, float16, bfloat16>;

// Two values as one register of each part. Only `split` writes `low`.
template <MmaPrecision P>
__device__ void convert_pair(float a, float b, uint32_t& high, uint32_t& low) {
#ifdef STITCH_HOST
  high = Half<P>(a).bits | uint32_t(Half<P>(b).bits) << 16;
  if (P == MmaPrecision::split) low = float16(a - float16(a)).bits | uint32_t(float16(b - float16(b)).bits) << 16;
#else
  const auto bits = [](auto pair) { return reinterpret_cast<const uint32_t&>(pair); };
  if constexpr (P == MmaPrecision::bfloat16) {
    high = bits(__floats2bfloat162_rn(a, b));
  } else {
    const __half2 rounded = __floats2half2_rn(a, b);
    high = bits(rounded);
    if constexpr (P == MmaPrecision::split)
      low = bits(__floats2half2_rn(a - __low2float(rounded), b - __high2float(rounded)));
  }
#endif
}

// A thread has two rows, 8 apart, and out of every 16 columns (a step) 4 neighbours (a quad), which
// make one 16-byte access. The instructions give thread t the columns 2t, 2t+1, 2t+8 and 2t+9
// instead, so B is stored with column i at this position.
__host__ __device__ constexpr int mma_order(int i) { return (i & ~15) | (i & 2) << 2 | (i & 12) >> 1 | (i & 1); }

__device__ inline int own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
__device__ inline int own_quad() { return threadIdx.x % 4; }

// A thread's share of A, over `K_STEPS` times 16 of K.
template <MmaPrecision P, int K_STEPS>
struct FragmentA {
  uint32_t words[parts<P>][K_STEPS][4];

  __device__ void set(int row, int step, const Vec<float, 4>& values, float factor) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      convert_pair<P>(values[2 * i] * factor, values[2 * i + 1] * factor, words[0][step][2 * i + row],
                      words[parts<P> - 1][step][2 * i + row]);
  }

  // Call this before each MMA if the fragment stays the same through a loop that has another MMA too.
  // ptxas 13.0 otherwise may give both operands the same registers, and so overwrite this one. It has
  // done that where the two wgmma have one shape. `zero` must be a 0 that the compiler cannot know.
  __device__ void redefine(uint32_t zero) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#pragma unroll
    for (int i = 0; i < parts<P> * K_STEPS * 4; ++i) words[i / 4 / K_STEPS][i / 4 % K_STEPS][i % 4] ^= zero;
#endif
  }
};

// A thread's share of a result that is `N` columns wide.
template <int N>
struct alignas(16) Accumulator {
  static_assert(N % 16 == 0, "a thread has 4 of every 16 columns");
  float values[N / 2];

  __device__ float& operator()(int row, int step, int i) {
    return values[step * 8 + i / 2 * 4 + row * 2 + i % 2];
  }
  __device__ static constexpr int row_of(int position) { return position / 2 % 2; }
};

// A tile of B is [K_STEPS][STRIDE / 8][2][parts][8] units of 16 bytes, each with 8 of K (a slab) for one column.
// So any range of columns is contiguous within a step, and one copy brings it.
template <MmaPrecision P>
__host__ __device__ constexpr int64_t place_in_b(int64_t stride, int64_t column, int64_t slab, int part = 0) {
  return ((slab / 2 * stride + column / 8 * 8) * 2 + slab % 2 * 8) * parts<P> + part * 8 + column % 8;
}

// The MMAs of one tile, in order. For `split` they are low A by high B, high by low, and high by
// high: the small ones first, because tensor cores round the running sum towards zero.
template <MmaPrecision P, int K_STEPS, int STRIDE>
struct MmaSequence {
  static constexpr int passes = P == MmaPrecision::split ? 3 : 1, length = passes * K_STEPS;

  __device__ static constexpr int step(int i) { return i % K_STEPS; }
  __device__ static constexpr int part_of_a(int i) { return (passes - 1 - i / K_STEPS) / 2; }
  __device__ static constexpr int offset_in_b(int i) {
    return place_in_b<P>(STRIDE, 0, 2 * step(i), (passes - 1 - i / K_STEPS) % 2);
  }
};

// Each architecture defines mma<STRIDE>(acc, a, b, accumulates), which is acc = a * b, or
// acc += a * b. The four warps of a warpgroup call it together, and it returns when it is done.

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)  // ---- Hopper: wgmma ----

#define STITCH_8(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                       "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define STITCH_16(d, i) STITCH_8(d, i), STITCH_8(d, i + 8)
#define STITCH_32(d, i) STITCH_16(d, i), STITCH_16(d, i + 16)
#define STITCH_64(d, i) STITCH_32(d, i), STITCH_32(d, i + 32)
#define STITCH_LIST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define STITCH_LIST_16 STITCH_LIST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define STITCH_LIST_32 STITCH_LIST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define STITCH_LIST_64 STITCH_LIST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                                      ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define STITCH_WGMMA_AS(type, columns, count, operands, flag)                              \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0;"                                \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type       \
               "{" STITCH_LIST_##count "}, " operands ", p, 1, 1, 0;}"                     \
               : STITCH_##count(acc, 0)                                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"(int(accumulates)))
#define STITCH_WGMMA(...)                                                          \
  if constexpr (P == MmaPrecision::bfloat16) STITCH_WGMMA_AS("bf16", __VA_ARGS__); \
  else STITCH_WGMMA_AS("f16", __VA_ARGS__)

// One step of K for `N` columns, as instructions whose widths are powers of two.
template <MmaPrecision P, int N>
__device__ __forceinline__ void wgmma(float* acc, const uint32_t (&a)[4], uint64_t descriptor, bool accumulates) {
  constexpr int width = N >= 128 ? 128 : N >= 64 ? 64 : N >= 32 ? 32 : 16;
  if constexpr (width == 128) { STITCH_WGMMA(128, 64, "{%64,%65,%66,%67}, %68", "%69"); }
  if constexpr (width == 64) { STITCH_WGMMA(64, 32, "{%32,%33,%34,%35}, %36", "%37"); }
  if constexpr (width == 32) { STITCH_WGMMA(32, 16, "{%16,%17,%18,%19}, %20", "%21"); }
  if constexpr (width == 16) { STITCH_WGMMA(16, 8, "{%8,%9,%10,%11}, %12", "%13"); }
  if constexpr (N > width) wgmma<P, N - width>(acc + width / 2, a, descriptor + place_in_b<P>(0, width, 0), accumulates);
}

template <int STRIDE, MmaPrecision P, int N, int K_STEPS>
__device__ __forceinline__ void mma(Accumulator<N>& acc, FragmentA<P, K_STEPS>& a, const uint4* b, bool accumulates) {
  using Sequence = MmaSequence<P, K_STEPS, STRIDE>;
  // Where the tile starts, and the distances to the next 8 of K and the next 8 columns.
  const uint64_t descriptor = uint32_t(__cvta_generic_to_shared(b)) % (1 << 18) / 16 |
                              place_in_b<P>(STRIDE, 0, 1) << 16 | place_in_b<P>(STRIDE, 8, 0) << 32;
  const auto fence_registers = [&] {  // keeps the compiler from touching those that are in flight
    // nvcc 13.0 may leave a range-based loop rolled here, and so put the accumulator in local memory.
#pragma unroll
    for (int i = 0; i < N / 2; ++i) asm volatile("" : "+f"(acc.values[i])::"memory");
#pragma unroll
    for (int i = 0; i < parts<P> * K_STEPS * 4; ++i)
      asm volatile("" : "+r"(a.words[i / 4 / K_STEPS][i / 4 % K_STEPS][i % 4])::"memory");
  };
  fence_registers();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < Sequence::length; ++i)
    wgmma<P, N>(acc.values, a.words[Sequence::part_of_a(i)][Sequence::step(i)],
                descriptor + Sequence::offset_in_b(i), accumulates || i > 0);
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  fence_registers();
}

#elif __CUDA_ARCH__ >= 800  // ---- Other GPUs: ldmatrix and mma.sync ----

#define STITCH_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"      \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"            \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(v[2 * half]), "r"(v[2 * half + 1]))

template <int STRIDE, MmaPrecision P, int N, int K_STEPS>
__device__ __forceinline__ void mma(Accumulator<N>& acc, FragmentA<P, K_STEPS>& a, const uint4* b, bool accumulates) {
  using Sequence = MmaSequence<P, K_STEPS, STRIDE>;
  if (!accumulates) acc = {};
  const int lane = threadIdx.x % 32;
  const uint32_t start = __cvta_generic_to_shared(b + place_in_b<P>(STRIDE, lane / 16 * 8 + lane % 8, lane / 8 % 2));
#pragma unroll
  for (int i = 0; i < Sequence::length; ++i) {
    const uint32_t(&w)[4] = a.words[Sequence::part_of_a(i)][Sequence::step(i)];
#pragma unroll
    for (int column = 0; column < N; column += 16) {
      uint32_t v[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                   : "r"(start + 16 * int(Sequence::offset_in_b(i) + place_in_b<P>(STRIDE, column, 0))) : "memory");
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* d = acc.values + column / 2 + half * 4;
        if constexpr (P == MmaPrecision::bfloat16) STITCH_MMA("bf16");
        else STITCH_MMA("f16");
      }
    }
  }
}

#elif defined(STITCH_HOST)  // ---- The CPU ----

template <int STRIDE, MmaPrecision P, int N, int K_STEPS>
void mma(Accumulator<N>& acc, FragmentA<P, K_STEPS>& a, const uint4* b, bool accumulates) {
  using stitch_host::lane_of, stitch_host::register_of;
  const auto widen = [one = stitch_host::Widening<Half<P>>()](const void* high, int to_low, int i) {
    return one(high, i) + (P == MmaPrecision::split ? one(high, to_low + i) : 0);
  };
  if (!accumulates) acc = {};
  struct Lane { float* acc; FragmentA<P, K_STEPS>& a; } own = {acc.values, a};
  stitch_host::once_for_warp(own, [&](auto lane) {
    stitch_host::multiply_rows<16 * K_STEPS>(
        N, [&](int row, int k) { return widen(&lane(lane_of(row, k)).a.words[0][k / 16][k / 8 % 2 * 2 + row / 8], 8 * K_STEPS, k % 2); },
        [&](unsigned k, unsigned column) { return widen(b + place_in_b<P>(STRIDE, column, k / 8), 64, k % 8); },
        [&](int row, int column) -> float& { return lane(lane_of(row, column)).acc[register_of(row, column)]; });
  });
}

#else  // ---- GPUs before sm_80, which the loader refuses, and nvcc's pass over host code ----

template <int STRIDE, MmaPrecision P, int N, int K_STEPS>
__device__ void mma(Accumulator<N>&, FragmentA<P, K_STEPS>&, const uint4*, bool) { __trap(); }

#endif

}  // namespace stitch
