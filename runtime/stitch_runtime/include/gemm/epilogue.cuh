// Stages of TmaGemm's epilogue: those whose loads should not wait for the main loop to end.
//
// A stage is called as stage(fragment, before). It starts its loads, and calls before(), which runs the main loop. Both
// return a function that gives the thread's values of vector v, in each of its rows. So one vector at a time goes
// through all stages and is stored, which takes few registers, and lets stores drain under the arithmetic.
// A tensor with a value for each column has those of all projections, one after another.
#pragma once

#include "held.cuh"

namespace stitch {

template <class Fragment, class Before, class Epilogue>
__device__ __forceinline__ void run_stages(Fragment&& fragment, Before before, Epilogue& epilogue) {
  using Own = std::decay_t<Fragment>;
  auto source = before();
  const int first = unsigned(fragment.column(0)) / Own::kWidth;
#pragma unroll
  for (int v = 0; v < Own::kPerBox; ++v) {
    const auto hand_out = [&](const auto&... values) {
#pragma unroll
      for (int r = 0; r < Own::kRows; ++r)
        if (fragment.has_row(r) && fragment.has_vector(v)) epilogue(fragment.row(r), first + 4 * v, values[r]...);
    };
    const auto values = source(v);
    if constexpr (Own::Tiling::kBoxes == 1) hand_out(values);
    else hand_out(values, source(v + Own::kPerBox));
  }
}

template <class Fragment, class Before, class Stage, class Next, class... Later>
__device__ __forceinline__ void run_stages(Fragment&& fragment, Before before, Stage& stage, Next& next, Later&... later) {
  run_stages(fragment, [&] { return stage(fragment, before); }, next, later...);
}

// `source`, with each vector's values changed by change(v, values).
template <class Source, class Change>
__device__ __forceinline__ auto changed(Source source, Change change) {
  return [=](int v) mutable {
    auto values = source(v);
    change(v, values);
    return values;
  };
}

// Returns before(). `finish` waits for a stage's loads: ahead of the main loop where that would be idle, else after it.
template <class Fragment, class Before, class Finish>
__device__ __forceinline__ auto finishing_loads(const Fragment&, Before before, Finish finish) {
  constexpr bool kIsIdle = Fragment::Tiling::kInFlight > 1 || Fragment::Tiling::kIsSmall;
  if constexpr (kIsIdle) finish();
  auto source = before();
  if constexpr (!kIsIdle) finish();
  return source;
}

// Replaces each value by combine(value, its column's entry).
template <class T, class Combine>
__device__ auto with_columns(const T* per_column, Combine combine) {
  return [=](auto& fragment, auto before) {
    const HeldColumns columns(fragment, per_column);
    auto source = before();
    columns.wait();
    return changed(source, [=](int v, auto& values) {
      const auto own = columns(v);
      values.for_each([&](float& value, int, int i) { value = combine(value, own[i]); });
    });
  };
}

// Changes nothing, and has the cache ready for an epilogue that reads this.
template <class T>
__device__ auto prefetch_columns(const T* per_column) {
  return [=](auto& fragment, auto before) { return fragment.prefetch(per_column), before(); };
}

template <class T>
__device__ auto add_bias(const T* bias) { return with_columns(bias, [](float value, float term) { return value + term; }); }

template <class T>
__device__ auto scale_columns(const T* factors) { return with_columns(factors, [](float value, float factor) { return value * factor; }); }

template <class T>
__device__ auto scale_values(const T* scalar) {
  return [=](auto&, auto before) {
    const float factor = *scalar;
    return changed(before(), [=](int, auto& values) { values.for_each([&](float& value, int, int) { value *= factor; }); });
  };
}

template <class T>
__device__ auto scale_rows(const T* factors, int64_t stride) {
  return [=](auto& fragment, auto before) {
    constexpr int kRows = std::decay_t<decltype(fragment)>::kRows;
    Vec<float, kRows> own;
#pragma unroll
    for (int r = 0; r < kRows; ++r) own[r] = factors[fragment.readable_row(r) * stride];
    return changed(before(), [=](int, auto& values) { values.for_each([&](float& value, int r, int) { value *= own[r]; }); });
  };
}

// `residual` is contiguous.
template <class T>
__device__ auto add_residual(const T* residual) {
  return [=](auto& fragment, auto before) {
    HeldMatrix held(fragment, residual);
    return changed(before(), [=](int v, auto& values) mutable {
      const auto own = held(v);
      values.for_each([&](float& value, int r, int i) { value += own[r][i]; });
    });
  };
}

__device__ inline auto clamp_values(float low, float high) {
  return [=](auto&, auto before) {
    return changed(before(), [=](int, auto& values) { values.for_each([&](float& value, int, int) { value = clamp(value, low, high); }); });
  };
}

// RoPE on heads of `kHead`, in the projections that have the first `kColumns` columns: x * cos + rotate_half(x) * sin.
// The tables are [positions, kHead], and repeat down the rows.
template <int kHead, int kColumns, class T>
__device__ auto rotate_heads(const T* cos, const T* sin, unsigned positions) {
  return [=](auto& fragment, auto before) {
    using Fragment = std::decay_t<decltype(fragment)>;
    constexpr int kWidth = Fragment::kWidth, kHalf = kHead / (8 * kWidth);  // in a thread's vectors
    static_assert(kHead % (8 * kWidth) == 0 && Fragment::kVectors % (2 * kHalf) == 0, "a thread has both halves of a head");
    const auto start_of = [=, &fragment](int r) { return int64_t(unsigned(fragment.row(r)) % positions) * kHead; };
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) prefetch((threadIdx.x % 2 ? sin : cos) + start_of(r) + threadIdx.x / 2 % 2 * kHead / 2);
    struct { typename Fragment::Values at[kHalf]; } high;
    return [=, &fragment, source = before()](int v) mutable {
      if (v % (2 * kHalf) >= kHalf) return high.at[v % kHalf];
      auto low = source(v);
      high.at[v % kHalf] = source(v + kHalf);
      if (fragment.column(0) >= kColumns) return low;
#pragma unroll
      for (int r = 0; r < Fragment::kRows; ++r) {
        const int64_t start = start_of(r) + (v % kHalf * 4 + threadIdx.x % 4) * kWidth;
        const auto read = [&](const T* table, int half) { return load_floats<kWidth>(table + start + half * kHead / 2); };
        const Vec<float, kWidth> cosines[] = {read(cos, 0), read(cos, 1)}, sines[] = {read(sin, 0), read(sin, 1)};
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const float a = low[r][i], b = high.at[v % kHalf][r][i];
          low[r][i] = a * cosines[0][i] - b * sines[0][i], high.at[v % kHalf][r][i] = b * cosines[1][i] + a * sines[1][i];
        }
      }
      return low;
    };
  };
}

}  // namespace stitch
