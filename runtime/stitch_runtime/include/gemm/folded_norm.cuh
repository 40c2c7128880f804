// LayerNorm and RMSNorm with no kernel of their own: stages for the GEMMs on either side (see epilogue.cuh).
//
//   norm(x) W' = rstd * ((x * gamma) W' - mean * (gamma W')) + beta W'
//
// The GEMM that makes x stores x * gamma, and the sums of each row over each tile. The next one multiplies that by
// its weights as they are, and puts the rest right. gamma W' and beta W' have one value for each column.
//
// x * gamma is rounded once, as the norm's result would be. That is as exact only while a row's mean is small beside
// its spread, so an estimate of the mean is taken off first, which LayerNorm does not notice.
#pragma once

#include "epilogue.cuh"

namespace stitch {

enum class Norm { layer, rms };

// The statistics of [M, N] are float[1 + most_tiles][M][2]: the number of tiles across, and then each tile's sums.
template <int N> constexpr int most_tiles = (N + 31) / 32;

template <class Combine>
__device__ float reduce_quad(float value, Combine combine) { return ThreadGroup<4>::reduce(value, combine); }

// Stores the values as they are so far, and goes on with them as stored. `out` is contiguous.
template <class T>
__device__ auto store_values(T* out) {
  return [=](const auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    auto values = before();
    fragment.for_vectors([&](int v) {
#pragma unroll
      for (int r = 0; r < Fragment::kRows; ++r) {
        Vec<uint32_t, 4> pairs;
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<T>(values.at[r][v][2 * i], values.at[r][v][2 * i + 1]);
        T* to = out + fragment.row(r) * Fragment::kResults + fragment.column(v);
        if (fragment.has_row(r)) store_whole(reinterpret_cast<Vec<uint32_t, 4>*>(to), pairs);
        values.at[r][v] = unpack_pairs<T>(pairs);
      }
    });
    return values;
  };
}

// Takes off what a row's residual and bias have in common: the mean of 32 samples from along it, if they have one
// sign. It is at most twice the smallest, so that no outlier moves it far. Every tile of the row finds the same.
template <class T, class Bias = T>
__device__ auto subtract_offset(const T* residual, const Bias* bias = nullptr) {
  return [=](const auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    const int column = threadIdx.x % 4 * (Fragment::kResults / 32) * 8;
    const Vec<float, 8> shared = bias ? load_floats<8>(bias + column) : splat<8>(0.0f);
    float offsets[Fragment::kRows];
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      const Vec<float, 8> own = load_floats<8>(residual + fragment.readable_row(r) * Fragment::kResults + column);
      float low = INFINITY, high = -INFINITY, sum = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sample = own[i] + shared[i];
        low = minimum(low, sample), high = maximum(high, sample), sum += sample / 32;
      }
      const float smallest = clamp(0.0f, reduce_quad(low, Min{}), reduce_quad(high, Max{}));
      offsets[r] = clamp(reduce_quad(sum, Sum{}), -2 * fabsf(smallest), 2 * fabsf(smallest));
    }
    auto values = before();
    fragment.for_vectors([&](int v) { fragment.for_values([&](int r, int i) { values.at[r][v][i] -= offsets[r]; }); });
    return values;
  };
}

// The values go on times `gain`, which the norm undoes, and which keeps them times gamma within float16's range.
template <Norm kNorm>
__device__ auto take_statistics(float* statistics, float epsilon, const float* gain = nullptr) {
  return [=](const auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    const float factor = gain ? *gain : 1;
    auto values = before();
    float sums[Fragment::kRows][2] = {}, squares[Fragment::kRows][2] = {};
    fragment.for_vectors([&](int v) {
      fragment.for_values([&](int r, int i) {
        const float value = values.at[r][v][i] *= factor;
        if (kNorm == Norm::layer) sums[r][i % 2] += value;
        squares[r][i % 2] += value * value;
      });
    });
    const float least = fragment.across == 0 ? epsilon * factor * factor * Fragment::kResults : 0;
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      const Vec<float, 2> own = {kNorm == Norm::layer ? reduce_quad(sums[r][0] + sums[r][1], Sum{}) : 0,
                                 reduce_quad(squares[r][0] + squares[r][1], Sum{}) + least};
      const int64_t slot = int64_t(1 + fragment.across) * fragment.rows + fragment.row(r);
      if (threadIdx.x % 4 == 0 && fragment.has_row(r)) store<2>(statistics + 2 * slot, own);
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) statistics[0] = Fragment::Tiling::kAcross;
    return values;
  };
}

