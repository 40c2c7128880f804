// One warp's part of a decode attention: 16 or 32 keys at a time in registers, and an online softmax over them.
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
  // An iteration takes one trip to memory however few keys it has, so short rows go 16 keys to a part, twice.
  static constexpr int kParts = kKeyLines + kValueLines == 2 ? 2 : 1;

 public:
  static constexpr int kKeys = 16 * kParts, kRegisters = kKeys * kKeyLines + (kKeys + 2 * kVec) * kValueLines;
  using Scores = Vec<float, 4 * kParts>;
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
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n) {
#pragma unroll
      for (int i = 0; i < kKeyLines; ++i) {
        const auto row = [&](int r) { return k.data + minimum(first + 8 * n + r, end - 1) * k.stride + i * 8 * kVec; };
        keys_[n][i] = Lines::load(row, QK_DIM * sizeof(T) - 128 * i);
      }
    }
  }

  __device__ __forceinline__ void load_values(Rows<T> v, int first, int end) {
#pragma unroll
    for (int j = 0; j < 4 * kParts; ++j) {
      const T* row = v.data + own_key(first, j) * v.stride + lane_group() * kVec;
#pragma unroll
      for (int i = 0; i < kValueLines; ++i)
        values_[j / 4][i][j % 4] = in_value(i) && own_key(first, j) < end ? load_streaming(row + i * 8 * kVec) : Bytes16{};
    }
  }

  // `query` is that of this lane's group.
  __device__ __forceinline__ Scores logits(const Query& query) const {
    Quad acc[kKeys / 8] = {};
#pragma unroll
    for (int i = 0; i < 2 * kKeyLines; ++i) {
      const Bytes16 own = in_key(i) ? load_bytes(&query[4 * i + own_quad()]) : Bytes16{};
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const Bytes16 keys = keys_[n][i / 2].half(i % 2);
#pragma unroll
        for (int j = 0; j < kVec / 4; ++j) mma_quads<T>(acc[n], quad<T>(own, j), {}, quad<T>(keys, j));
      }
    }
    Scores logits;
#pragma unroll
    for (int j = 0; j < 4 * kParts; ++j) logits[j] = acc[j / 2][j % 2];
    return logits;
  }

  __device__ __forceinline__ void accumulate(const Scores& scores) {
    const float before = peak_;
#pragma unroll
    for (int j = 0; j < 4 * kParts; ++j) peak_ = fmaxf(peak_, scores[j]);  // a NaN still reaches its weight
    peak_ = ThreadGroup<4>::reduce(peak_, [](float a, float b) { return fmaxf(a, b); });
    const float shrink = weight(before, peak_);
    total_ *= shrink;
    QuadOf<T> packed[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Quad weights;
#pragma unroll
      for (int j = 0; j < 4; ++j) weights[j] = weight(scores[4 * part + j], peak_);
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
          if (2 * own_quad() + n < BLOCK_M && in_value(i))
            partial_of(2 * own_quad() + n).sums[(8 * i + lane_group()) * kVec / 4 + j / 2] = sums;
        }
      }
    }
  }

  // Four columns of the softmax over the keys of `count` partial ones.
  __device__ __forceinline__ static Softmax<Quad> merge(const Partial* parts, int count, int col4) {
    constexpr int kAtOnce = 8;  // with no branch among them, their loads are in flight together
    Softmax<Quad> merged = {{}, -INFINITY, 0};
#pragma unroll 1
    for (; count > 0; count -= kAtOnce, parts += kAtOnce) {
      const float before = merged.peak;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) merged.peak = fmaxf(merged.peak, parts[minimum(i, count - 1)].peak);
      const float shrink = weight(before, merged.peak);
      merged.total *= shrink, merged.sums = each(merged.sums, [&](float sum) { return sum * shrink; });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Partial& part = parts[minimum(i, count - 1)];
        const float factor = weight(part.peak, merged.peak), total = part.total;
        const Quad sums = part.sums[col4];
        if (i < count) merged.total += factor * total;
#pragma unroll
        for (int j = 0; j < 4; ++j) merged.sums[j] += i < count ? factor * sums[j] : 0;
      }
    }
    return merged;
  }

 private:
  __device__ static bool in_key(int i) { return (4 * i + 4) * kVec <= QK_DIM || (4 * i + own_quad()) * kVec < QK_DIM; }
  __device__ static bool in_value(int i) { return (8 * i + 8) * kVec <= V_DIM || (8 * i + lane_group()) * kVec < V_DIM; }
  __device__ static float weight(float score, float peak) { return __expf(score - (peak == -INFINITY ? 0 : peak)); }

  Lines keys_[kKeys / 8][kKeyLines];
  Bytes16 values_[kParts][kValueLines][4];
  Quad acc_[kValueLines][kVec / 2] = {};
  float peak_ = -INFINITY, total_ = 0;
};

}  // namespace stitch
