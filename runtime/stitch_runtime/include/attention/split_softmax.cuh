// The softmax of one query whose keys are shared out among warps or blocks, and the merging of their parts.
#pragma once

#include "../arch/quads.cuh"
#include "../gemm/activations.cuh"

namespace stitch {

template <int V_DIM>
struct SplitSoftmax {
  // Over some of the keys: exp(score - peak) sums to `total`, and weights the values in `sums`.
  template <class Sums>
  struct Softmax {
    Sums sums;
    float peak, total;
  };
  using Partial = Softmax<Quad[V_DIM / 4]>;

  static constexpr float kLeast = -0x1.fffffep127f;  // as a peak, so that a score of -inf has no weight

  __device__ static float weight(float score, float peak) { return exp2_approx((score - peak) * 1.44269504f); }

  // Four columns of the softmax over the keys of kCount partial ones.
  template <int kCount>
  __device__ __forceinline__ static Softmax<Quad> merge(const Partial* parts, int col4) {
    Softmax<Quad> merged = {{}, kLeast, 0};
#pragma unroll
    for (int i = 0; i < kCount; ++i) merged.peak = fmaxf(merged.peak, parts[i].peak);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float factor = weight(parts[i].peak, merged.peak);
      const Quad sums = parts[i].sums[col4];
      merged.total += factor * parts[i].total;
#pragma unroll
      for (int j = 0; j < 4; ++j) merged.sums[j] += factor * sums[j];
    }
    return merged;
  }

  // The same for a count that is a power of two, up to kMost.
  template <int kMost>
  __device__ __forceinline__ static Softmax<Quad> merge(const Partial* parts, int count, int col4) {
    if constexpr (kMost > 1)
      if (count < kMost) return merge<kMost / 2>(parts, count, col4);
    return merge<kMost>(parts, col4);
  }
};

}  // namespace stitch
