// How TmaAttention gets its operands and multiplies them: by TMA and wgmma on Hopper.
//
// On other GPUs from sm_80 on, mma.sync reads them straight from global memory, behind the same interface.
// That keeps a program running when it is moved. Stitch the model again there for speed.
#pragma once

#include "../arch/fragments.cuh"
#include "../arch/ring.cuh"
#include "heads.cuh"

namespace stitch {

template <class T, int QK_DIM, int V_DIM, int BLOCK_M, int BLOCK_N>
class AttentionPipeline {
  // A tile lies in shared memory as boxes of 64 columns, with zeros past the head's end.
  static constexpr int kQkBoxes = (QK_DIM + 63) / 64, kVBoxes = (V_DIM + 63) / 64, kQStages = kQkBoxes > 2 ? 1 : 2, kBarrierBytes = 256;
  static constexpr int kQBytes = kQkBoxes * BLOCK_M * 128, kKBytes = kQkBoxes * BLOCK_N * 128, kVBytes = kVBoxes * BLOCK_N * 128;
  static constexpr int kNumStages = minimum((((BLOCK_M == 64 ? 113 : 227) << 10) - kQStages * kQBytes - kBarrierBytes) / (kKBytes + kVBytes), 4);
  static constexpr int kTileBytes = kQStages * kQBytes + kNumStages * (kKBytes + kVBytes);
  static_assert(kNumStages >= 2, "the tiles are too large for shared memory");

 public:
  static constexpr int kSharedBytes = kTileBytes + kBarrierBytes, kNumMathWarps = BLOCK_M / 16;
  using Scores = float[BLOCK_N / 2];
  using Weights = uint32_t[BLOCK_N / 16][4];
  using Output = float[kVBoxes * 32];

#ifdef STITCH_SM90
  // The whole block must call it.
  __device__ AttentionPipeline(const AttentionOperands<T>& operands, int warp, uint32_t base = sm90::shared_base())
      : operands_(operands), warpgroup_(warp / 4), turns_(base + kTileBytes, warpgroup_),
        q_(base, base + kTileBytes + 32), k_(base + kQStages * kQBytes, base + kTileBytes + 64),
        v_(base + kQStages * kQBytes + kNumStages * kKBytes, base + kTileBytes + 128) {
    if (warp == 0) {
      q_.init(kNumMathWarps), k_.init(kNumMathWarps), v_.init(kNumMathWarps), turns_.init();
      sm90::mbarrier_init_fence();
    }
    if (threadIdx.x == 32) sm90::tma_prefetch(operands.q.map), sm90::tma_prefetch(operands.k.map), sm90::tma_prefetch(operands.v.map);
    __syncthreads();
  }

  // The load warpgroup hands most of its registers to the math warpgroups.
  __device__ static void become_loader() {
    if constexpr (BLOCK_M > 64) sm90::release_registers<BLOCK_M == 128 ? 40 : 32>();
  }
  __device__ static void become_math() {
    if constexpr (BLOCK_M > 64) sm90::claim_registers<BLOCK_M == 128 ? 232 : BLOCK_M == 192 ? 160 : 112>();
  }

  __device__ __forceinline__ void load(int group, int first_row, int key_tiles) {
    const auto load_tile = [](auto& ring, const Heads<T>& from, const Vec<int, 4>& at, int row, int rows, int boxes) {
      ring.acquire();
      for (int box = 0; box < boxes; ++box)
        sm90::tma_load(ring.stage() + box * rows * 128, from.map, {box * 64, row, at[0], at[1], at[2]}, ring.full_barrier());
      ring.advance();
    };
    load_tile(q_, operands_.q, operands_.q.find(group), first_row, BLOCK_M, kQkBoxes);
    const Vec<int, 4> k_at = operands_.k.find(group), v_at = operands_.v.find(group);
#pragma unroll 1
    for (int tile = 0; tile < key_tiles; ++tile) {
      load_tile(k_, operands_.k, k_at, tile * BLOCK_N, BLOCK_N, kQkBoxes);
      load_tile(v_, operands_.v, v_at, tile * BLOCK_N, BLOCK_N, kVBoxes);
    }
  }

  __device__ void begin_queries(int, int) { q_.wait_full(); }
  __device__ void end_queries() { q_.release(), q_.advance(); }

  // Warpgroups start their wgmmas in turn (ping-pong), so that one's softmax runs under another's GEMMs.
  // On an H200 that gained up to 13% with heads of 64, and nothing with heads of 128.
  __device__ void take_turn() { k_.wait_full(), turns_.take(); }
  __device__ void pass_turn() { turns_.pass(); }

