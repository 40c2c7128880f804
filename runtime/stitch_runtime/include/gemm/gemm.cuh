// Matrix products and convolutions on tensor cores, with any code before and after them.
//
// The right operand is packed ahead (packed.cuh). The left one comes from a function, straight into
// registers, so it can be a window of an image, a concatenation, or the result of an activation.
#pragma once

#include "packed.cuh"

namespace stitch {

// `groups` products of [rows, depth] and [depth, columns].
struct Extent {
  int64_t groups, rows, columns, depth;
};

// A block makes `Rows` (64 or 128) by `Columns` results, from `Depth` terms at a time, with `Count`
// tiles of the right operand in shared memory. `Columns` and `Depth` are multiples of 16.
template <Terms T, int Rows, int Columns, int Depth, int Count>
struct Product {
  static constexpr int threads = 2 * Rows, steps = Depth / 16, lines = Depth / 8 * parts<T>;
  using Ring = Stages<Count, lines * Columns, threads>;
  static constexpr int shared_bytes = Ring::bytes;
  static constexpr int registers = (Columns / 2 + Depth / 4) * parts<T> + Depth / 2 + 48;
  static constexpr int blocks_per_sm = maximum(65536 / threads / registers, 1);
  static_assert(Count >= 2, "one stage fills while another is in use");

  static unsigned blocks(int64_t groups, int64_t rows, int64_t columns) {
    return blocks_for(groups * tiles_of(rows, Rows) * tiles_of(columns, Columns), 1);
  }

  // read(group, row, chunk, quad) gives the four terms from chunk * Depth + 4 * quad on, and 0 for
  // those past the depth. write(group, row, column / Width, sums) takes `Width` results.
  template <int Width, class Read, class Write>
  __device__ __forceinline__ static void run(Extent e, const void* packed, Read read, Write write) {
    // Blocks that run together take a band of rows, so that they share both operands in L2.
    constexpr unsigned band = 1024 / Rows;
    const unsigned down = tiles_of(e.rows, Rows), across = tiles_of(e.columns, Columns);
    const unsigned group = e.groups == 1 ? 0 : blockIdx.x / (down * across);
    const unsigned tile = blockIdx.x - group * down * across, top = tile / (band * across) * band;
    const unsigned height = minimum(down - top, band), within = tile - top * across;
    const int64_t first_row = int64_t(top + within % height) * Rows + own_row();
    const int first_column = within / height * Columns, chunks = tiles_of(e.depth, Depth);

    const Packed<T> right(packed, group, e.columns, e.depth);
    const Ring ring;
    const auto request = [&](int chunk) {
      if (chunk < chunks) {
        ring.expect(chunk, lines * right.length(first_column, Columns));
        right.template fetch<Columns, Depth>(ring, chunk, 0, first_column, int64_t(chunk) * Depth);
      }
      ring.commit();
    };
    const auto advance = [&](int chunk) {  // all are done with the tile before this one
      ring.template settle<Count - 2>();
      meet();
      request(chunk + Count - 1);
    };
    Vec<float, 4> values[2][steps];
    const auto fetch = [&](int chunk) {
#pragma unroll
      for (int i = 0; i < 2 * steps; ++i)
        values[i / steps][i % steps] =
            read(group, minimum(first_row + i / steps * 8, e.rows - 1), chunk, i % steps * 4 + own_quad());
    };

    for (int chunk = 0; chunk < Count - 1; ++chunk) request(chunk);
    fetch(0);
    // The second four warps run half a turn behind, so that one half narrows while the other multiplies.
    const bool lags = Rows > 64 && __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (lags) advance(0);
    Sums<Columns> sums = {}, partial = {};
    Scale scales[2];
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      Fragments<T, steps> left;
      float inverse[2];
      if constexpr (T == Terms::float16) narrow_on(values, left, scales, sums);
      else narrow_rows(values, left, inverse);
      if (chunk + 1 < chunks) fetch(chunk + 1);
      if (!lags) advance(chunk);
      // Split sums leave the tensor cores after each chunk, since long sums drift in them.
      multiply<Columns>(T == Terms::split ? partial : sums, left, ring.take(chunk), T != Terms::split);
      if (lags && chunk + 1 < chunks) advance(chunk + 1);
      if constexpr (T == Terms::split) {
#pragma unroll
        for (int i = 0; i < Columns / 2; ++i) sums.values[i] += partial.values[i] * inverse[sums.row_of(i)];
      }
    }

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (first_row + row * 8 >= e.rows) break;
      const float factor = T == Terms::float16 ? scales[row].left_inverse() : 1;
      hand_out<Width>(sums, row, factor, right, first_column, e.columns, [&](int column, auto results) {
        write(group, first_row + row * 8, column, results);
      });
    }
  }

 private:
  // Keeps each row's scale until a value outgrows it, and then rescales the sums so far.
  __device__ static void narrow_on(const Vec<float, 4> (&values)[2][steps], Fragments<T, steps>& to,
                                   Scale (&scales)[2], Sums<Columns>& sums) {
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
      for (int i = 0; i < Columns / 2; ++i) sums.values[i] *= change[sums.row_of(i)];
    }
#pragma unroll
    for (int i = 0; i < 2 * steps; ++i)
      to.set(i / steps, i % steps, values[i / steps][i % steps], scales[i / steps].factor());
  }
};

// For a depth of one chunk, where starting a block would take longer than its work. A block keeps its
// 64 rows in registers, and goes through all the columns, `Columns` at a time.
template <Terms T, int Columns, int Depth>
struct ShallowProduct {
  static constexpr int threads = 128, steps = Depth / 16, lines = Depth / 8 * parts<T>;
  using Ring = Stages<2, lines * Columns, threads>;
  static constexpr int shared_bytes = Ring::bytes;
  static constexpr int registers = maximum(Columns / 2 + 16, Depth / 2) + Depth / 4 * parts<T> + 40;
  static constexpr int blocks_per_sm = 65536 / threads / registers;

  static unsigned blocks(int64_t groups, int64_t rows, int64_t) { return blocks_for(groups * tiles_of(rows, 64), 1); }

  // As Product::run.
  template <int Width, class Read, class Write>
  __device__ __forceinline__ static void run(Extent e, const void* packed, Read read, Write write) {
    const unsigned group = blockIdx.x % unsigned(e.groups);
    const int64_t first_row = int64_t(blockIdx.x / unsigned(e.groups)) * 64 + own_row();
    Vec<float, 4> values[2][steps];
#pragma unroll
    for (int i = 0; i < 2 * steps; ++i)
      values[i / steps][i % steps] =
          read(group, minimum(first_row + i / steps * 8, e.rows - 1), 0, i % steps * 4 + own_quad());

    const Packed<T> right(packed, group, e.columns, e.depth);
    const Ring ring;
    const int turns = tiles_of(e.columns, Columns);
    const auto request = [&](int turn) {
      if (turn < turns) {
        ring.expect(turn, lines * right.length(turn * Columns, Columns));
        right.template fetch<Columns, Depth>(ring, turn, 0, turn * Columns, 0);
      }
      ring.commit();
    };
    request(0);
    Fragments<T, steps> left;
    float inverse[2];
    narrow_rows(values, left, inverse);
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      ring.template settle<0>();
      meet();
      request(turn + 1);
      Sums<Columns> sums = {};
      multiply<Columns>(sums, left, ring.take(turn), false);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (first_row + row * 8 >= e.rows) break;
        hand_out<Width>(sums, row, inverse[row], right, turn * Columns, e.columns, [&](int column, auto results) {
          write(group, first_row + row * 8, column, results);
        });
      }
    }
  }
};

}  // namespace stitch
