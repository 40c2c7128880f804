// softmax(score(Q K')) V in float16 or bfloat16, on Q, K and V as they lie: a persistent, warp-specialised
// kernel for Hopper, on the plan of FlashAttention-3.
//
//   load warpgroup    TMA copies a tile of queries, and then its keys and values tile by tile
//   math warpgroups   64 queries each; the softmax of one tile runs under the output GEMM of the tile before
//
// On an H200 it reaches 600 to 640 TFLOP/s with causal heads of 128 (cuDNN: 535), and 465 with 1,500 keys and
// heads of 64 (cuDNN: 330). Each tile of queries also costs about 2 us, which is half the time with 256 keys.
#pragma once

#include "../gemm/activations.cuh"
#include "attention.cuh"
#include "tma_pipeline.cuh"

namespace stitch {

// Whether a mask lets some tiles of queries skip some tiles of keys. With none, `keys_seen` gives the number of keys.
enum class Mask { none, skips_tiles };

template <class T, Weights W, int QK_DIM, int V_DIM, int BLOCK_M, int BLOCK_N, Mask kMask = Mask::none>
class TmaAttention {
  using Pipeline = AttentionPipeline<T, QK_DIM, V_DIM, BLOCK_M, BLOCK_N>;

  static_assert(W != Weights::scores, "the weights are a softmax");
  static_assert(QK_DIM % 16 == 0 && V_DIM % 16 == 0 && QK_DIM <= 256 && V_DIM <= 256, "heads are padded to whole MMAs");
  static_assert(BLOCK_M == 128 || (V_DIM <= 64 && (BLOCK_M == 64 || BLOCK_M == 192 || (BLOCK_M == 256 && BLOCK_N == 64))),
                "two math warpgroups, or from one to four if their registers fit");
  static_assert(BLOCK_N == 64 || (BLOCK_N == 128 && V_DIM <= 128), "one wgmma spans a tile of keys, and the registers hold it");

 public:
  using Operands = AttentionOperands<T>;
  static constexpr int threads = BLOCK_M == 64 ? 160 : 2 * BLOCK_M + 128, blocks_per_sm = BLOCK_M == 64 ? 2 : 1;

  // Launches kernel(operands, arguments...), with no more blocks than run at once.
  template <class... Parameters, class... Arguments>
  static void launch(void (*kernel)(Operands, Parameters...), cudaStream_t stream, Heads<T> q, Heads<T> k, Heads<T> v,
                     Arguments... arguments) {
    require_matching(q, k, v);
    if (q.columns > QK_DIM || v.columns > V_DIM || v.columns < 32 * (kVectors - 1)) fail("the heads do not fit the attention's tiles");
    const unsigned tiles = (q.rows + BLOCK_M - 1) / BLOCK_M, groups = q.groups();
    if (tiles * groups == 0) return;

    const Gpu gpu = Gpu::current();
    if (gpu.is_hopper) q.make_map(BLOCK_M), k.make_map(BLOCK_N), v.make_map(BLOCK_N);
    const unsigned most_blocks = gpu.sm_count * blocks_per_sm;
    const bool is_paired = kMask == Mask::skips_tiles && tiles * groups > most_blocks;
    const unsigned per_group = is_paired ? (tiles + 1) / 2 : tiles, grid = minimum(per_group * groups, most_blocks);
    const Operands operands{q, k, v, tiles, per_group, per_group * groups, is_paired};
    launch_early(kernel, {grid, threads, gpu.is_hopper ? Pipeline::kSharedBytes : 0, stream}, operands, arguments...);
  }

  // score(group, row, key / KEY_WIDTH, logits) gives KEY_WIDTH scores. For each 64 rows of a group,
  // keys_seen(group, row / 64) says how many keys they may weigh, and plain_keys(group, row / 64) for how many
  // of those the score is just `scale` (a positive float, or a function that gives one) times the logit, so that `score` is not called.
  // epilogue(group, row, column / 8, results) takes 8 results, each of them once.
  template <int KEY_WIDTH, class Scale, class KeysSeen, class PlainKeys, class Score, class Epilogue>
  __device__ __forceinline__ static void run(const Operands& operands, Scale given_scale, KeysSeen keys_seen,
                                             PlainKeys plain_keys, Score score, Epilogue epilogue) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), rows = operands.q.rows, keys = operands.k.rows;
    const auto row_tile = [&](int tile, int warpgroup) { return minimum(tile * (BLOCK_M / 64) + warpgroup, (rows - 1) / 64); };
    const auto count_key_tiles = [&](int group, int tile) {
      int seen = 1;
#pragma unroll
      for (int i = 0; i < BLOCK_M / 64; ++i) seen = maximum(seen, int(keys_seen(group, row_tile(tile, i))));
      return (minimum(seen, keys) + BLOCK_N - 1) / BLOCK_N;
    };

