// weights(score(Q K')) V on tensor cores, as in FlashAttention: the scores are never stored.
//
// K is packed with a column for each key, and V with the keys along K.
#pragma once

#include "../gemm/activations.cuh"
#include "../gemm/underflow.cuh"

namespace stitch {

enum class Weights {
  scores,        // the scores themselves
  softmax,       // a row whose scores are all minus infinity gives NaN
  safe_softmax,  // such a row gives zeros
};

// A block takes BLOCK_M queries, and BLOCK_N keys at a time.
//
// Only other blocks keep the tensor cores busy during a block's softmax, so more blocks on an SM gain
// more than larger ones. On an H200, 128 queries were up to 10% faster with heads of 32, and no faster
// with wider heads.
template <MmaPrecision P, Weights W, int HEAD_QK, int HEAD_V>
struct Attention {
  static_assert(HEAD_QK % 16 == 0 && HEAD_V % 16 == 0, "heads are padded to whole MMAs");

  static constexpr int BLOCK_M = 64, BLOCK_N = 64, threads = 128, key_steps = BLOCK_N / 16;
  static constexpr int k_lines = HEAD_QK / 8 * parts<P>, v_lines = BLOCK_N / 8 * parts<P>;
  static constexpr int stage_units = k_lines * BLOCK_N + v_lines * HEAD_V;
  static constexpr bool prefetches = 2 * stage_units * 16 < 99 << 10;  // what every GPU from sm_80 has
  using Stages = Pipeline<1 + prefetches, stage_units, threads>;
  static constexpr int shared_bytes = Stages::bytes;
  // As few as do without spills.
  static constexpr int registers = maximum(HEAD_QK / 4 * parts<P> + HEAD_V / 2 + (is_scaled<P> ? 96 : 72), 96);
  static constexpr int blocks_per_sm = maximum(65536 / threads / registers, 2);

  static unsigned blocks(int64_t groups, int64_t rows) { return blocks_for(groups * ceil_div(rows, BLOCK_M), 1); }

