// softmax(score(Q K')) V in float16 or bfloat16, for so few queries and keys that its time is all latency.
//
// A block takes 16 queries of one group, and each of its warps 32 keys. All operands go straight into registers, in
// one round trip to L2, and the warps' softmaxes merge in shared memory.
#pragma once

#include "attention.cuh"
#include "heads.cuh"
#include "split_softmax.cuh"

namespace stitch {

template <class T, Weights W, int QK_DIM, int V_DIM, int KEYS>
class ShortAttention {
  static constexpr int kRows = 16, kKeys = 32, kWarps = (KEYS + kKeys - 1) / kKeys;
  // Four lanes read 32 columns of a query or a key together, and eight lanes 64 columns of a value.
  static constexpr int kKeyParts = (QK_DIM + 31) / 32, kValueParts = (V_DIM + 63) / 64;
  using Split = SplitSoftmax<V_DIM>;
  using Partial = typename Split::Partial;
  static_assert(W != Weights::scores, "the weights are a softmax");

 public:
  struct Operands { Heads<T> q, k, v; };
  static constexpr int threads = 32 * kWarps, blocks_per_sm = 1;

  // Launches kernel(operands, arguments...).
  template <class... Parameters, class... Arguments>
  static void launch(void (*kernel)(Operands, Parameters...), cudaStream_t stream, bool are_weights_settled, Heads<T> q,
                     Heads<T> k, Heads<T> v, Arguments... arguments) {
    require_matching(q, k, v);
    if (q.columns > QK_DIM || v.columns > V_DIM || k.rows != KEYS) fail("the heads do not fit the attention's tiles");
    const unsigned grid = unsigned(q.groups()) * ((q.rows + kRows - 1) / kRows);
    const int shared_bytes = sizeof(Partial[kRows][kWarps]);
    if (grid) launch_early(kernel, {grid, threads, shared_bytes, stream, are_weights_settled}, Operands{q, k, v}, arguments...);
  }

  // `score` and `epilogue` are those of TmaAttention.
  template <int KEY_WIDTH, class Score, class Epilogue>
  __device__ __forceinline__ static void run(const Operands& operands, Score score, Epilogue epilogue) {
    launch_dependents();  // this kernel is too short to hide the next one's start, so the one before must
    auto& partials = *reinterpret_cast<Partial(*)[kRows][kWarps]>(shared_memory());
    const int rows = operands.q.rows, tiles = (rows + kRows - 1) / kRows, warp = threadIdx.x / 32;
    const unsigned group = blockIdx.x / tiles;
    const int first_row = blockIdx.x % tiles * kRows, first_key = warp * kKeys;
    const Reader query(operands.q, group, first_row + lane_group(), 8 * own_quad(), rows);
    const Reader key(operands.k, group, first_key + lane_group(), 8 * own_quad(), KEYS);
    const Reader value(operands.v, group, first_key + 2 * own_quad(), 8 * lane_group(), KEYS);
    // Of every 8 keys, a lane has the scores of two neighbours. Four of those keys make a step of the second MMA.
    const auto own_key = [&](int i) { return first_key + i / 2 * 8 + own_quad() * 2 + i % 2; };
    const auto own_score = [&](int lower, int i, Vec<float, KEY_WIDTH> logits) {
      const unsigned row = minimum(first_row + 8 * lower + lane_group(), rows - 1);
      return score(group, row, minimum(own_key(i), KEYS - 1) / KEY_WIDTH, logits);
    };

    wait_for_inputs();
    Bytes16 q[kKeyParts][2], k[kKeyParts][4], v[kValueParts][2][4];
#pragma unroll
    for (int i = 0; i < 2 * kKeyParts; ++i) q[i / 2][i % 2] = query(i % 2 * 8, i / 2 * 32);
#pragma unroll
    for (int i = 0; i < 4 * kKeyParts; ++i) k[i / 4][i % 4] = key(i % 4 * 8, i / 4 * 32);
#pragma unroll
    for (int i = 0; i < 8 * kValueParts; ++i) v[i / 8][i / 4 % 2][i % 4] = value(i % 8 / 2 * 8 + i % 2, i / 8 * 64);
#ifdef __CUDA_ARCH__
    // Only the loads remain of this, so that a mask arrives with the operands.
#pragma unroll
    for (int i = 0; i < 16; ++i) asm volatile("" ::"f"(own_score(i / 8, i % 8 / KEY_WIDTH * KEY_WIDTH, {})[i % KEY_WIDTH]));
#endif

    Quad logits[4] = {};
#pragma unroll
    for (int step = 0; step < 2 * kKeyParts; ++step) {
      const auto own = [step](const Bytes16& bytes) { return quad<T>(bytes, step % 2); };
#pragma unroll
      for (int i = 0; i < 4; ++i) mma_quads<T>(logits[i], own(q[step / 2][0]), own(q[step / 2][1]), own(k[step / 2][i]));
    }

    QuadOf<T> weights[2][2];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = 8 * lower + lane_group();
      float scores[8], peak = Split::kLeast, total = 0;
#pragma unroll
      for (int i = 0; i < 8; i += KEY_WIDTH) {
        Vec<float, KEY_WIDTH> some;
#pragma unroll
        for (int j = 0; j < KEY_WIDTH; ++j) some[j] = logits[i / 2][2 * lower + (i + j) % 2];
        some = own_score(lower, i, some);
#pragma unroll
        for (int j = 0; j < KEY_WIDTH; ++j) {
          scores[i + j] = KEYS % kKeys == 0 || own_key(i) < KEYS ? some[j] : -INFINITY;
          peak = fmaxf(peak, scores[i + j]);  // a NaN still reaches its weight
        }
      }
      peak = ThreadGroup<4>::reduce(peak, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        Quad some;
#pragma unroll
        for (int j = 0; j < 4; ++j) total += some[j] = Split::weight(scores[4 * step + j], peak);
        weights[step][lower] = pack_quad<T>(some);
      }
      total = ThreadGroup<4>::reduce(total, Sum());
      if (own_quad() == 0) partials[row][warp].peak = peak, partials[row][warp].total = total;
    }