// Of a thread's rows.
template <class Fragment, int N>
struct Moments {
  float mean[Fragment::kRows], rstd[Fragment::kRows];

  // The first sums are read along with their number, and those past it are dropped.
  __device__ __forceinline__ Moments(const Fragment& fragment, const float* statistics) {
    constexpr int kBatch = minimum(Fragment::Tiling::kIsSmall ? 8 : 2, (most_tiles<N> + 3) / 4);
    const int count = minimum(int(statistics[0]), most_tiles<N>);
    float sums[Fragment::kRows] = {}, squares[Fragment::kRows] = {};
    int first = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kBatch * Fragment::kRows; ++i) {
        const int r = i / kBatch, tile = first + i % kBatch * 4 + threadIdx.x % 4;
        const int64_t slot = int64_t(minimum(1 + tile, most_tiles<N>)) * fragment.rows + fragment.readable_row(r);
        const Vec<float, 2> own = load<2>(statistics + 2 * slot);
        sums[r] += tile < count ? own[0] : 0, squares[r] += tile < count ? own[1] : 0;
      }
    } while ((first += 4 * kBatch) < count);
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      mean[r] = reduce_quad(sums[r], Sum{}) * (1.0f / N);
      const float variance = fmaf(-mean[r], mean[r], reduce_quad(squares[r], Sum{}) * (1.0f / N));
      rstd[r] = rsqrtf(maximum(variance, mean[r] * mean[r] * 0x1p-20f));  // less is lost in rounding
    }
  }
};

template <int K>
__device__ auto finish_rms_norm(const float* statistics) {
  return [=](const auto& fragment, auto before) {
    const Moments<std::decay_t<decltype(fragment)>, K> moments(fragment, statistics);
    auto values = before();
    fragment.for_vectors([&](int v) { fragment.for_values([&](int r, int i) { values.at[r][v][i] *= moments.rstd[r]; }); });
    return values;
  };
}

// `weight_sums` is gamma W'. beta W' is left to the bias.
template <int K>
__device__ auto finish_layer_norm(const float* statistics, const float* weight_sums) {
  return [=](const auto& fragment, auto before) {
    fragment.prefetch(weight_sums);
    const Moments<std::decay_t<decltype(fragment)>, K> moments(fragment, statistics);
    auto values = before();
    fragment.for_vectors([&](int v) {
      const auto sums = fragment.read(weight_sums, v);
      fragment.for_values([&](int r, int i) { values.at[r][v][i] = (values.at[r][v][i] - moments.mean[r] * sums[i]) * moments.rstd[r]; });
    });
    return values;
  };
}

// A residual that is the norm's result, as in BERT. `scaled` is x * gamma, and beta is left to the bias.
template <class T, class Gamma>
__device__ auto add_normalised(const T* scaled, const float* statistics, const Gamma* gamma) {
  return [=](const auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    fragment.prefetch(gamma);
    const HeldMatrix held(fragment, scaled);
    const Moments<Fragment, Fragment::kResults> moments(fragment, statistics);
    auto values = before();
    fragment.for_vectors([&](int v) {
      const auto own = fragment.read(gamma, v);
      fragment.for_values([&](int r, int i) { values.at[r][v][i] += (held(r, v, i) - moments.mean[r] * own[i]) * moments.rstd[r]; });
    });
    return values;
  };
}

}  // namespace stitch
