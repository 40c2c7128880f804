// One warp's part of a decode attention: 16 or 32 keys at a time in registers, and an online softmax over them.
//
// Few warps share an SM, so its time is that of its instructions, and no operand moves between lanes. A load
// takes a whole line of four keys, and the first MMA has their 8 half lines as its columns. Its first 8 rows are
// the queries' first halves, and the others their second. That leaves each lane with logits of one query, just
// as the second MMA, v' p', takes them. So the result is transposed.
#pragma once

#include "../arch/pipeline.cuh"
#include "split_softmax.cuh"

namespace stitch {

template <class T, int BLOCK_M, int QK_DIM, int V_DIM>
class DecodeTile {
  using Split = SplitSoftmax<V_DIM>;
  static_assert(BLOCK_M <= 8 && QK_DIM % 8 == 0 && V_DIM % 8 == 0);
  // Eight lanes read a line of a row together.
  static constexpr int kVec = 16 / sizeof(T);
  static constexpr int kKeyLines = (QK_DIM - 1) / (8 * kVec) + 1, kValueLines = (V_DIM - 1) / (8 * kVec) + 1;
  // The second MMA takes a part of 16 keys. Short rows have two in flight.
  static constexpr int kParts = kKeyLines + kValueLines == 2 ? 2 : 1;

 public:
  static constexpr int kKeys = 16 * kParts, kRegisters = kKeys * kKeyLines + (kKeys + 2 * kVec) * kValueLines;
  using Scores = Vec<float, 4 * kParts>;
  using Query = Vec<T, kVec>[kKeyLines * 8 + 4];  // an odd count of 64 bytes, against bank conflicts

  // The key of a lane's logit j.
  __device__ static int own_key(int first, int j) { return first + 4 * j + own_quad(); }

  __device__ static void prefetch_rows(Rows<T> k, Rows<T> v, int first, int end) {
    const bool is_key = threadIdx.x % 32 < 16;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int key = minimum(first + 16 * part + int(threadIdx.x % 16), end - 1);
      const T* row = is_key ? k.data + key * k.stride : v.data + key * v.stride;
#pragma unroll
      for (int d = 0; d < maximum(QK_DIM, V_DIM); d += 8 * kVec)
        if (d < (is_key ? QK_DIM : V_DIM)) prefetch(row + d);
    }
  }

  // Neither reads a row from `end` on.
  __device__ __forceinline__ void load_keys(Rows<T> k, int first, int end) {
    load_rows<QK_DIM>(keys_, k, first + lane_group() / 2, end, threadIdx.x % 8);
  }

  __device__ __forceinline__ void load_values(Rows<T> v, int first, int end) {
    load_rows<V_DIM>(values_, v, first + own_quad(), end, lane_group());
  }

  // `query` is that of this lane's group.
  __device__ __forceinline__ Scores logits(const Query& query) const {
    // Word by word, since an MMA wants those of the two halves in alternate registers.
    const volatile uint32_t* words = reinterpret_cast<const uint32_t*>(&query[own_quad()]);
    Bytes16 halves[kKeyLines][2];
#pragma unroll
    for (int n = 0; n < 8 * kKeyLines; ++n) {
      const uint32_t word = words[n / 4 * 16 + n % 4];
      halves[n / 8][n / 4 % 2][n % 4] = exists<QK_DIM>(n / 8, (n & 4) + own_quad()) ? word : 0;
    }
    Scores logits;
#pragma unroll
    for (int j = 0; j < 4 * kParts; ++j) {
      Quad acc = {};
#pragma unroll
      for (int i = 0; i < kKeyLines; ++i) {
#pragma unroll
        for (int n = 0; n < kVec / 4; ++n)
          mma_quads<T>(acc, quad<T>(halves[i][0], n), quad<T>(halves[i][1], n), quad<T>(keys_[j / 4][i][j % 4], n));
      }
      logits[j] = acc[0] + acc[3];
    }
    return logits;
  }

  __device__ __forceinline__ void accumulate(const Scores& scores) {
    const float before = peak_;
#pragma unroll
    for (int j = 0; j < 4 * kParts; ++j) peak_ = fmaxf(peak_, scores[j]);  // a NaN still reaches its weight
    peak_ = ThreadGroup<4>::reduce(peak_, [](float a, float b) { return fmaxf(a, b); });
    const float shrink = Split::weight(before, peak_);
    total_ *= shrink;
    QuadOf<T> packed[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Quad weights;
#pragma unroll
      for (int j = 0; j < 4; ++j) weights[j] = Split::weight(scores[4 * part + j], peak_);
      total_ += (weights[0] + weights[1]) + (weights[2] + weights[3]);
      packed[part] = pack_quad<T>(weights);
    }

    // A lane's results are those of queries 2 t and 2 t + 1.
    const float shrinks[] = {__shfl_sync(~0u, shrink, 8 * own_quad()), __shfl_sync(~0u, shrink, 8 * own_quad() + 4)};
#pragma unroll
    for (int i = 0; i < kValueLines; ++i) {
#pragma unroll
      for (int j = 0; j < kVec / 2; ++j) {
#pragma unroll
        for (int n = 0; n < 4; ++n) acc_[i][j][n] *= shrinks[n % 2];
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const auto& values = values_[part][i];
          mma_quads<T>(acc_[i][j], column_quad<T>(values, 2 * j), column_quad<T>(values, 2 * j + 1), packed[part]);
        }
      }
    }
  }

  // To partial_of(query), for each of the queries.
  template <class PartialOf>
  __device__ __forceinline__ void write(PartialOf partial_of) const {
    const float total = ThreadGroup<4>::reduce(total_, Sum());
    if (lane_group() < BLOCK_M && own_quad() == 0) partial_of(lane_group()).peak = peak_, partial_of(lane_group()).total = total;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
#pragma unroll
      for (int i = 0; i < kValueLines; ++i) {
#pragma unroll
        for (int j = 0; j < kVec / 2; j += 2) {
          const Quad sums = {{acc_[i][j][n], acc_[i][j][2 + n], acc_[i][j + 1][n], acc_[i][j + 1][2 + n]}};
          if (2 * own_quad() + n < BLOCK_M && exists<V_DIM>(i, lane_group()))
            partial_of(2 * own_quad() + n).sums[(8 * i + lane_group()) * kVec / 4 + j / 2] = sums;
        }
      }
    }
  }

 private:
  // Whether a row has that one of the eight units of a line.
  template <int DIM>
  __device__ static bool exists(int line, int unit) { return (8 * line + 8) * kVec <= DIM || (8 * line + unit) * kVec < DIM; }

  // A unit of each line of every fourth row, or zeros.
  template <int DIM, int kLines>
  __device__ __forceinline__ static void load_rows(Bytes16 (&to)[kParts][kLines][4], Rows<T> from, int row, int end, int unit) {
    const T* own = as_base(from.data + row * from.stride + unit * kVec);
#pragma unroll
    for (int j = 0; j < 4 * kParts; ++j) {
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        const bool is_read = 4 * j < end - row && exists<DIM>(i, unit);
        to[j / 4][i][j % 4] = load_streaming(own + 4 * j * from.stride + 8 * i * kVec, is_read);
      }
    }
  }

  Bytes16 keys_[kParts][kKeyLines][4], values_[kParts][kValueLines][4];
  Quad acc_[kValueLines][kVec / 2] = {};
  float peak_ = Split::kLeast, total_ = 0;
};

}  // namespace stitch