    // MMA j takes the j-th of each lane's 8 columns, so a lane ends with two runs of 8 neighbours in each row.
#pragma unroll
    for (int part = 0; part < kValueParts; ++part) {
      Quad acc[8] = {};
#pragma unroll
      for (int i = 0; i < 16; ++i) mma_quads<T>(acc[i % 8], weights[i / 8][0], weights[i / 8][1], column_quad<T>(v[part][i / 8], i % 8));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int lane = i / 2, j = i % 2 * 4, col4 = 16 * part + 4 * own_quad() + i % 4;
        if (V_DIM % 64 == 0 || col4 < V_DIM / 4)
          partials[i / 4 * 8 + lane_group()][warp].sums[col4] = {{acc[j][lane], acc[j + 1][lane], acc[j + 2][lane], acc[j + 3][lane]}};
      }
    }
    __syncthreads();

    for (unsigned i = threadIdx.x; i < kRows * V_DIM / 8; i += threads) {
      const int row = i / (V_DIM / 8), col8 = i % (V_DIM / 8);
      if (first_row + row >= rows || 8 * col8 >= operands.v.columns) continue;
      Vec<float, 8> results;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto merged = Split::template merge<kWarps>(partials[row], 2 * col8 + half);
        const float normaliser = W == Weights::safe_softmax && merged.total == 0 ? 0 : __fdividef(1, merged.total);
#pragma unroll
        for (int j = 0; j < 4; ++j) results[4 * half + j] = merged.sums[j] * normaliser;
      }
      epilogue(group, unsigned(first_row + row), col8, results);
    }
  }

 private:
  // Reads at distances from a lane's own place, which is worked out ahead of the wait. Past the ends are zeros.
  struct Reader {
    const T* own;
    int64_t row_stride;
    int rows, columns;

    __device__ Reader(const Heads<T>& of, unsigned group, int row, int column, int all_rows)
        : own(of.matrix(group) + row * of.row_stride + column), row_stride(of.row_stride), rows(all_rows - row),
          columns(of.columns - column) {
#ifdef __CUDA_ARCH__
      asm volatile("" : "+l"(own));
#endif
    }

    __device__ Bytes16 operator()(int row, int column) const {
      return load_streaming(own + row * row_stride + column, row < rows && column < columns);
    }
  };
};

}  // namespace stitch
