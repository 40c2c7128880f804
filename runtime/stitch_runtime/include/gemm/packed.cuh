// B, the right operand of a GEMM, in the form that its tiles have in shared memory.
#pragma once

#include "../arch/pipeline.cuh"
#include "scaling.cuh"

namespace stitch {

__host__ __device__ constexpr int64_t ceil_div(int64_t count, int tile) { return (count + tile - 1) / tile; }

template <int N>
__device__ float largest_of(const Vec<float, N>& values) {
  float largest = values[0];
#pragma unroll
  for (int i = 1; i < N; ++i) largest = fmaxf(largest, values[i]);
  return largest;
}

// One float for each column of B.
struct PerColumn {
  float* data;
  int64_t columns;

  // Four neighbours. Past the end, it repeats the last four.
  __device__ Vec<float, 4> quad(int64_t column) const {
    const float4 four = __ldg(reinterpret_cast<const float4*>(data + minimum(column, columns - 4)));
    return {{four.x, four.y, four.z, four.w}};
  }

  // This lane's share of `N` from `first` on, in as few loads as possible. A warp has them all.
  template <int N>
  __device__ auto lane_share(int first) const {
    constexpr int width = N <= 32 ? 1 : N <= 64 ? 2 : N <= 128 ? 4 : 8;
    return load<width>(data + minimum(first + minimum(int(threadIdx.x % 32) * width, N - width), int(columns) - width));
  }
};

// A packed B. For a float32 weight it may name the original too, and then holds no copy of that.
struct OperandB {
  const void* packed;
  const float* original = nullptr;
  int64_t group_stride = 0, column_stride = 0, k_stride = 0;

  __device__ OperandB(const void* packed) : packed(packed) {}
  __device__ OperandB(const void* packed, const float* original, const int64_t (&strides)[3])
      : packed(packed), original(original), group_stride(strides[0]), column_stride(strides[1]), k_stride(strides[2]) {}

  __device__ bool has_copy() const { return k_stride == 0; }
};

// One matrix out of several, with N and K padded to 16. It is lines of 16 bytes for each column:
//   [K / 8][parts] lines   the converted values, as `place_in_b` says, with the columns in `mma_order`
//   1 line                 four arrays of `PerColumn`
//   [K / 4] lines          if scaled, a copy of the float32 values. Only columns that underflow are written
//                          or read here, so this costs memory but no bandwidth.
template <MmaPrecision P>
struct Packed {
  int64_t columns, slabs;  // a slab is 8 of K
  uint4* data;

  __device__ Packed(OperandB all, int64_t group, int64_t n, int64_t k)
      : columns(ceil_div(n, 16) * 16), slabs(ceil_div(k, 16) * 2),
        data((uint4*)all.packed + group * (slabs * (parts<P> + 2 * (is_scaled<P> && all.has_copy())) + 1) * columns),
        all_(all), group_(group), k_(k) {}

  // What undoes each column's scale. It is NaN unless the column is finite, so that no result can
  // hide that, and 0 for a column of zeros.
  __device__ PerColumn inverses() const { return per_column(0); }
  // Takes the place of `inverses` for results that are unscaled already.
  __device__ PerColumn ones() const { return per_column(1); }
  // A bound on all that underflow took from the column, over its inverse. It is minus infinity for
  // zeros and for padding, whose results need no check.
  __device__ PerColumn losses() const { return per_column(2); }
  // How many of its values are zero or underflow, unless all are zero.
  __device__ PerColumn small_counts() const { return per_column(3); }

  __device__ uint4& converted(int64_t column, int64_t slab, int part) const {
    return data[place_in_b<P>(columns, mma_order(int(column)), slab, part)];
  }
  __device__ Vec<float, 4>& unconverted(int64_t column, int64_t quad) const {
    return reinterpret_cast<Vec<float, 4>*>(data)[(slabs * parts<P> + 1 + quad) * columns + column];
  }

