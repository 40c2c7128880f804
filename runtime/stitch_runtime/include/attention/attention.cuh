// weights(score(q k')) v on tensor cores, without ever storing the scores.
//
// Keys are packed as [keys] columns of [depth] terms, and values as [columns] columns of [keys].
#pragma once

#include "../gemm/packed.cuh"

namespace stitch {

enum class Weights {
  scores,        // the scores themselves
  softmax,       // a row whose scores are all minus infinity gives NaN
  safe_softmax,  // such a row gives zeros
};

// A block takes 64 rows, and 64 keys at a time. `Depth` and `Columns` are padded to 16.
template <MmaPrecision T, Weights W, int Depth, int Columns>
struct Attention {
  static constexpr int threads = 128, tile = 64;
  static constexpr int key_lines = Depth / 8 * parts<T>, value_lines = tile / 8 * parts<T>;
  static constexpr int units = key_lines * tile + value_lines * Columns;
  static constexpr int ahead = units * 32 < 99 << 10;  // every card has room for that much
  using Ring = Pipeline<1 + ahead, units, threads>;
  static constexpr int shared_bytes = Ring::bytes;
  static constexpr bool is_scaled = T != MmaPrecision::bfloat16;
  // As few as do without spills, since only other blocks keep the tensor cores busy during a softmax.
  static constexpr int registers = maximum(Depth / 4 * parts<T> + Columns / 2 + (is_scaled ? 96 : 72), 96);
  static constexpr int blocks_per_sm = maximum(65536 / threads / registers, 2);

  static unsigned blocks(int64_t groups, int64_t rows) { return blocks_for(groups * tiles_of(rows, tile), 1); }

