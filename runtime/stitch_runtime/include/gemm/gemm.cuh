// Matrix products and convolutions on tensor cores, with any code before and after them.
//
// The right operand is packed ahead (packed.cuh). The left one comes from a function, straight into
// registers, so it can be a window of an image, a concatenation, or the result of an activation.
#pragma once

#include "packed.cuh"

namespace stitch {

// `groups` products of [rows, depth] and [depth, columns].
struct GemmShape {
  int64_t groups, rows, columns, depth;
};

// A block makes `BLOCK_M` (64 or 128) by `BLOCK_N` results, from `BLOCK_K` terms at a time, with `STAGES`
// tiles of the right operand in shared memory. `BLOCK_N` and `BLOCK_K` are multiples of 16.
template <MmaPrecision T, int BLOCK_M, int BLOCK_N, int BLOCK_K, int STAGES>
struct Gemm {
  static constexpr int threads = 2 * BLOCK_M, steps = BLOCK_K / 16, lines = BLOCK_K / 8 * parts<T>;
  using Ring = Pipeline<STAGES, lines * BLOCK_N, threads>;
  static constexpr int shared_bytes = Ring::bytes;
  static constexpr int registers = (BLOCK_N / 2 + BLOCK_K / 4) * parts<T> + BLOCK_K / 2 + 48;
  static constexpr int blocks_per_sm = maximum(65536 / threads / registers, 1);
  static_assert(STAGES >= 2, "one stage fills while another is in use");

  static unsigned blocks(int64_t groups, int64_t rows, int64_t columns) {
    return blocks_for(groups * tiles_of(rows, BLOCK_M) * tiles_of(columns, BLOCK_N), 1);
  }

  // read(group, row, chunk, quad) gives the four terms from chunk * BLOCK_K + 4 * quad on, and 0 for
  // those past the depth. write(group, row, column / Width, sums) takes `Width` results.
  template <int Width, class Read, class Write>
  __device__ __forceinline__ static void run(GemmShape e, const void* packed, Read read, Write write) {
    // Blocks that run together take a band of rows, so that they share both operands in L2.
    constexpr unsigned band = 1024 / BLOCK_M;
    const unsigned down = tiles_of(e.rows, BLOCK_M), across = tiles_of(e.columns, BLOCK_N);
    const unsigned group = e.groups == 1 ? 0 : blockIdx.x / (down * across);
    const unsigned tile = blockIdx.x - group * down * across, top = tile / (band * across) * band;
    const unsigned height = minimum(down - top, band), within = tile - top * across;
    const int64_t first_row = int64_t(top + within % height) * BLOCK_M + own_row();
    const int first_column = within / height * BLOCK_N, chunks = tiles_of(e.depth, BLOCK_K);

    const Packed<T> right(packed, group, e.columns, e.depth);
    const Ring ring;
    const auto request = [&](int chunk) {
      if (chunk < chunks) {
        ring.expect(chunk, lines * right.length(first_column, BLOCK_N));
        right.template fetch<BLOCK_N, BLOCK_K>(ring, chunk, 0, first_column, int64_t(chunk) * BLOCK_K);
      }
      ring.commit();
    };
    const auto advance = [&](int chunk) {  // all are done with the tile before this one
      ring.template wait_copies<STAGES - 2>();
      block_barrier();
      request(chunk + STAGES - 1);
    };
    Vec<float, 4> values[2][steps];
    const auto fetch = [&](int chunk) {
#pragma unroll
      for (int i = 0; i < 2 * steps; ++i)
        values[i / steps][i % steps] =
            read(group, minimum(first_row + i / steps * 8, e.rows - 1), chunk, i % steps * 4 + own_quad());
    };

    for (int chunk = 0; chunk < STAGES - 1; ++chunk) request(chunk);
    fetch(0);
    // The second four warps run half a turn behind, so that one half narrows while the other multiplies.
    const bool lags = BLOCK_M > 64 && __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (lags) advance(0);
    Accumulator<BLOCK_N> sums = {}, partial = {};
    Scale scales[2];
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      Fragments<T, steps> left;
      float inverse[2];
      if constexpr (T == MmaPrecision::float16) narrow_on(values, left, scales, sums);
      else narrow_rows(values, left, inverse);
      if (chunk + 1 < chunks) fetch(chunk + 1);
      if (!lags) advance(chunk);
      // Split sums leave the tensor cores after each chunk, since long sums drift in them.
      multiply<BLOCK_N>(T == MmaPrecision::split ? partial : sums, left, ring.take(chunk), T != MmaPrecision::split);
      if (lags && chunk + 1 < chunks) advance(chunk + 1);
      if constexpr (T == MmaPrecision::split) {
#pragma unroll
        for (int i = 0; i < BLOCK_N / 2; ++i) sums.values[i] += partial.values[i] * inverse[sums.row_of(i)];
      }
    }

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (first_row + row * 8 >= e.rows) break;
      const float factor = T == MmaPrecision::float16 ? scales[row].left_inverse() : 1;
      hand_out<Width>(sums, row, factor, right, first_column, e.columns, [&](int column, auto results) {
        write(group, first_row + row * 8, column, results);
      });
    }
  }

 private:
  // Keeps each row's scale until a value outgrows it, and then rescales the sums so far.
  __device__ static void narrow_on(const Vec<float, 4> (&values)[2][steps], Fragments<T, steps>& to,
                                   Scale (&scales)[2], Accumulator<BLOCK_N>& sums) {
    const float largest[2] = {magnitude(values[0]), magnitude(values[1])};
    if (__any_sync(~0u, largest[0] >= scales[0].limit() || largest[1] >= scales[1].limit())) {
      float change[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int exponent = maximum(Scale::of(over_row(largest[row], Max()), 4).exponent, scales[row].exponent);
        change[row] = Scale::power(127 + scales[row].exponent - exponent);
        scales[row].exponent = exponent;
      }
#pragma unroll
      for (int i = 0; i < BLOCK_N / 2; ++i) sums.values[i] *= change[sums.row_of(i)];
    }
#pragma unroll
    for (int i = 0; i < 2 * steps; ++i)
      to.set(i / steps, i % steps, values[i / steps][i % steps], scales[i / steps].factor());
  }
};