  // A column's values from 4 * quad on, with none lost to underflow.
  __device__ Vec<float, 4> exact(int64_t column, int quad) const {
    Vec<float, 4> values = {};
#pragma unroll
    for (int i = 0; i < 2 * parts<P>; ++i) {
      const auto* pairs = reinterpret_cast<const float16*>(&converted(column, quad / 4 * 2 + i % 2, i / 2));
      const Vec<float, 2> pair = load<2>(pairs + quad % 4 * 2);
      values[i % 2 * 2] += pair[0], values[i % 2 * 2 + 1] += pair[1];
    }
#pragma unroll
    for (float& value : values.lanes) value *= inverses().data[column] * 0x1p-14f;
    if (!(losses().data[column] > 0)) return values;
    if (all_.has_copy()) return unconverted(column, quad);
    const float* original = all_.original + group_ * all_.group_stride + column * all_.column_stride;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = 4 * quad + i < k_ ? original[(4 * quad + i) * all_.k_stride] : 0;
    return values;
  }

  __device__ int tile_width(int64_t first_column, int block_n) const {
    return columns % block_n == 0 ? block_n : minimum(int(columns - first_column), block_n);
  }

  // Starts to copy a tile. Past the end of K it repeats the last step, where A has zeros.
  template <int BLOCK_N, int BLOCK_K, class Stages>
  __device__ void load_tile(const Stages& pipeline, int iteration, int offset, int64_t column, int64_t k) const {
    constexpr int units = 2 * parts<P>;  // for one column and step
    const auto source = [&](unsigned line) {
      const unsigned wanted = unsigned(k / 16) + line;
      const unsigned step = slabs * 8 % BLOCK_K == 0 ? wanted : minimum(wanted, unsigned(slabs / 2 - 1));
      return data + (uint64_t(step) * unsigned(columns) + column) * units;
    };
    pipeline.template copy<BLOCK_K / 16, BLOCK_N * units>(iteration, offset, tile_width(column, BLOCK_N) * units, source);
  }

 private:
  OperandB all_;
  int64_t group_, k_;

  __device__ PerColumn per_column(int which) const {
    return {reinterpret_cast<float*>(data + slabs * parts<P> * columns) + which * columns, columns};
  }
};

// Feeds a block's tiles of B through shared memory, STAGES - 1 ahead of the one in use. Tile i starts at
// column + i * column_step and k = i * k_step. One stage is enough for one tile only.
template <MmaPrecision P, int BLOCK_N, int BLOCK_K, int STAGES, int THREADS>
struct TilesOfB {
  static constexpr int lines = BLOCK_K / 8 * parts<P>;
  using Stages = Pipeline<STAGES, lines * BLOCK_N, THREADS>;

  const Packed<P>& b;
  const int count, column, column_step, k_step;
  const Stages pipeline = {};

  __device__ void start() const {
    for (int tile = 0; tile < maximum(STAGES - 1, 1); ++tile) load(tile);
  }

  // The whole block calls it before it uses `tile`. After the barrier, all are done with the one before.
  __device__ void advance(int tile) const {
    pipeline.template wait_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
    block_barrier();
    if (STAGES > 1) load(tile + STAGES - 1);
  }

  __device__ const uint4* wait(int tile) const { return pipeline.wait_full(tile); }