  // prologue(group, row, 0, quad) gives four values of a query. reach(group, row / BLOCK_M) says how
  // many keys those rows may weigh. score(group, row, key / KEY_WIDTH, products) gives KEY_WIDTH
  // scores. These may be called again, so they must only read.
  // epilogue(group, row, column / WIDTH, results) takes WIDTH results, each of them once.
  template <int KEY_WIDTH, int WIDTH, class Prologue, class Reach, class Score, class Epilogue>
  __device__ __forceinline__ static void run(int64_t rows, int64_t keys, int columns, const void* packed_k,
                                             const void* packed_v, Prologue prologue, Reach reach, Score score,
                                             Epilogue epilogue) {
    // ---- This block's tile ----
    // Last rows first: under a causal mask they have the most to do.
    const unsigned m_tiles = ceil_div(rows, BLOCK_M), group = blockIdx.x / m_tiles;
    const unsigned m_tile = m_tiles - 1 - blockIdx.x % m_tiles;
    const int64_t first_row = int64_t(m_tile) * BLOCK_M + own_row();
    const int64_t own_rows[2] = {minimum(first_row, rows - 1), minimum(first_row + 8, rows - 1)};
    wait_for_inputs();
    const int n_tiles = ceil_div(reach(group, m_tile), BLOCK_N);
    const auto query = [&](int row, int quad) { return prologue(group, own_rows[row], 0, quad); };
    // Turns four products, from `key` on, into scores. Keys past the last weigh nothing.
    const auto to_scores = [&](int row, int key, Vec<float, 4>& four) {
#pragma unroll
      for (int start = 0; start < 4; start += KEY_WIDTH) {
        const bool exists = keys % BLOCK_N == 0 || key + start < keys;
        Vec<float, KEY_WIDTH> some;
#pragma unroll
        for (int i = 0; i < KEY_WIDTH; ++i) some[i] = four[start + i];
        some = score(group, own_rows[row], exists ? unsigned(key + start) / KEY_WIDTH : 0, some);
#pragma unroll
        for (int i = 0; i < KEY_WIDTH; ++i) four[start + i] = exists ? some[i] : no_weight;
      }
    };

    // ---- Loads: K and V into the pipeline, and Q into registers for good ----
    const Packed<P> k(packed_k, group, keys, HEAD_QK), v(packed_v, group, HEAD_V, keys);
    const Stages pipeline;
    const auto load_kv = [&](int n_tile) {
      if (n_tile < n_tiles) {
        pipeline.expect(n_tile, k_lines * k.tile_width(n_tile * BLOCK_N, BLOCK_N) + v_lines * HEAD_V);
        k.template load_tile<BLOCK_N, HEAD_QK>(pipeline, n_tile, 0, n_tile * BLOCK_N, 0);
        v.template load_tile<HEAD_V, BLOCK_N>(pipeline, n_tile, k_lines * BLOCK_N, 0, n_tile * BLOCK_N);
      }
      pipeline.commit();
    };
    if (prefetches) load_kv(0);

    FragmentA<P, HEAD_QK / 16> q;
    float q_inverses[2];
    Range q_ranges[2];
    {
      Vec<float, 4> values[2][HEAD_QK / 16];
#pragma unroll
      for (int i = 0; i < HEAD_QK / 8; ++i) values[i % 2][i / 2] = query(i % 2, i / 2 * 4 + own_quad());
      convert_rows(values, q, q_ranges, q_inverses);
    }
    const bool q_out_of_range = is_out_of_range<P>(q_ranges, q_inverses);
    const auto q_bound = [&](int row) { return RowBound::of<P>(q_ranges[row], q_inverses[row]); };
    const bool v_has_small = largest_of(v.small_counts().template lane_share<HEAD_V>(0)) > 0;

    // ---- Main loop ----
    Accumulator<HEAD_V> acc = {};
    Softmax softmax[2];
    Range weight_ranges[2];
    float inverses[2] = {1, 1};  // of the weights' scales
#pragma unroll 1
    for (int n_tile = 0; n_tile < n_tiles; ++n_tile) {
      const int first_key = n_tile * BLOCK_N;
      if (!prefetches) block_barrier(), load_kv(n_tile);
      Vec<float, 4> k_inverses[key_steps];  // loaded now, so that they arrive during the MMA
      const auto load_inverses = [&](PerColumn from) {
#pragma unroll
        for (int step = 0; step < key_steps; ++step)
          k_inverses[step] = from.quad(first_key + step * 16 + own_quad() * 4);
      };
      if constexpr (is_scaled<P>) load_inverses(k.inverses());
      const auto k_losses = k.losses().template lane_share<BLOCK_N>(first_key);
      q.redefine(uintptr_t(packed_k) % 2);
      pipeline.template wait_copies<0>();
      block_barrier();
      if (prefetches) load_kv(n_tile + 1);
      const uint4* k_tile = pipeline.wait_full(n_tile);
      const uint4* v_tile = k_tile + k_lines * BLOCK_N;

      // S = score(Q K')
      Accumulator<BLOCK_N> products = {};
      mma<BLOCK_N>(products, q, k_tile, false);
      Unscale unscale = {{q_inverses[0], q_inverses[1]}, k.inverses()};
      const float k_loss = largest_of(k_losses);
      if (repair_underflow(products, unscale, q_out_of_range, k_loss, q_bound, query, k, first_key, HEAD_QK))
        load_inverses(unscale.columns);
      Vec<float, 4> scores[2][key_steps];
#pragma unroll
      for (int i = 0; i < 2 * key_steps; ++i) {
        const int row = i % 2, step = i / 2;
#pragma unroll
        for (int j = 0; j < 4; ++j)
          scores[row][step][j] =
              is_scaled<P> ? products(row, step, j) * unscale.rows[row] * k_inverses[step][j] : products(row, step, j);
        to_scores(row, first_key + step * 16 + own_quad() * 4, scores[row][step]);
      }

      // O = O * decay + weights(S) V
      FragmentA<P, key_steps> weights;
      float decays[2] = {1, 1};
      if constexpr (W == Weights::scores) {
        convert_rows(scores, weights, weight_ranges, inverses);
      } else {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          decays[row] = softmax[row].template advance<weight_exponent>(scores[row]);
          if constexpr (is_scaled<P>) inverses[row] = Scale::of(1).inverse_for_a();
#pragma unroll
          for (int step = 0; step < key_steps; ++step) weights.set(row, step, scores[row][step], 1);
        }
      }
      if constexpr (is_scaled<P>) {
        accumulate_scaled<0>(acc, weights, v_tile, inverses, decays);
      } else {
#pragma unroll
        for (int i = 0; i < HEAD_V / 2; ++i) acc.values[i] *= decays[acc.row_of(i)];
        mma<HEAD_V>(acc, weights, v_tile, true);
      }
    }

