// One warp's part of a decode attention: 16 keys at a time in registers, and an online softmax over them.
//
// The logits are q k', with a query in each of the MMA's first 8 rows. That leaves each lane with four weights
// of one query, just as the second MMA, v' p', takes them. So the result is transposed, and none of it is idle.
#pragma once

#include "../arch/pipeline.cuh"
#include "../arch/quads.cuh"

namespace stitch {

template <class T, int BLOCK_M, int QK_DIM, int V_DIM>
class DecodeTile {
  static_assert(BLOCK_M <= 8 && QK_DIM % 8 == 0 && V_DIM % 8 == 0);
  // Eight lanes read a line of a row together.
  static constexpr int kVec = 16 / sizeof(T);
  static constexpr int kKeyLines = (QK_DIM - 1) / (8 * kVec) + 1, kValueLines = (V_DIM - 1) / (8 * kVec) + 1;

 public:
  static constexpr int kKeys = 16, kRegisters = 16 * kKeyLines + (16 + 2 * kVec) * kValueLines;
  using Query = Vec<T, kVec>[kKeyLines * 8 + 4];  // an odd count of 64 bytes, against bank conflicts

  // The softmax of one query over some keys: exp(score - peak) sums to `total`, and weights the values in `sums`.
  template <class Sums>
  struct Softmax {
    Sums sums;
    float peak, total;
  };
  using Partial = Softmax<Quad[V_DIM / 4]>;

  // The key of a lane's logit j.
  __device__ static int own_key(int first, int j) { return first + j / 2 * 8 + 2 * own_quad() + j % 2; }

  __device__ static void prefetch_rows(Rows<T> k, Rows<T> v, int first, int end) {
    const bool is_key = threadIdx.x % 32 < kKeys;
    const int key = minimum(first + int(threadIdx.x % kKeys), end - 1);
    const T* row = is_key ? k.data + key * k.stride : v.data + key * v.stride;
#pragma unroll
    for (int d = 0; d < maximum(QK_DIM, V_DIM); d += 8 * kVec)
      if (d < (is_key ? QK_DIM : V_DIM)) prefetch(row + d);
  }

  // Neither reads a row from `end` on.
  __device__ __forceinline__ void load_keys(Rows<T> k, int first, int end) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kKeyLines; ++i) {
        const auto row = [&](int r) { return k.data + minimum(first + 8 * half + r, end - 1) * k.stride + i * 8 * kVec; };
        keys_[half][i] = Lines::load(row, QK_DIM * sizeof(T) - 128 * i);
      }
    }
  }

  __device__ __forceinline__ void load_values(Rows<T> v, int first, int end) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const T* row = v.data + own_key(first, j) * v.stride + lane_group() * kVec;
#pragma unroll
      for (int i = 0; i < kValueLines; ++i)
        values_[i][j] = in_value(i) && own_key(first, j) < end ? load_streaming(row + i * 8 * kVec) : Bytes16{};
    }
  }

  // `query` is that of this lane's group.
  __device__ __forceinline__ Quad logits(const Query& query) const {
    Quad halves[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kKeyLines; ++i) {
      const Bytes16 own = in_key(i) ? load_bytes(&query[4 * i + own_quad()]) : Bytes16{};
      const Bytes16 keys[] = {keys_[0][i / 2].half(i % 2), keys_[1][i / 2].half(i % 2)};
#pragma unroll
      for (int j = 0; j < kVec / 2; ++j) mma_quads<T>(halves[j % 2], quad<T>(own, j / 2), {}, quad<T>(keys[j % 2], j / 2));
    }
    return {{halves[0][0], halves[0][1], halves[1][0], halves[1][1]}};
  }

  __device__ __forceinline__ void accumulate(const Quad& scores) {
    const float before = peak_, own = maximum(maximum(scores[0], scores[1]), maximum(scores[2], scores[3]));
    peak_ = ThreadGroup<4>::reduce(maximum(own, peak_), Max());
    const float shrink = weight(before, peak_);
    const Quad weights = each(scores, [&](float score) { return weight(score, peak_); });
    total_ = total_ * shrink + (weights[0] + weights[1]) + (weights[2] + weights[3]);

    // A lane's results are those of queries 2 t and 2 t + 1.
    const float shrinks[] = {__shfl_sync(~0u, shrink, 8 * own_quad()), __shfl_sync(~0u, shrink, 8 * own_quad() + 4)};
    const QuadOf<T> packed = pack_quad<T>(weights);
#pragma unroll
    for (int i = 0; i < kValueLines; ++i) {
#pragma unroll
      for (int j = 0; j < kVec / 2; ++j) {
#pragma unroll
        for (int n = 0; n < 4; ++n) acc_[i][j][n] *= shrinks[n % 2];
        mma_quads<T>(acc_[i][j], column_quad<T>(values_[i], 2 * j), column_quad<T>(values_[i], 2 * j + 1), packed);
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
          if (2 * own_quad() + n < BLOCK_M && in_value(i))
            partial_of(2 * own_quad() + n).sums[(8 * i + lane_group()) * kVec / 4 + j / 2] = sums;
        }
      }
    }
  }

  // Four columns of the softmax over the keys of `count` partial ones.
  template <int kMost>
  __device__ __forceinline__ static Softmax<Quad> merge(const Partial* parts, int count, int col4) {
    Softmax<Quad> merged = {{}, -INFINITY, 0};
#pragma unroll
    for (int i = 0; i < kMost; ++i) merged.peak = maximum(merged.peak, parts[minimum(i, count - 1)].peak);
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      const Partial& part = parts[minimum(i, count - 1)];  // with no branch, all are loaded at once
      const float factor = weight(part.peak, merged.peak), total = part.total;
      const Quad sums = part.sums[col4];
      merged.total += i < count ? factor * total : 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) merged.sums[j] += i < count ? factor * sums[j] : 0;
    }
    return merged;
  }

 private:
  __device__ static bool in_key(int i) { return (4 * i + 4) * kVec <= QK_DIM || (4 * i + own_quad()) * kVec < QK_DIM; }
  __device__ static bool in_value(int i) { return (8 * i + 8) * kVec <= V_DIM || (8 * i + lane_group()) * kVec < V_DIM; }
  __device__ static float weight(float score, float peak) { return __expf(score - (peak == -INFINITY ? 0 : peak)); }

  Lines keys_[2][kKeyLines];
  Bytes16 values_[kValueLines][4];
  Quad acc_[kValueLines][kVec / 2] = {};
  float peak_ = -INFINITY, total_ = 0;
};

}  // namespace stitch