// For a depth of one chunk, where starting a block would take longer than its work. A block keeps its
// 64 rows in registers, and goes through all the columns, `BLOCK_N` at a time.
template <MmaPrecision T, int BLOCK_N, int BLOCK_K>
struct SmallKGemm {
  static constexpr int threads = 128, steps = BLOCK_K / 16, lines = BLOCK_K / 8 * parts<T>;
  using Ring = Pipeline<2, lines * BLOCK_N, threads>;
  static constexpr int shared_bytes = Ring::bytes;
  static constexpr int registers = maximum(BLOCK_N / 2 + 16, BLOCK_K / 2) + BLOCK_K / 4 * parts<T> + 40;
  static constexpr int blocks_per_sm = 65536 / threads / registers;

  static unsigned blocks(int64_t groups, int64_t rows, int64_t) { return blocks_for(groups * tiles_of(rows, 64), 1); }

  // As Gemm::run.
  template <int Width, class Read, class Write>
  __device__ __forceinline__ static void run(GemmShape e, const void* packed, Read read, Write write) {
    const unsigned group = blockIdx.x % unsigned(e.groups);
    const int64_t first_row = int64_t(blockIdx.x / unsigned(e.groups)) * 64 + own_row();
    Vec<float, 4> values[2][steps];
#pragma unroll
    for (int i = 0; i < 2 * steps; ++i)
      values[i / steps][i % steps] =
          read(group, minimum(first_row + i / steps * 8, e.rows - 1), 0, i % steps * 4 + own_quad());

    const Packed<T> right(packed, group, e.columns, e.depth);
    const Ring ring;
    const int turns = tiles_of(e.columns, BLOCK_N);
    const auto request = [&](int turn) {
      if (turn < turns) {
        ring.expect(turn, lines * right.length(turn * BLOCK_N, BLOCK_N));
        right.template fetch<BLOCK_N, BLOCK_K>(ring, turn, 0, turn * BLOCK_N, 0);
      }
      ring.commit();
    };
    request(0);
    Fragments<T, steps> left;
    float inverse[2];
    narrow_rows(values, left, inverse);
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      ring.template wait_copies<0>();
      block_barrier();
      request(turn + 1);
      Accumulator<BLOCK_N> sums = {};
      multiply<BLOCK_N>(sums, left, ring.take(turn), false);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (first_row + row * 8 >= e.rows) break;
        hand_out<Width>(sums, row, inverse[row], right, turn * BLOCK_N, e.columns, [&](int column, auto results) {
          write(group, first_row + row * 8, column, results);
        });
      }
    }
  }
};

}  // namespace stitch
