// GroupNorm's first pass as a stage of the convolution before it (see gemm/epilogue.cuh), which saves reading the image.
#pragma once

#include "../gemm/tiles.cuh"

namespace stitch {

// For each 16 rows by `kChannels` columns, the mean of the values as they are stored in a T, and their sum of squared
// distances from it. `moments` is [N / kChannels][M / 16][2], and M is a multiple of 16.
template <class T, int kChannels>
__device__ auto take_moments(float* moments) {
  return [=](const auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    using rows = ThreadGroup<8, 4>;  // the lanes that have the same columns
    constexpr int kSets = Fragment::kWidth / kChannels;
    const unsigned patches = unsigned(fragment.rows) / 16;
    auto values = before();
#pragma unroll
    for (int r = 0; r < Fragment::kRows; r += 2) {
#pragma unroll
      for (int v = 0; v < Fragment::kVectors; ++v) {
#pragma unroll
        for (int set = 0; set < kSets; ++set) {
          float stored[2 * kChannels], sum = 0, squares = 0;
#pragma unroll
          for (int i = 0; i < 2 * kChannels; ++i) sum += stored[i] = float(T(values.at[r + i / kChannels][v][set * kChannels + i % kChannels]));
          const float mean = rows::reduce(sum, Sum{}) * (1.0f / (16 * kChannels));
#pragma unroll
          for (const float value : stored) squares += (value - mean) * (value - mean);
          squares = rows::reduce(squares, Sum{});
          const int64_t place = int64_t(unsigned(fragment.column(v)) / kChannels + set) * patches + unsigned(fragment.row(r)) / 16;
          if (rows::rank() == 0 && fragment.has_row(r) && fragment.has_vector(v)) store<2>(moments + 2 * place, {mean, squares});
        }
      }
    }
    return values;
  };
}

}  // namespace stitch
