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
  return [=](auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    return changed(before(), [=, &fragment](int v, auto& values) {
#pragma unroll
      for (int r = 0; r < Fragment::kRows; ++r) {
        Vec<uint32_t, 4> pairs;
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<T>(values[r][2 * i], values[r][2 * i + 1]);
        T* to = out + fragment.row(r) * Fragment::kResults + fragment.column(0) + 32 * v;
        if (fragment.has_row(r) && fragment.has_vector(v)) store_whole(reinterpret_cast<Vec<uint32_t, 4>*>(to), pairs);
        values[r] = unpack_pairs<T>(pairs);
      }
    });
  };
}

// Takes off what a row's residual and bias have in common: the mean of 32 samples from along it, if they have one
// sign. It is at most twice the smallest, so that no outlier moves it far. Every tile of the row finds the same.
template <class T, class Bias = T>
__device__ auto subtract_offset(const T* residual, const Bias* bias = nullptr) {
  return [=](auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    const int column = threadIdx.x % 4 * (Fragment::kResults / 32) * 8;
    Vec<uint32_t, 2 * sizeof(Bias)> of_bias = {};
    if (bias) of_bias = *reinterpret_cast<const decltype(of_bias)*>(bias + column);
    Vec<uint32_t, 4> of_rows[Fragment::kRows];
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) of_rows[r] = load_ahead(residual + fragment.readable_row(r) * Fragment::kResults + column);
    Vec<float, Fragment::kRows> offsets;
    auto source = finishing_loads(fragment, before, [&] {
      const Vec<float, 8> shared = load_floats<8>(reinterpret_cast<const Bias*>(&of_bias));
#pragma unroll
      for (int r = 0; r < Fragment::kRows; ++r) {
        const Vec<float, 8> own = unpack_pairs<T>(of_rows[r]);
        float low = INFINITY, high = -INFINITY, sum = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float sample = own[i] + shared[i];
          low = minimum(low, sample), high = maximum(high, sample), sum += sample / 32;
        }
        const float smallest = clamp(0.0f, reduce_quad(low, Min{}), reduce_quad(high, Max{}));
        offsets[r] = clamp(reduce_quad(sum, Sum{}), -2 * fabsf(smallest), 2 * fabsf(smallest));
      }
    });
    return changed(source, [=](int, auto& values) { values.for_each([&](float& value, int r, int) { value -= offsets[r]; }); });
  };
}

// The values go on times `gain`, which the norm undoes, and which keeps them times gamma within float16's range.
template <Norm kNorm>
__device__ auto take_statistics(float* statistics, float epsilon, const float* gain = nullptr) {
  return [=](auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    const float factor = gain ? *gain : 1;
    Vec<float, Fragment::kRows> sums = {}, squares = {};
    return changed(before(), [=, &fragment](int v, auto& values) mutable {
      if (fragment.has_vector(v)) {
        values.for_each([&](float& value, int r, int) {
          value *= factor;
          if (kNorm == Norm::layer) sums[r] += value;
          squares[r] += value * value;
        });
      }
      if (v < Fragment::kVectors - 1) return;
      const float least = fragment.across == 0 ? epsilon * factor * factor * Fragment::kResults : 0;
#pragma unroll
      for (int r = 0; r < Fragment::kRows; ++r) {
        const Vec<float, 2> own = {kNorm == Norm::layer ? reduce_quad(sums[r], Sum{}) : 0, reduce_quad(squares[r], Sum{}) + least};
        const int64_t slot = int64_t(1 + fragment.across) * fragment.rows + fragment.row(r);
        if (threadIdx.x % 4 == 0 && fragment.has_row(r)) store<2>(statistics + 2 * slot, own);
      }
      if (blockIdx.x == 0 && threadIdx.x == 0) statistics[0] = Fragment::Tiling::kAcross;
    });
  };
}

// Of a thread's rows.
template <int kRows>
struct Moments { float mean[kRows], rstd[kRows]; };