    Pipeline pipeline(operands, warp);
    wait_for_inputs();
    launch_dependents();
    if (warp >= Pipeline::kNumMathWarps) {
      pipeline.become_loader();
      if (threadIdx.x == 32 * Pipeline::kNumMathWarps)
        operands.for_own_tiles([&](int group, int tile) { pipeline.load(group, tile * BLOCK_M, count_key_tiles(group, tile)); });
    } else {
      pipeline.become_math();
      const float scale = value_of(given_scale);
      operands.for_own_tiles([&](int group, int tile) {
        // Of every 8 columns, a thread has two neighbours, in this row and in the one 8 below.
        const int row = tile * BLOCK_M + 16 * warp + threadIdx.x % 32 / 4;
        const int key_tiles = __shfl_sync(~0u, count_key_tiles(group, tile), 0);
        const int own_rows = row_tile(tile, warp / 4);
        const unsigned seen = keys_seen(group, own_rows);  // often a constant, which makes tests of the last key free
        const KeyCounts counts{unsigned(plain_keys(group, own_rows)), seen, kMask == Mask::none ? seen : unsigned(keys)};
        typename Pipeline::Scores scores;
        typename Pipeline::Weights weights;
        typename Pipeline::Output output = {};
        Softmax softmax;
        const auto own_score = [&](int lower, int key, auto logits) {
          return score(unsigned(group), unsigned(minimum(row + 8 * lower, rows - 1)), key, logits);
        };
        // Returns the factor that the scores still lack.
        const auto finish_score = [&](int key_tile) {
          if (counts.is_plain(key_tile * BLOCK_N, BLOCK_N)) return scale;
          apply_score<KEY_WIDTH>(scores, key_tile * BLOCK_N, counts, scale, own_score);
          return 1.0f;
        };

        pipeline.begin_queries(group, row);
        pipeline.take_turn();
        pipeline.start_scores(scores);
        pipeline.pass_turn();
        pipeline.template finish_scores<0>(scores);
        softmax.advance(scores, finish_score(0));
        round_weights(scores, weights);
#pragma unroll 1
        for (int key_tile = 1; key_tile < key_tiles; ++key_tile) {
          pipeline.take_turn();
          pipeline.start_scores(scores);
          pipeline.start_output(output, weights);
          pipeline.pass_turn();
          pipeline.template finish_scores<1>(scores);
          const float factor = finish_score(key_tile);
          pipeline.finish_output(output);
          if (softmax.try_unchanged(scores, factor, weights)) continue;
          softmax.advance(scores, factor);
          round_weights(scores, weights);
          scale_rows(output, softmax.decay);
        }
        pipeline.end_queries();
        pipeline.start_output(output, weights);
        const float normalisers[] = {softmax.normaliser(0), softmax.normaliser(1)};
        pipeline.finish_output(output);
        scale_rows(output, normalisers);
        Vec<float, 8> results[2][kVectors];
        gather_row(output, 0, results[0]), gather_row(output, 1, results[1]);
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          if (row + 8 * lower >= rows) break;
#pragma unroll
          for (int v = 0; v < kVectors; ++v) {
            const int vector = 4 * v + threadIdx.x % 4;
            if (v < kVectors - 1 || 8 * vector < operands.v.columns) epilogue(unsigned(group), unsigned(row + 8 * lower), vector, results[lower][v]);
          }
        }
      });
    }
  }

 private:
  template <class Function>
  __device__ static float value_of(Function function) { return function(); }
  __device__ static float value_of(float value) { return value; }

  // Which of a thread's two rows an accumulator's element is in.
  __device__ static constexpr int row_of(int i) { return i / 2 % 2; }

  // A thread's share of the online softmax of its two rows.
  struct Softmax {
    float largest[2] = {-INFINITY, -INFINITY}, total[2] = {}, decay[2];

    // Any offset near a row's largest score will do, so most tiles need neither their maximum nor a rescaling. This
    // rounds exp(scale * value - largest) into `weights`, and returns false if for any of the warp's rows that will not do.
    __device__ __forceinline__ bool try_unchanged(const typename Pipeline::Scores& values, float scale, typename Pipeline::Weights& weights) {
      constexpr float log2e = 1.44269504f, most = 4096;  // well within float16's range
      float sums[2][2];
#pragma unroll
      for (int i = 0; i < BLOCK_N / 2; i += 2) {
        float pair[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          pair[j] = exp2_approx(fmaf(values[i + j], scale * log2e, largest[row_of(i)] * -log2e));
          sums[row_of(i)][j] = i < 4 ? pair[j] : sums[row_of(i)][j] + pair[j];
        }
        weights[i / 8][i / 2 % 4] = pack_pair<T>(pair[0], pair[1]);
      }
      const float added[] = {sums[0][0] + sums[0][1], sums[1][0] + sums[1][1]};
      const bool will_do = added[0] + added[1] <= most && fmaxf(fabsf(largest[0]), fabsf(largest[1])) <= 256;
      if (__ballot_sync(~0u, !will_do)) return false;
      total[0] += added[0], total[1] += added[1];
      return true;
    }

    // Turns each value into exp(scale * value - largest), and sets what earlier ones now count for.
    __device__ __forceinline__ void advance(typename Pipeline::Scores& values, float scale) {
      constexpr float log2e = 1.44269504f;
      float highest[4] = {values[0], values[1], values[2], values[3]}, base[2];
#pragma unroll
      for (int i = 4; i < BLOCK_N / 2; ++i) highest[i % 4] = fmaxf(highest[i % 4], values[i]);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float most = fmaxf(highest[2 * row], highest[2 * row + 1]);
#pragma unroll
        for (int distance = 1; distance < 4; distance *= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, distance));
        most = fmaxf(largest[row], __fmul_rn(most, scale));
        base[row] = most == -INFINITY ? 0 : most;
        decay[row] = exp2_approx((largest[row] - base[row]) * log2e);
        largest[row] = most;
      }
      // One FMA gives the exponent, but errs by 2^-23 of the largest score. So large ones are subtracted first.
      if (fmaxf(fabsf(base[0]), fabsf(base[1])) > 256) {
#pragma unroll
        for (int i = 0; i < BLOCK_N / 2; ++i) values[i] = __fmul_rn(values[i], scale) - base[row_of(i)];
        scale = 1, base[0] = base[1] = 0;
      }
      float sums[4] = {total[0] * decay[0], 0, total[1] * decay[1], 0};