    // ---- Epilogue ----
    Unscale unscale = {{1, 1}, v.inverses()};
    float totals[2] = {1, 1};
#pragma unroll
    for (int row = 0; row < 2 && W != Weights::scores; ++row)
      totals[row] = over_row(softmax[row].total, Sum()) / (1 << weight_exponent);
    if constexpr (is_scaled<P>) {
      const int reached = minimum(n_tiles * BLOCK_N, keys);
      const auto in_doubt = [&](int row) {
        return is_output_in_doubt(acc, row, weight_ranges[row], inverses[row], totals[row], v, reached);
      };
      const bool weights_out_of_range = W == Weights::scores && is_out_of_range<P>(weight_ranges, inverses);
      if (__any_sync(~0u, v_has_small | weights_out_of_range) && __any_sync(~0u, in_doubt(0) | in_doubt(1))) {
        acc = recomputed(reached, query, to_scores, k, v);
        unscale.columns = v.ones(), totals[0] = totals[0] != 0, totals[1] = totals[1] != 0;
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      unscale.rows[row] = W == Weights::safe_softmax && totals[row] == 0 ? 0 : 1 / totals[row];
      if (first_row + row * 8 < rows)
        finish_row<WIDTH>(acc, row, unscale, 0, columns, [&](int column, auto results) {
          epilogue(group, own_rows[row], column, results);
        });
    }
  }

 private:
  static constexpr float no_weight = W == Weights::scores ? 0 : -INFINITY;
  static constexpr int weight_exponent = is_scaled<P> ? 14 : 0;  // of Scale::of(1).factor()

  // A thread's share of one row's online softmax.
  struct Softmax {
    float largest = -INFINITY, total = 0;

    // Turns scores into exp(score - largest) * 2^EXPONENT, and gives what earlier ones now count for.
    template <int EXPONENT = 0, int COUNT>
    __device__ float advance(Vec<float, 4> (&scores)[COUNT]) {
      float highest = largest, sum = 0;
#pragma unroll
      for (int i = 0; i < 4 * COUNT; ++i) highest = fmaxf(highest, scores[i / 4][i % 4]);
      highest = over_row(highest, MaxNumber());
      const float base = highest == -INFINITY ? 0 : highest, decay = fast_exp(largest - base, 0);
#pragma unroll
      for (int i = 0; i < 4 * COUNT; ++i) sum += scores[i / 4][i % 4] = fast_exp(scores[i / 4][i % 4] - base, EXPONENT);
      largest = highest, total = total * decay + sum;
      return decay;
    }

    // exp(x) * 2^exponent in two instructions, with subnormal results flushed to zero.
    __device__ static float fast_exp(float x, int exponent) { return exp2_approx(fmaf(x, 1.44269504f, exponent)); }
  };

  // acc = acc * decay + weights * V * inverse, at most 64 columns at a time to spare registers.
  template <int FIRST>
  __device__ __forceinline__ static void accumulate_scaled(Accumulator<HEAD_V>& acc, FragmentA<P, key_steps>& weights,
                                                           const uint4* v_tile, const float (&inverses)[2],
                                                           const float (&decays)[2]) {
    constexpr int width = minimum(HEAD_V - FIRST, 64);
    Accumulator<width> partial = {};
    mma<HEAD_V>(partial, weights, v_tile + place_in_b<P>(HEAD_V, FIRST, 0), false);
#pragma unroll
    for (int i = 0; i < width / 2; ++i) {
      float& value = acc.values[FIRST / 2 + i];
      value = value * decays[acc.row_of(i)] + partial.values[i] * inverses[acc.row_of(i)];
    }
    if constexpr (FIRST + width < HEAD_V) accumulate_scaled<FIRST + width>(acc, weights, v_tile, inverses, decays);
  }

