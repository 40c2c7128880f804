// GroupNorm's first pass as a stage of the convolution before it (see gemm/epilogue.cuh), which saves reading the image.
#pragma once

#include "../gemm/epilogue.cuh"

namespace stitch {

// The mean of some values, and their sum of squared distances from it. Nothing in either can cancel.
struct PatchMoments {
  float mean, squares;

  // With as many others: `count` in each.
  __device__ PatchMoments joined(PatchMoments other, int count) const {
    const float apart = mean - other.mean;
    return {(mean + other.mean) * 0.5f, fmaf(apart * apart, 0.5f * count, squares + other.squares)};
  }

  // Eight lanes have the same columns, and each its share of eight patches. Each ends with one whole patch.
  __device__ __forceinline__ static PatchMoments deal_out(PatchMoments (&shares)[8], int count) {
#pragma unroll
    for (int half = 4; half > 0; half /= 2, count *= 2) {
      const bool is_upper = threadIdx.x & 4 * half;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const PatchMoments low = shares[i], high = shares[i + half], kept = is_upper ? high : low, sent = is_upper ? low : high;
        shares[i] = kept.joined({__shfl_xor_sync(~0u, sent.mean, 4 * half), __shfl_xor_sync(~0u, sent.squares, 4 * half)}, count);
      }
    }
    return shares[0];
  }
};

// Of each patch of 16 rows by `kChannels` columns, with its values as they are stored in a T. `moments` is
// [N / kChannels][M / 16][2], and M is a multiple of 16.
template <class T, int kChannels>
__device__ auto take_moments(float* moments) {
  return [=](auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    constexpr int kPerVector = Fragment::kWidth / kChannels, kBatch = 8 / kPerVector;
    struct { PatchMoments of[Fragment::kRows / 2][8]; } shares = {};
    return changed(before(), [=](int v, auto& values) mutable {
#pragma unroll
      for (int slab = 0; slab < Fragment::kRows / 2; ++slab) {
#pragma unroll
        for (int patch = 0; patch < kPerVector; ++patch) {
          Vec<uint32_t, kChannels> pairs;
#pragma unroll
          for (int i = 0; i < kChannels; ++i) {
            const auto& row = values[2 * slab + 2 * i / kChannels];
            pairs[i] = pack_pair<T>(row[patch * kChannels + 2 * i % kChannels], row[patch * kChannels + 2 * i % kChannels + 1]);
          }
          const Vec<float, 2 * kChannels> stored = unpack_pairs<T>(pairs);
          float sum = 0, squares = 0;
#pragma unroll
          for (const float value : stored.lanes) sum += value;
          const float mean = sum * (0.5f / kChannels);
#pragma unroll
          for (const float value : stored.lanes) squares += (value - mean) * (value - mean);
          shares.of[slab][v % kBatch * kPerVector + patch] = {mean, squares};
        }
        if ((v + 1) % kBatch != 0 && v + 1 < Fragment::kVectors) continue;
        const PatchMoments whole = PatchMoments::deal_out(shares.of[slab], 2 * kChannels);
        const int rank = threadIdx.x % 32 / 4, own = v - v % kBatch + rank / kPerVector;
        const int64_t column = unsigned(fragment.column(own)) / kChannels + rank % kPerVector;
        if (own <= v && fragment.has_vector(own) && fragment.has_row(2 * slab))
          store<2>(moments + 2 * (column * (fragment.rows / 16) + fragment.row(2 * slab) / 16), {whole.mean, whole.squares});
      }
    });
  };
}

}  // namespace stitch
