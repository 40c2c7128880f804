// How a GEMV's weights lie in memory. A format is an aggregate of pointers and strides, with:
//
//   Element               the type of x
//   kChunk                how much of K a warp takes at a time. K is a multiple of it.
//   Fragment              a lane's share of a chunk of 16 columns, as it was loaded. `load` computes nothing from
//                         it, and so never waits for it.
//   kBytesInFlight        how many bytes of fragments a lane holds
//   kRoundsInFlight       how many parts those are loaded in. With two, one arrives while the other is multiplied.
//   kHasCodes             whether `multiply` has to decode them
//   load(first, last, k)  the chunk at k of the columns from `first`. `last` stands in for any after it.
//   multiply(acc, fragment, x)  as `mma_quads`, where x is the chunk in row `lane_group()` of the left operand
//   column(half)          which of the 16 columns acc[2 * half] and acc[2 * half + 1] belong to
#pragma once

#include "../arch/quads.cuh"

namespace stitch {

struct DenseWeights {
  static constexpr bool kHasCodes = false;
  static constexpr int kBytesInFlight = 512, kRoundsInFlight = 1;
};

struct MmaColumns {
  __device__ static int column(int half) { return lane_group() + 8 * half; }
};

// [N, K], as nn.Linear keeps them. Rows start on multiples of 16 bytes.
template <class T>
struct WeightsNK : DenseWeights, MmaColumns {
  using Element = T;
  static constexpr int kVec = 16 / sizeof(T), kChunk = 8 * kVec;
  struct Fragment { Lines top, bottom; };

  const T* data;
  int64_t stride;

  __device__ WeightsNK(const T* data, int64_t stride) : data(data), stride(stride) {}

  __device__ Fragment load(int first, int last, int k) const {
    const auto from = [&](int row) {
      return Lines::load([&](int i) { return data + minimum(row + i, last) * stride; }, k * sizeof(T));
    };
    return {from(first), from(first + 8)};
  }

  __device__ static void multiply(Quad& acc, const Fragment& weights, const T* x) {
    Quad sum = {};  // so that one chunk's MMAs do not wait for another's
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Bytes16 top = weights.top.half(half), bottom = weights.bottom.half(half);
      const Bytes16 own = load_bytes(x + (4 * half + own_quad()) * kVec);
#pragma unroll
      for (int i = 0; i < kVec / 4; ++i) mma_quads<T>(sum, quad<T>(top, i), quad<T>(bottom, i), quad<T>(own, i));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] += sum[i];
  }
};

// [K, N], as GPT-2 keeps them. A lane reads two neighbouring columns, so N and the stride are even.
template <class T>
struct WeightsKN : DenseWeights {
  using Element = T;
  static constexpr int kVec = 16 / sizeof(T), kChunk = 4 * kVec, kWords = sizeof(T) / 2;
  struct Fragment { Vec<uint32_t, kWords> pairs[kVec / 4][4]; };

  const T* data;
  int64_t stride;

  __device__ WeightsKN(const T* data, int64_t stride) : data(data), stride(stride) {}

  __device__ static int column(int half) { return 2 * lane_group() + half; }

  __device__ Fragment load(int first, int last, int k) const {
    const T* own = data + (k + own_quad() * kVec) * stride + minimum(first + column(0), last - 1);
    Fragment weights;
#pragma unroll
    for (int i = 0; i < kVec; ++i) weights.pairs[i / 4][i % 4] = load_streaming<kWords>(own + i * stride);
    return weights;
  }

  __device__ static void multiply(Quad& acc, const Fragment& weights, const T* x) {
    const Bytes16 own = load_bytes(x + own_quad() * kVec);
#pragma unroll
    for (int i = 0; i < kVec / 4; ++i)
      mma_quads<T>(acc, column_quad<T>(weights.pairs[i], 0), column_quad<T>(weights.pairs[i], 1), quad<T>(own, i));
  }
};

}  // namespace stitch