// Returns before(), and sets `moments`. The first sums are read along with their number, and those past it are dropped.
template <int N, class Fragment, class Before>
__device__ __forceinline__ auto reading_moments(const Fragment& fragment, Before before, const float* statistics,
                                                Moments<Fragment::kRows>& moments) {
  constexpr int kRows = Fragment::kRows, kBatch = minimum(Fragment::Tiling::kIsSmall ? 8 : N > 1024 ? 4 : 2, (most_tiles<N> + 3) / 4);
  Vec<float, 2> parts[kRows][kBatch];
  const auto read = [&](int first) {
#pragma unroll
    for (int i = 0; i < kRows * kBatch; ++i) {
      const int slot = minimum(1 + first + i % kBatch * 4 + int(threadIdx.x % 4), most_tiles<N>);
      parts[i / kBatch][i % kBatch] = load<2>(statistics + 2 * (int64_t(slot) * fragment.rows + fragment.readable_row(i / kBatch)));
    }
  };
  const float tiles = statistics[0];
  read(0);
  return finishing_loads(fragment, before, [&] {
    const int count = minimum(int(tiles), most_tiles<N>);
    float sums[kRows] = {}, squares[kRows] = {};
#pragma unroll 1
    for (int first = 0;; read(first)) {
#pragma unroll
      for (int i = 0; i < kRows * kBatch; ++i) {
        if (first + i % kBatch * 4 + int(threadIdx.x % 4) >= count) continue;
        sums[i / kBatch] += parts[i / kBatch][i % kBatch][0], squares[i / kBatch] += parts[i / kBatch][i % kBatch][1];
      }
      if ((first += 4 * kBatch) >= count) break;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float mean = moments.mean[r] = reduce_quad(sums[r], Sum{}) * (1.0f / N);
      const float variance = fmaf(-mean, mean, reduce_quad(squares[r], Sum{}) * (1.0f / N));
      moments.rstd[r] = rsqrtf(maximum(variance, mean * mean * 0x1p-20f));  // less is lost in rounding
    }
  });
}

template <int K>
__device__ auto finish_rms_norm(const float* statistics) {
  return [=](auto& fragment, auto before) {
    Moments<std::decay_t<decltype(fragment)>::kRows> moments;
    auto source = reading_moments<K>(fragment, before, statistics, moments);
    return changed(source, [=](int, auto& values) { values.for_each([&](float& value, int r, int) { value *= moments.rstd[r]; }); });
  };
}

// `weight_sums` is gamma W'. beta W' is left to the bias.
template <int K>
__device__ auto finish_layer_norm(const float* statistics, const float* weight_sums) {
  return [=](auto& fragment, auto before) {
    const HeldColumns columns(fragment, weight_sums);
    Moments<std::decay_t<decltype(fragment)>::kRows> moments;
    auto source = reading_moments<K>(fragment, before, statistics, moments);
    columns.wait();
    return changed(source, [=](int v, auto& values) {
      const auto sums = columns(v);
      values.for_each([&](float& value, int r, int i) { value = (value - moments.mean[r] * sums[i]) * moments.rstd[r]; });
    });
  };
}

// A residual that is the norm's result, as in BERT. `scaled` is x * gamma, and beta is left to the bias.
template <class T, class Gamma>
__device__ auto add_normalised(const T* scaled, const float* statistics, const Gamma* gamma) {
  return [=](auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    const HeldColumns columns(fragment, gamma);
    HeldMatrix held(fragment, scaled);
    Moments<Fragment::kRows> moments;
    auto source = reading_moments<Fragment::kResults>(fragment, before, statistics, moments);
    columns.wait();
    return changed(source, [=](int v, auto& values) mutable {
      const auto own = held(v);
      const auto factors = columns(v);
      values.for_each([&](float& value, int r, int i) { value += (own[r][i] - moments.mean[r] * factors[i]) * moments.rstd[r]; });
    });
  };
}

}  // namespace stitch
