// A warp's 16 rows, held in registers, times a tile in shared memory.
//
// This is the one place that knows the tensor-core instructions: wgmma on Hopper, mma.sync on other
// cards from sm_80, and plain arithmetic on the host.
#pragma once

#include "../kernel.cuh"

namespace stitch {

// How float32 values reach the 16-bit tensor cores.
enum class MmaPrecision {
  bfloat16,  // rounded, as under autocast
  float16,   // scaled by a power of two, then rounded: TF32's accuracy and range at twice its rate
  split,     // scaled, then split into two float16 parts: float32's accuracy for three products
};

template <MmaPrecision T> constexpr int parts = T == MmaPrecision::split ? 2 : 1;

// Two values as one register of each part.
template <MmaPrecision T>
__device__ void narrow(float a, float b, uint32_t& high, uint32_t& low) {
#ifdef STITCH_HOST
  using Half = std::conditional_t<T == MmaPrecision::bfloat16, bfloat16, float16>;
  high = Half(a).bits | uint32_t(Half(b).bits) << 16;
  if (T == MmaPrecision::split) low = Half(a - Half(a)).bits | uint32_t(Half(b - Half(b)).bits) << 16;
#else
  const auto bits = [](auto pair) { return reinterpret_cast<const uint32_t&>(pair); };
  if constexpr (T == MmaPrecision::bfloat16) {
    high = bits(__floats2bfloat162_rn(a, b));
  } else {
    const __half2 rounded = __floats2half2_rn(a, b);
    high = bits(rounded);
    if constexpr (T == MmaPrecision::split)
      low = bits(__floats2half2_rn(a - __low2float(rounded), b - __high2float(rounded)));
  }
#endif
}

// A thread has two rows, 8 apart, and 4 neighbours out of every 16 columns. The instructions give it
// columns 2t, 2t+1, 2t+8 and 2t+9 instead, so tiles are stored with their columns in this order.
__host__ __device__ constexpr int shuffled(int i) { return (i & ~15) | (i & 2) << 2 | (i & 12) >> 1 | (i & 1); }

__device__ inline int own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
__device__ inline int own_quad() { return threadIdx.x % 4; }

// A thread's share of the left operand, over `Steps` times 16 terms.
template <MmaPrecision T, int Steps>
struct Fragments {
  uint32_t words[parts<T>][Steps][4];

  __device__ void set(int row, int step, const Vec<float, 4>& values, float scale) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      narrow<T>(values[2 * i] * scale, values[2 * i + 1] * scale, words[0][step][2 * i + row],
                words[parts<T> - 1][step][2 * i + row]);
  }
};

// A thread's share of the result.
template <int Columns>
struct Accumulator {
  float values[Columns / 2];

