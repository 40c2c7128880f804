// A warp's MMA on operands that come straight from memory into registers, for kernels that read each once.
//
// The instruction does not care which of K a lane brings, as long as both operands agree. So a lane reads
// 16 contiguous bytes of a row, and hands them over four elements (a quad) at a time.
#pragma once

#include "pairs.cuh"
#include "tf32.cuh"

namespace stitch {

template <class T> using QuadOf = Vec<uint32_t, sizeof(T)>;  // the bits of four elements
using Bytes16 = Vec<uint32_t, 4>;

// Contiguous rows, each of which starts on a multiple of 16 bytes.
template <class T>
struct Rows {
  const T* data;
  int64_t stride;
};

template <class T>
__device__ QuadOf<T> quad(const Bytes16& bytes, int i) {
  if constexpr (sizeof(T) == 4) return bytes;
  else return {{bytes[2 * i], bytes[2 * i + 1]}};
}

template <class T>
__device__ QuadOf<T> pack_quad(const Quad& x) {
  if constexpr (sizeof(T) == 2) return {{pack_pair<T>(x[0], x[1]), pack_pair<T>(x[2], x[3])}};
  else return {{__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])}};
}

template <class T>
__device__ Quad unpack_quad(const QuadOf<T>& x) {
  if constexpr (sizeof(T) == 2) return unpack_pairs<T>(x);
  else return {{__uint_as_float(x[0]), __uint_as_float(x[1]), __uint_as_float(x[2]), __uint_as_float(x[3])}};
}

// Element `i` of each of four rows, which transposes them.
template <class T, int kWords>
__device__ QuadOf<T> column_quad(const Vec<uint32_t, kWords> (&rows)[4], int i) {
  if constexpr (sizeof(T) == 4) {
    return {{rows[0][i], rows[1][i], rows[2][i], rows[3][i]}};
  } else {
    const auto pair = [i](uint32_t a, uint32_t b) { return pick_bytes(a, b, i % 2 ? 0x7632 : 0x5410); };
    return {{pair(rows[0][i / 2], rows[1][i / 2]), pair(rows[2][i / 2], rows[3][i / 2])}};
  }
}

// The four lanes that share a row of an operand are a group.
__device__ inline int lane_group() { return threadIdx.x % 32 / 4; }

// acc += a * b, where a is [16, 16] and b is [16, 8]. Lane 4 g + t brings a quad of rows g (`top`) and g + 8
// (`bottom`) of a, and of column g of b. It gets columns 2 t and 2 t + 1 of row g, and then of row g + 8.
template <class T>
__device__ __forceinline__ void mma_quads(Quad& acc, const QuadOf<T>& top, const QuadOf<T>& bottom, const QuadOf<T>& b) {
  if constexpr (sizeof(T) == 4) {
    mma_3xtf32(acc, unpack_quad<T>(top), unpack_quad<T>(bottom), unpack_quad<T>(b));
  } else {
#ifdef STITCH_HOST
    mma_tf32(acc, unpack_quad<T>(top), unpack_quad<T>(bottom), unpack_quad<T>(b));  // which holds both types exactly
#else
    mma_m16n8k16<T>(acc.lanes, {top[0], bottom[0], top[1], bottom[1]}, b[0], b[1]);
#endif
  }
}

// The compiler adds later offsets to this pointer, and constant ones in the instruction. Else it may regroup
// the sums, and work out every address of an unrolled loop in 64 bits.
template <class T>
__device__ __forceinline__ const T* as_base(const T* pointer) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(pointer));
#endif
  return pointer;
}

// Words that no other thread of the SM will want, or zeros unless `is_read`. The load is issued where it stands:
// the compiler moves it past no barrier and no `wait_for_inputs`, even if `from` is const and __restrict__.
template <int kWords = 4>
__device__ __forceinline__ Vec<uint32_t, kWords> load_streaming(const void* from, bool is_read = true) {
  Vec<uint32_t, kWords> w = {};
#if __CUDA_ARCH__ >= 800
  static_assert(kWords == 1 || kWords == 2 || kWords == 4);
#if defined(STITCH_EVICT_FIRST) && __CUDA_ARCH__ >= 900
// What `createpolicy.fractional.L2::evict_first` gives. That instruction's result would take two registers.
#define STITCH_HINTED(operands) ".L2::cache_hint" operands ", 0x12f0000000000000"
#else
#define STITCH_HINTED(operands) operands
#endif
#define STITCH_LOAD(operands, test, ...)                                                             \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " test ", 0; @p ld.global.L1::no_allocate.L2::128B" \
               STITCH_HINTED(operands) ";}" : __VA_ARGS__ : "l"(from), "r"(int(is_read)))
  if constexpr (kWords == 1) STITCH_LOAD(".b32 %0, [%1]", "%2", "+r"(w[0]));
  if constexpr (kWords == 2) STITCH_LOAD(".v2.b32 {%0,%1}, [%2]", "%3", "+r"(w[0]), "+r"(w[1]));
  if constexpr (kWords == 4) STITCH_LOAD(".v4.b32 {%0,%1,%2,%3}, [%4]", "%5", "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]));
#undef STITCH_LOAD
#undef STITCH_HINTED
#else
  if (is_read) memcpy(&w, from, sizeof w);
#endif
  return w;
}

// The same from shared memory, or from global memory that others read too.
__device__ __forceinline__ Bytes16 load_bytes(const void* from) {
#ifdef STITCH_HOST
  return load_streaming(from);
#else
  const uint4 words = *static_cast<const uint4*>(from);
  return {{words.x, words.y, words.z, words.w}};
#endif
}

// A warp's 128 bytes of each of 8 rows. Eight lanes read a whole line together, and later trade halves with
// their neighbours: L1 sets a line aside for each request in flight, however little of it is asked for.
class Lines {
 public:
  // From `start` bytes past `row(i)`, for each row i.
  template <class Row>
  __device__ __forceinline__ static Lines load(Row row, unsigned start) {
    Lines lines;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int offset = (lane_group() % 2 ^ i) * 64 + own_quad() * 16;
      lines.loaded_[i] = load_streaming(as_base(reinterpret_cast<const char*>(row(lane_group() / 2 * 2 + i)) + offset) + start);
    }
    return lines;
  }

  // The 16 bytes at 64 * i + 16 * own_quad() of row lane_group(). The whole warp calls it.
  __device__ __forceinline__ Bytes16 half(int i) const {
    Bytes16 own;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      own[j] = lane_group() % 2 == i ? loaded_[0][j] : loaded_[1][j];
      if (i == 1) own[j] = __shfl_xor_sync(~0u, own[j], 4);
    }
    return own;
  }

 private:
  Bytes16 loaded_[2];
};

}  // namespace stitch
