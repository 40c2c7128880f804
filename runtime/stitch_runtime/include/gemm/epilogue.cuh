// Stages of TmaGemm's epilogue: those whose loads should not wait for the main loop to end.
//
// A stage is called as stage(fragment, before). It starts its loads, gets the thread's values from before(), which
// runs the main loop and the earlier stages, and returns them changed. A tensor with a value for each column has
// those of all projections, one after another.
#pragma once

#include "tiles.cuh"

namespace stitch {

template <class Fragment, class Before, class Epilogue>
__device__ __forceinline__ void run_stages(const Fragment& fragment, Before before, Epilogue& epilogue) {
  const auto values = before();
#pragma unroll
  for (int r = 0; r < Fragment::kRows; ++r) {
    if (!fragment.has_row(r)) continue;
#pragma unroll
    for (int v = 0; v < Fragment::kPerBox; ++v) {
      if (!fragment.has_vector(v)) continue;
      const int vector = unsigned(fragment.column(v)) / Fragment::kWidth;
      if constexpr (Fragment::Tiling::kBoxes == 1) epilogue(fragment.row(r), vector, values.at[r][v]);
      else epilogue(fragment.row(r), vector, values.at[r][v], values.at[r][v + Fragment::kPerBox]);
    }
  }
}

template <class Fragment, class Before, class Stage, class Next, class... Later>
__device__ __forceinline__ void run_stages(const Fragment& fragment, Before before, Stage& stage, Next& next, Later&... later) {
  run_stages(fragment, [&] { return stage(fragment, before); }, next, later...);
}

// A load of 16 bytes that the compiler leaves where it is written, ahead of a main loop.
template <class T>
__device__ __forceinline__ Vec<uint32_t, 4> load_ahead(const T* from) {
#ifdef __CUDA_ARCH__
  Vec<uint32_t, 4> words;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from) : "memory");
  return words;
#else
  return *reinterpret_cast<const Vec<uint32_t, 4>*>(from);
#endif
}

// A thread's share of a matrix of the result's shape. As many rows as the spare registers hold are read at once.
template <class Fragment, class T>
class HeldMatrix {
  static_assert(sizeof(T) * Fragment::kWidth == 16, "it has the size of the result's type");
  static constexpr int kHeldRows = minimum(Fragment::Tiling::kSpareRegisters / (4 * Fragment::kVectors), Fragment::kRows);

 public:
  __device__ __forceinline__ HeldMatrix(const Fragment& fragment, const T* data) : fragment_(fragment), data_(data) {
#pragma unroll
    for (int r = 0; r < kHeldRows; ++r) fragment.for_vectors([&](int v) { held_[r][v] = load_ahead(address(r, v)); });
  }

  __device__ __forceinline__ float operator()(int r, int v, int i) const {
    return load_floats<Fragment::kWidth>(r < kHeldRows ? reinterpret_cast<const T*>(&held_[r][v]) : address(r, v))[i];
  }

 private:
  __device__ const T* address(int r, int v) const {
    return data_ + fragment_.readable_row(r) * Fragment::kResults + fragment_.column(v);
  }

  const Fragment& fragment_;
  const T* data_;
  Vec<uint32_t, 4> held_[maximum(kHeldRows, 1)][Fragment::kVectors];
};

// Changes nothing, and has the cache ready for an epilogue that reads this.
template <class T>
__device__ auto prefetch_columns(const T* per_column) {
  return [=](const auto& fragment, auto before) { return fragment.prefetch(per_column), before(); };
}

template <class T>
__device__ auto add_bias(const T* bias) {
  return [=](const auto& fragment, auto before) {
    fragment.prefetch(bias);
    auto values = before();
    fragment.for_vectors([&](int v) {
      const auto own = fragment.read(bias, v);
      fragment.for_values([&](int r, int i) { values.at[r][v][i] += own[i]; });
    });
    return values;
  };
}

template <class T>
__device__ auto scale_columns(const T* factors) {
  return [=](const auto& fragment, auto before) {
    fragment.prefetch(factors);
    auto values = before();
    fragment.for_vectors([&](int v) {
      const auto own = fragment.read(factors, v);
      fragment.for_values([&](int r, int i) { values.at[r][v][i] *= own[i]; });
    });
    return values;
  };
}

template <class T>
__device__ auto scale_values(const T* scalar) {
  return [=](const auto& fragment, auto before) {
    const float factor = *scalar;
    auto values = before();
    fragment.for_vectors([&](int v) { fragment.for_values([&](int r, int i) { values.at[r][v][i] *= factor; }); });
    return values;
  };
}

template <class T>
__device__ auto scale_rows(const T* factors, int64_t stride) {
  return [=](const auto& fragment, auto before) {
    float own[std::decay_t<decltype(fragment)>::kRows];
#pragma unroll
    for (int r = 0; r < fragment.kRows; ++r) own[r] = factors[fragment.readable_row(r) * stride];
    auto values = before();
    fragment.for_vectors([&](int v) { fragment.for_values([&](int r, int i) { values.at[r][v][i] *= own[r]; }); });
    return values;
  };
}

// `residual` is contiguous.
template <class T>
__device__ auto add_residual(const T* residual) {
  return [=](const auto& fragment, auto before) {
    const HeldMatrix held(fragment, residual);
    auto values = before();
    fragment.for_vectors([&](int v) { fragment.for_values([&](int r, int i) { values.at[r][v][i] += held(r, v, i); }); });
    return values;
  };
}

__device__ inline auto clamp_values(float low, float high) {
  return [=](const auto& fragment, auto before) {
    auto values = before();
    fragment.for_vectors([&](int v) { fragment.for_values([&](int r, int i) { values.at[r][v][i] = clamp(values.at[r][v][i], low, high); }); });
    return values;
  };
}

// RoPE on heads of `kHead`, in the projections that have the first `kColumns` columns: x * cos + rotate_half(x) * sin.
// The tables are [positions, kHead], and repeat down the rows.
template <int kHead, int kColumns, class T>
__device__ auto rotate_heads(const T* cos, const T* sin, unsigned positions) {
  return [=](const auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    constexpr int kWidth = Fragment::kWidth, kHalf = kHead / (8 * kWidth);  // in a thread's vectors
    static_assert(kHead % (8 * kWidth) == 0 && Fragment::kVectors % (2 * kHalf) == 0, "a thread has both halves of a head");
    auto values = before();
    if (fragment.column(0) >= kColumns) return values;
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      const int64_t start = int64_t(unsigned(fragment.row(r)) % positions) * kHead + threadIdx.x % 4 * kWidth;
#pragma unroll
      for (int v = 0; v < kHalf; ++v) {
        const auto read = [&](const T* table, int half) { return load_floats<kWidth>(table + start + v * 4 * kWidth + half * kHead / 2); };
        const Vec<float, kWidth> cosines[] = {read(cos, 0), read(cos, 1)}, sines[] = {read(sin, 0), read(sin, 1)};
#pragma unroll
        for (int j = 0; j < Fragment::kVectors / (2 * kHalf) * kWidth; ++j) {
          const int low = j / kWidth * 2 * kHalf + v, i = j % kWidth;
          const float a = values.at[r][low][i], b = values.at[r][low + kHalf][i];
          values.at[r][low][i] = a * cosines[0][i] - b * sines[0][i], values.at[r][low + kHalf][i] = b * cosines[1][i] + a * sines[1][i];
        }
      }
    }
    return values;
  };
}

}  // namespace stitch