  __device__ float& operator()(int row, int step, int i) {
    return values[step * 8 + i / 2 * 4 + row * 2 + i % 2];
  }
  __device__ static constexpr int row_of(int position) { return position / 2 % 2; }
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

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
               : STITCH_##count(sums, 0)                                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(tile), "r"(int(adds)))
#define STITCH_WGMMA(...)                                                  \
  if constexpr (T == MmaPrecision::bfloat16) STITCH_WGMMA_AS("bf16", __VA_ARGS__); \
  else STITCH_WGMMA_AS("f16", __VA_ARGS__)

template <MmaPrecision T, int Columns>
__device__ __forceinline__ void wgmma(float* sums, const uint32_t (&a)[4], uint64_t tile, bool adds) {
  constexpr int first = Columns >= 128 ? 128 : Columns >= 64 ? 64 : Columns >= 32 ? 32 : 16;
  if constexpr (first == 128) { STITCH_WGMMA(128, 64, "{%64,%65,%66,%67}, %68", "%69"); }
  if constexpr (first == 64) { STITCH_WGMMA(64, 32, "{%32,%33,%34,%35}, %36", "%37"); }
  if constexpr (first == 32) { STITCH_WGMMA(32, 16, "{%16,%17,%18,%19}, %20", "%21"); }
  if constexpr (first == 16) { STITCH_WGMMA(16, 8, "{%8,%9,%10,%11}, %12", "%13"); }
  if constexpr (Columns > first) wgmma<T, Columns - first>(sums + first / 2, a, tile + first, adds);
}

#endif

// sums = a * tile, or with `adds`, sums += a * tile. Four neighbouring warps call it together.
//
// `tile` is [2 * Steps][parts][Stride] of 16 bytes: 8 terms of one column each. The small products
// come first, because the tensor cores round each running sum towards zero.
template <int Stride, MmaPrecision T, int Columns, int Steps>
__device__ __forceinline__ void multiply(Accumulator<Columns>& sums, Fragments<T, Steps>& a,
                                         const uint4* tile, bool adds) {
  constexpr int slab = parts<T> * Stride, products = T == MmaPrecision::split ? 3 : 1;
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  // Where the tile starts, and the distances to the next 8 terms and the next 8 columns.
  const uint64_t start = uint32_t(__cvta_generic_to_shared(tile)) % (1 << 18) / 16 |
                         uint64_t(slab) << 16 | uint64_t(8) << 32;
  const auto pin = [&] {  // keeps the compiler from touching registers that are in flight
#pragma unroll
    for (float& sum : sums.values) asm volatile("" : "+f"(sum)::"memory");
#pragma unroll
    for (int i = 0; i < parts<T> * Steps * 4; ++i)
      asm volatile("" : "+r"(a.words[i / 4 / Steps][i / 4 % Steps][i % 4])::"memory");
  };
  pin();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < products * Steps; ++i) {
    const int product = products - 1 - i / Steps, step = i % Steps;
    wgmma<T, Columns>(sums.values, a.words[product / 2][step],
                      start + 2 * step * slab + product % 2 * Stride, adds || i > 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin();
#elif __CUDA_ARCH__ >= 800
  if (!adds) sums = {};
  const int lane = threadIdx.x % 32;
  const uint32_t start = __cvta_generic_to_shared(tile + lane / 8 % 2 * slab + lane / 16 * 8 + lane % 8);
#pragma unroll
  for (int i = 0; i < products * Steps; ++i) {
    const int product = products - 1 - i / Steps, step = i % Steps;
    const uint32_t(&w)[4] = a.words[product / 2][step];
#pragma unroll
    for (int column = 0; column < Columns; column += 16) {
      uint32_t b[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                   : "r"(start + 16 * (2 * step * slab + product % 2 * Stride + column)) : "memory");
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* d = sums.values + column / 2 + half * 4;
#define STITCH_MMA(type)                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                          \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                       \
      : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]))
        if constexpr (T == MmaPrecision::bfloat16) STITCH_MMA("bf16");
        else STITCH_MMA("f16");
      }
    }
  }
#elif defined(STITCH_HOST)
  using Half = std::conditional_t<T == MmaPrecision::bfloat16, bfloat16, float16>;
  static const std::vector<float> table = [] {
    std::vector<float> values(1 << 16);
    for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = stitch_host::bit_cast<Half>(uint16_t(bits));
    return values;
  }();
  const auto widen = [values = table.data()](const void* high, int to_low, int i) {
    const uint16_t* halves = static_cast<const uint16_t*>(high);
    return values[halves[i]] + (T == MmaPrecision::split ? values[halves[to_low + i]] : 0);
  };
  if (!adds) sums = {};
  // One lane does the warp's work, so that the tile is widened once.
  struct Lane { float* sums; Fragments<T, Steps>* a; } own = {sums.values, &a};
  const uint64_t* lanes = stitch_host::Scheduler::instance().exchange(~0u, uint64_t(&own));
  if (threadIdx.x % 32 == 0) {
    const auto lane = [&](int row, int i) { return (Lane*)lanes[row % 8 * 4 + i % 8 / 2]; };
    float totals[16][Columns] = {}, right[Columns];
    for (int k = 0; k < 16 * Steps; ++k) {
      for (int n = 0; n < Columns; ++n) right[n] = widen(tile + k / 8 * slab + n, 8 * Stride, k % 8);
      for (int row = 0; row < 16; ++row) {
        const uint32_t& word = lane(row, k)->a->words[0][k / 16][k / 8 % 2 * 2 + row / 8];
        const float left = widen(&word, 8 * Steps, k % 2);
#pragma GCC unroll 16
        for (int n = 0; n < Columns; ++n) totals[row][n] += left * right[n];
      }
    }
    for (int row = 0; row < 16; ++row)
      for (int n = 0; n < Columns; ++n) lane(row, n)->sums[n / 8 * 4 + row / 8 * 2 + n % 2] += totals[row][n];
  }
  __syncwarp();
#else
  __trap();
#endif
}

}  // namespace stitch