  // read(group, row, 0, quad) gives four terms of a query. reach(group, row / 64) says how many keys
  // those rows may weigh. score(group, row, key / KeyWidth, products) gives `KeyWidth` scores, and
  // write(group, row, column / Width, sums) takes `Width` results.
  template <int KeyWidth, int Width, class Read, class Reach, class Score, class Write>
  __device__ __forceinline__ static void run(int64_t rows, int64_t keys, int columns, const void* packed_keys,
                                             const void* packed_values, Read read, Reach reach, Score score,
                                             Write write) {
    // Last rows first: under a causal mask they have the most to do.
    const unsigned down = tiles_of(rows, tile), group = blockIdx.x / down, top = down - 1 - blockIdx.x % down;
    const int64_t first_row = int64_t(top) * tile + own_row();
    const int64_t own_rows[2] = {minimum(first_row, rows - 1), minimum(first_row + 8, rows - 1)};
    const int turns = tiles_of(reach(group, top), tile);

    const Packed<T> k(packed_keys, group, keys, Depth), v(packed_values, group, Columns, keys);
    const Ring ring;
    const auto request = [&](int turn) {
      if (turn < turns) {
        ring.expect(turn, key_lines * k.length(turn * tile, tile) + value_lines * Columns);
        k.template fetch<tile, Depth>(ring, turn, 0, turn * tile, 0);
        v.template fetch<Columns, tile>(ring, turn, key_lines * tile, 0, turn * tile);
      }
      ring.commit();
    };
    if (ahead) request(0);

    Fragments<T, Depth / 16> queries;
    float query_inverse[2];
    {
      Vec<float, 4> values[2][Depth / 16];
#pragma unroll
      for (int i = 0; i < Depth / 8; ++i)
        values[i % 2][i / 2] = read(group, own_rows[i % 2], 0, i / 2 * 4 + own_quad());
      narrow_rows(values, queries, query_inverse);
    }

    Accumulator<Columns> sums = {};
    float peak[2] = {-INFINITY, -INFINITY}, total[2] = {};
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      if (!ahead) block_barrier(), request(turn);
      Vec<float, 4> scales[tile / 16];  // asked for now, so that they arrive during the product
      if constexpr (is_scaled) {
#pragma unroll
        for (int step = 0; step < tile / 16; ++step) scales[step] = k.scales(turn * tile + step * 16 + own_quad() * 4);
      }
      ring.template wait_copies<0>();
      block_barrier();
      if (ahead) request(turn + 1);
      const uint4* stage = ring.take(turn);
      Accumulator<tile> products = {};
      multiply<tile>(products, queries, stage, false);

      Vec<float, 4> weights[2][tile / 16];
#pragma unroll
      for (int step = 0; step < tile / 16; ++step) {
        const int key = turn * tile + step * 16 + own_quad() * 4;
#pragma unroll
        for (int i = 0; i < 8; i += KeyWidth) {
          const int row = i / 4, start = i % 4;
          const bool exists = keys % tile == 0 || key + start < keys;
          Vec<float, KeyWidth> some;
#pragma unroll
          for (int j = 0; j < KeyWidth; ++j) {
            some[j] = products(row, step, start + j);
            if constexpr (is_scaled) some[j] = some[j] * query_inverse[row] * scales[step][start + j];
          }
          some = score(group, own_rows[row], exists ? unsigned(key + start) / KeyWidth : 0, some);
#pragma unroll
          for (int j = 0; j < KeyWidth; ++j)
            weights[row][step][start + j] = exists ? some[j] : W == Weights::scores ? 0 : -INFINITY;
        }
      }

      Fragments<T, tile / 16> left;
      float inverse[2], kept[2] = {1, 1};
      if constexpr (W == Weights::scores) narrow_rows(weights, left, inverse);
      else exponentiate(weights, left, inverse, peak, total, kept);
      if constexpr (is_scaled) {
        accumulate<0>(sums, left, stage + key_lines * tile, inverse, kept);
      } else {
#pragma unroll
        for (int i = 0; i < Columns / 2; ++i) sums.values[i] *= kept[sums.row_of(i)];
        multiply<Columns>(sums, left, stage + key_lines * tile, true);
      }
    }

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float whole = W == Weights::scores ? 1 : over_row(total[row], Sum());
      const float factor = W == Weights::safe_softmax && whole == 0 ? 0 : 1 / whole;
      if (first_row + row * 8 < rows)
        hand_out<Width>(sums, row, factor, v, 0, columns, [&](int column, auto results) {
          write(group, own_rows[row], column, results);
        });
    }
  }

 private:
  // exp(x), with results too small to matter beside 1 flushed to zero.
  __device__ static float decay(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
    return x;
#else
    return expf(x);
#endif
  }

  // One tile of a running softmax. `kept` is what earlier tiles count for under the new peak.
  __device__ static void exponentiate(Vec<float, 4> (&scores)[2][tile / 16], Fragments<T, tile / 16>& to,
                                      float (&inverse)[2], float (&peak)[2], float (&total)[2], float (&kept)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float highest = peak[row], sum = 0;
#pragma unroll
      for (int i = 0; i < tile / 4; ++i) highest = fmaxf(highest, scores[row][i / 4][i % 4]);
      highest = over_row(highest, [](float a, float b) { return fmaxf(a, b); });
      const float base = highest == -INFINITY ? 0 : highest;
      kept[row] = decay(peak[row] - base), peak[row] = highest;
      const Scale scale = Scale::of(1);
#pragma unroll
      for (int step = 0; step < tile / 16; ++step) {
#pragma unroll
        for (float& value : scores[row][step].lanes) sum += value = decay(value - base);
        to.set(row, step, scores[row][step], is_scaled ? scale.factor() : 1);
      }
      inverse[row] = is_scaled ? scale.left_inverse() : 1;
      total[row] = total[row] * kept[row] + sum;
    }
  }

  // sums = sums * kept + left * values * inverse, at most 64 columns at a time to spare registers.
  template <int First>
  __device__ __forceinline__ static void accumulate(Accumulator<Columns>& sums, Fragments<T, tile / 16>& left,
                                                    const uint4* values, const float (&inverse)[2],
                                                    const float (&kept)[2]) {
    constexpr int count = minimum(Columns - First, 64);
    Accumulator<count> partial = {};
    multiply<Columns>(partial, left, values + First, false);
#pragma unroll
    for (int i = 0; i < count / 2; ++i) {
      float& sum = sums.values[First / 2 + i];
      sum = sum * kept[sums.row_of(i)] + partial.values[i] * inverse[sums.row_of(i)];
    }
    if constexpr (First + count < Columns) accumulate<First + count>(sums, left, values, inverse, kept);
  }
};

}  // namespace stitch