  // Whether underflow in the weights or in V may have spoilt a row: step 2 of underflow.cuh.
  __device__ __forceinline__ static bool is_output_in_doubt(Accumulator<HEAD_V>& acc, int row, const Range& weights,
                                                            float inverse, float total, const Packed<P>& v, int keys) {
    const RowBound bound = W == Weights::scores ? RowBound::of<P>(weights, inverse) : RowBound();
    bool in_doubt = false;
#pragma unroll
    for (int step = 0; step < HEAD_V / 16; ++step) {
      const Vec<float, 4> four =
          (W == Weights::scores ? v.losses() : v.small_counts()).quad(step * 16 + own_quad() * 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (W == Weights::scores) in_doubt |= !bound.is_safe<P>(acc(row, step, i), keys, four[i]);
        else in_doubt |= !is_safe_after_softmax(acc(row, step, i), total, four[i]);
      }
    }
    return in_doubt;
  }

  // A softmax's tail always underflows, so a bound like a GEMM's would doubt rows all the time. But its
  // largest weight is 1, so sum |weight * value| can be small only where most of the weight is on
  // values that are small in their column. Otherwise the tail loses at most 2^-39 of each of its values,
  // which reaches 1e-4 only if those add up to 5e7 times the result.
  __device__ static bool is_safe_after_softmax(float result, float total, float small_count) {
    const float safe_from = 2 * (underflow_threshold<P> + small_count * (underflow_error / underflow_tolerance<P>));
    return !(total > 0 && total < 2 * small_count && fabsf(result) < safe_from);
  }

  // The warp's rows again, 16 keys at a time, by MMAs that have float32's range. The scores are not those
  // of the main loop to the last bit, so this has a softmax of its own.
  template <class Query, class ToScores>
  __device__ __forceinline__ static Accumulator<HEAD_V> recomputed(int keys, Query query, ToScores to_scores,
                                                                   const Packed<P>& k, const Packed<P>& v) {
    Quad blocks[HEAD_V / 8] = {};  // in local memory, which keeps the loops rolled
    Softmax softmax[2];
#pragma unroll 1
    for (int first_key = 0; first_key < keys; first_key += 16) {
      Quad products[2] = {}, weights[2];
#pragma unroll 1
      for (int quad = own_quad(); quad < HEAD_QK / 4; quad += 4) {
        const Quad q0 = query(0, quad), q1 = query(1, quad);
        const Quad keys0 = k.exact(first_key + operand_column(0), quad);
        const Quad keys1 = k.exact(first_key + operand_column(1), quad);
        mma_3xtf32(products[0], q0, q1, keys0), mma_3xtf32(products[1], q0, q1, keys1);
      }
      float decays[2] = {1, 1};
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        Quad scores[1] =
            {{{products[0][2 * row], products[0][2 * row + 1], products[1][2 * row], products[1][2 * row + 1]}}};
        to_scores(row, first_key + own_quad() * 4, scores[0]);
        float share = 1;
        if constexpr (W != Weights::scores) {  // normalised as it goes, since sums of large values may overflow
          const float earlier = over_row(softmax[row].total, Sum()), decay = softmax[row].advance(scores);
          const float total = over_row(softmax[row].total, Sum());
          share = total == 0 ? 0 : 1 / total, decays[row] = earlier * decay * share;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[row][i] = scores[0][i] * share;
      }
#pragma unroll 1
      for (int block = 0; block < HEAD_V / 8; ++block) {
#pragma unroll
        for (int i = 0; i < 4; ++i) blocks[block][i] *= decays[i / 2];
        mma_3xtf32(blocks[block], weights[0], weights[1], v.exact(operand_column(block), first_key / 4 + own_quad()));
      }
    }
    Accumulator<HEAD_V> results;
    memcpy(&results, blocks, sizeof results);
    return results;
  }
};

}  // namespace stitch