  __device__ void load(int tile) const {
    if (tile < count) {
      const int first = column + tile * column_step;
      pipeline.expect(tile, lines * b.tile_width(first, BLOCK_N));
      b.template load_tile<BLOCK_N, BLOCK_K>(pipeline, tile, 0, first, int64_t(tile) * k_step);
    }
    pipeline.commit();
  }
};

// Packs `groups` matrices of `n` columns, with `THREADS` for each column. prologue(group, column, quad)
// gives the four values from 4 * quad on, and 0 for those past `k`.
template <MmaPrecision P, int THREADS, class Prologue>
__device__ void pack(int64_t groups, int64_t n, int64_t k, OperandB out, Prologue prologue) {
  using threads = ThreadGroup<THREADS, block_size / THREADS>;
  const int64_t padded = ceil_div(n, 16) * 16, index = minimum(threads::index(), groups * padded - 1);
  const int64_t group = index / padded, column = index % padded, steps = ceil_div(k, 16);
  const bool is_spare = threads::index() != index;  // but it must reach the barriers
  const Packed<P> packed(out, group, n, k);
  wait_for_inputs();

  Vec<float, 4> values[4];
  const auto for_each_step = [&](bool must_load, auto use) {
    for (int step = threads::rank(); step < steps; step += THREADS) {
      if (must_load) {
#pragma unroll
        for (int quad = 0; quad < 4; ++quad) values[quad] = prologue(group, minimum(column, n - 1), step * 4 + quad);
      }
      use(step);
    }
  };
  const bool is_long = steps > THREADS;  // or else the column stays in registers

  // ---- Find the scale ----
  float largest = 0;
  for_each_step(true, [&](int) {
#pragma unroll
    for (int i = 0; i < 16; ++i) largest = maximum(largest, fabsf(values[i / 4][i % 4]));
  });
  largest = threads::reduce(largest, Max());
  const Scale scale = Scale::of(largest);
  const float factor = is_scaled<P> ? scale.factor() : 1;

  // ---- Convert, and measure what underflows ----
  float loss = 0, small_count = 0;
  for_each_step(is_long, [&](int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[2][4];
#pragma unroll
      for (int quad = 0; quad < 4; ++quad)
        convert_pair<P>(values[quad][2 * half] * factor, values[quad][2 * half + 1] * factor,
                        words[0][quad], words[1][quad]);
#pragma unroll
      for (int part = 0; part < parts<P> && !is_spare; ++part)
        packed.converted(column, 2 * step + half, part) =
            make_uint4(words[part][0], words[part][1], words[part][2], words[part][3]);
    }
    float smallest = INFINITY;
#pragma unroll
    for (int i = 0; i < 16; ++i) smallest = fminf(smallest, fabsf(values[i / 4][i % 4]));
    if (!is_scaled<P> || smallest * factor >= 0x1p15f * underflow_threshold<P>) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float value = values[i / 4][i % 4], over_inverse = fabsf(value) * factor * 0x1p-14f;
      if (over_inverse >= 2 * underflow_threshold<P> || step * 16 + i >= k) continue;
      small_count += 1;
      // A value can lose no more than itself, which spares the dead weights of trained networks most
      // checks. The floor keeps the bound itself from underflowing.
      if (value != 0) loss += clamp(over_inverse, 0x1p-52f, 2 * underflow_error);
    }
  });
  if constexpr (is_scaled<P>) loss = threads::reduce(loss, Sum()), small_count = threads::reduce(small_count, Sum());
  if (is_spare) return;

  const bool is_finite = largest < INFINITY, needs_check = is_finite && largest > 0 && column < n;
  if (threads::rank() == 0) {
    packed.inverses().data[column] = !is_finite ? NAN : !is_scaled<P> ? 1 : largest > 0 ? scale.inverse_for_b() : 0;
    packed.ones().data[column] = 1;
    packed.losses().data[column] = needs_check ? loss : -INFINITY;
    packed.small_counts().data[column] = needs_check ? small_count : 0;
  }
  if (!needs_check || loss == 0 || !out.has_copy()) return;
  for_each_step(is_long, [&](int step) {
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) packed.unconverted(column, step * 4 + quad) = values[quad];
  });
}

// What turns a thread's accumulator into results.
struct Unscale {
  float rows[2];
  PerColumn columns;
};

// Hands one of a thread's rows, from column `first` on, to epilogue(column / WIDTH, Vec<float, WIDTH>).
template <int WIDTH, int BLOCK_N, class Epilogue>
__device__ __forceinline__ void finish_row(Accumulator<BLOCK_N>& acc, int row, const Unscale& unscale, int64_t first,
                                           int64_t n, Epilogue epilogue) {
  static_assert(4 % WIDTH == 0, "a thread has four neighbouring results");
#pragma unroll
  for (int step = 0; step < BLOCK_N / 16; ++step) {
    const int column = first + step * 16 + own_quad() * 4;
    const Vec<float, 4> inverses = unscale.columns.quad(column);
#pragma unroll
    for (int start = 0; start < 4; start += WIDTH) {
      Vec<float, WIDTH> results;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) results[i] = acc(row, step, start + i) * unscale.rows[row] * inverses[start + i];
      if (n % BLOCK_N == 0 || column + start < n) epilogue(unsigned(column + start) / WIDTH, results);
    }
  }
}

}  // namespace stitch