  // scores = Q K', for the next tile of keys, once it is this warpgroup's turn.
  __device__ __forceinline__ void start_scores(Scores& scores) {
    const uint64_t q = sm90::describe(q_.stage() + warpgroup_ * 64 * 128), k = sm90::describe(k_.stage());
    sm90::wgmma_fence();
#pragma unroll
    for (int step = 0; step < QK_DIM / 16; ++step)
      sm90::wgmma<T>(scores, sm90::advanced(q, step / 4 * BLOCK_M * 128 + step % 4 * 32),
                     sm90::advanced(k, step / 4 * BLOCK_N * 128 + step % 4 * 32), step > 0);
    sm90::wgmma_commit();
  }

  // output += weights V, for the next tile of values.
  __device__ __forceinline__ void start_output(Output& output, Weights& weights) {
    v_.wait_full();
    const uint64_t v = sm90::describe(v_.stage(), BLOCK_N * 128);
    sm90::pin(output);
#pragma unroll
    for (auto& step : weights) sm90::pin(step);
    sm90::wgmma_fence();
#pragma unroll
    for (int step = 0; step < BLOCK_N / 16; ++step) sm90::wgmma<T>(output, weights[step], sm90::advanced(v, step * 16 * 128));
    sm90::wgmma_commit();
  }

  // `kLater` is 1 if an output was started after the scores.
  template <int kLater>
  __device__ __forceinline__ void finish_scores(Scores& scores) {
    sm90::wgmma_wait<kLater>();
    sm90::pin(scores);
    k_.release(), k_.advance();
  }

  // ptxas moves this wait ahead of the softmax's exponentials. Holding it back was 3% slower.
  __device__ __forceinline__ void finish_output(Output& output) {
    sm90::wgmma_wait<0>();
    sm90::pin(output);
    v_.release(), v_.advance();
  }

 private:
  const AttentionOperands<T>& operands_;
  int warpgroup_;
  sm90::Turns<BLOCK_M / 64> turns_;
  sm90::Ring<kQStages, kQBytes> q_;
  sm90::Ring<kNumStages, kKBytes> k_;
  sm90::Ring<kNumStages, kVBytes> v_;
#else
  __device__ AttentionPipeline(const AttentionOperands<T>& operands, int) : operands_(operands) {}

  __device__ static void become_loader() {}
  __device__ static void become_math() {}
  __device__ void load(int, int, int) {}
  __device__ void end_queries() {}
  __device__ void take_turn() {}
  __device__ void pass_turn() {}
  template <int> __device__ void finish_scores(Scores&) { next_key_ += BLOCK_N; }
  __device__ void finish_output(Output&) { next_value_ += BLOCK_N; }

  __device__ void begin_queries(int group, int first_row) {
    q_ = operands_.q.matrix(group), k_ = operands_.k.matrix(group), v_ = operands_.v.matrix(group);
    row_ = first_row, next_key_ = next_value_ = 0;
  }

  __device__ __forceinline__ void start_scores(Scores& scores) {
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll 1
    for (int column = threadIdx.x % 4 * 2; column < QK_DIM; column += 16) {
      uint32_t q[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) q[i] = read<uint32_t>(operands_.q, q_, row_ + i % 2 * 8, column + i / 2 * 8);
#pragma unroll
      for (int j = 0; j < BLOCK_N / 8; ++j) {
        const int key = next_key_ + 8 * j + threadIdx.x % 32 / 4;
        mma_m16n8k16<T>(scores + 4 * j, q, read<uint32_t>(operands_.k, k_, key, column), read<uint32_t>(operands_.k, k_, key, column + 8));
      }
    }
  }

  __device__ __forceinline__ void start_output(Output& output, Weights& weights) {
#pragma unroll 1
    for (int step = 0; step < BLOCK_N / 16; ++step) {
      const int key = next_value_ + 16 * step + threadIdx.x % 4 * 2;
#pragma unroll
      for (int j = 0; j < V_DIM / 8; ++j) {
        const auto value = [&](int later) -> uint32_t { return read<uint16_t>(operands_.v, v_, key + later, 8 * j + threadIdx.x % 32 / 4); };
        mma_m16n8k16<T>(output + 4 * j, weights[0], value(0) | value(1) << 16, value(8) | value(9) << 16);
      }
#pragma unroll
      for (int i = 4; i < BLOCK_N / 4; ++i) weights[i / 4 - 1][i % 4] = weights[i / 4][i % 4];  // registers cannot be indexed
    }
  }

 private:
  template <class Bits>
  __device__ static Bits read(const Heads<T>& of, const T* matrix, int row, int column) {
    return row < of.rows && column < of.columns ? *reinterpret_cast<const Bits*>(matrix + row * of.row_stride + column) : 0;
  }

  const AttentionOperands<T>& operands_;
  const T *q_, *k_, *v_;
  int row_, next_key_, next_value_;
#endif
};

}  // namespace stitch