#pragma unroll
      for (int i = 0; i < BLOCK_N / 2; ++i)
        sums[i % 4] += values[i] = exp2_approx(fmaf(values[i], scale * log2e, base[row_of(i)] * -log2e));
      total[0] = sums[0] + sums[1], total[1] = sums[2] + sums[3];
    }

    __device__ float normaliser(int row) const {
      float sum = total[row];
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
      return W == Weights::safe_softmax && sum == 0 ? 0 : __fdividef(1, sum);
    }
  };

  struct KeyCounts {
    unsigned plain, seen, all;

    __device__ bool is_plain(unsigned first, unsigned count) const { return first + count - 1 < plain; }
  };

  // Keys past the last weigh nothing. A mask is read two bytes at a time, from 8 rows in each warp, which more
  // than doubles a tile's time. So `score` is called only for those runs of 32 keys that need it.
  template <int KEY_WIDTH, class Score>
  __device__ __forceinline__ static void apply_score(typename Pipeline::Scores& tile, unsigned first_key, KeyCounts counts,
                                                     float scale, Score score) {
#pragma unroll
    for (int run = 0; run < BLOCK_N / 32; ++run, first_key += 32) {
      float* values = tile + 16 * run;
      const auto key_of = [&](int i) { return first_key + threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2; };
      const bool is_hidden = kMask == Mask::skips_tiles && first_key >= counts.seen;
      if (is_hidden || counts.is_plain(first_key, 32)) {  // with a branch for each, ptxas copies every tile's scores
#pragma unroll
        for (int i = 0; i < 16; ++i) values[i] = is_hidden ? -INFINITY : values[i] * scale;
      } else {
#pragma unroll
        for (int i = 0; i < 16; i += KEY_WIDTH) {
          Vec<float, KEY_WIDTH> some;
#pragma unroll
          for (int j = 0; j < KEY_WIDTH; ++j) some[j] = values[i + j];
          some = score(row_of(i), minimum(key_of(i), counts.all - 1) / KEY_WIDTH, some);
#pragma unroll
          for (int j = 0; j < KEY_WIDTH; ++j) values[i + j] = key_of(i) < counts.all ? some[j] : -INFINITY;
        }
      }
    }
  }

  __device__ __forceinline__ static void round_weights(const typename Pipeline::Scores& values, typename Pipeline::Weights& weights) {
#pragma unroll
    for (int i = 0; i < BLOCK_N / 4; ++i) weights[i / 4][i % 4] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
  }

  __device__ __forceinline__ static void scale_rows(typename Pipeline::Output& output, const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < V_DIM / 2; ++i) output[i] *= factors[row_of(i)];
  }

  // The four lanes of a row trade their pairs, so that each has 8 neighbours out of every 32 and stores whole sectors.
  static constexpr int kVectors = (V_DIM + 31) / 32;
  __device__ __forceinline__ static void gather_row(const typename Pipeline::Output& output, int lower, Vec<float, 8> (&vectors)[kVectors]) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      Vec<float, 8>& results = vectors[v];
#pragma unroll
      for (int i = 0; i < 8; ++i) results[i] = output[v * 16 + i / 2 * 4 + lower * 2 + i % 2];
#pragma unroll
      for (int bit = 1; bit < 4; bit *= 2) {
        const bool is_upper = threadIdx.x & bit;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (i & 2 * bit) continue;
          const float kept[] = {results[i], results[i + 2 * bit]};
          const float received = __shfl_xor_sync(~0u, is_upper ? kept[0] : kept[1], bit);
          results[i] = is_upper ? received : kept[0], results[i + 2 * bit] = is_upper ? kept[1] : received;
        }
      }
    }
  }
};

}  // namespace stitch
