// epilogue(x weight' + bias) in float16 or bfloat16: a persistent, warp-specialised GEMM for Hopper.
//
//   load warp         TMA copies tiles of x and of the weights into a ring of stages
//   math warpgroups   wgmma, 64 rows each; then add the bias, round, and stage the tile in shared memory
//   epilogue warps    run the epilogue on the staged tile, under the next tile's main loop
//
// So the epilogue gets exactly what nn.Linear returns, 8 neighbouring columns at a time, and its own loads
// and stores are coalesced. All warps share the epilogue of a block's last tile, which nothing hides.
//
// Tried on an H100 and left out: multicast in clusters of two (at most 1% faster with the best tile, and
// 0.6 us slower to start), seven epilogue warps (up to 7% slower), and dependent launch (0.3 us faster).
#pragma once

#include "../arch/fragments.cuh"
#include "../arch/ring.cuh"
#include "activations.cuh"
#include "operands.cuh"
#ifndef STITCH_SM90
#include "portable.cuh"
#endif

namespace stitch {

template <class T, int BLOCK_M, int BLOCK_N, int kNumProjections = 1, Projections kKind = Projections::concatenated>
class TmaGemm {
  static constexpr int BLOCK_K = 64, kRowBytes = 2 * BLOCK_K;
  static constexpr bool kGated = kKind == Projections::gated;
  // A tile's BLOCK_N rows of weights are this many boxes, each from a projection of its own.
  static constexpr int kNumBoxes = kGated ? 2 : 1, kTileColumns = BLOCK_N / kNumBoxes;
  static constexpr int kNumMathWarps = BLOCK_M / 16, kNumEpilogueWarps = 3;
  // Rows of the staged tile are padded by 16 bytes, which keeps stmatrix free of bank conflicts.
  static constexpr int kStageBytes = (BLOCK_M + BLOCK_N) * kRowBytes, kStagingPitch = 2 * BLOCK_N + 16;
  static constexpr int kStagingBytes = BLOCK_M * kStagingPitch, kBarrierBytes = 256;
  static constexpr int kNumStages = minimum(((227 << 10) - kStagingBytes - kBarrierBytes) / kStageBytes, 8);
  static constexpr int kSharedBytes = kNumStages * kStageBytes + kStagingBytes + kBarrierBytes;

  static_assert(std::is_same_v<T, float16> || std::is_same_v<T, bfloat16>, "operands are 16-bit floats");
  static_assert(BLOCK_M % 64 == 0 && BLOCK_M <= 192, "one to three math warpgroups");
  static_assert(BLOCK_N % 64 == 0 && BLOCK_N <= 256, "one wgmma spans the tile");
  static_assert(kNumStages >= 3, "the tile is too large for shared memory");
  static_assert(!kGated || kNumProjections == 2, "a gated GEMM has two projections");

 public:
  using Operands = GemmOperands<T, kNumProjections>;
  static constexpr int threads = 32 * (kNumMathWarps + 1 + kNumEpilogueWarps), blocks_per_sm = 1;

  // Launches kernel(operands, arguments...), with at most one block for each SM.
  template <class... Parameters, class... Arguments>
  static void launch(void (*kernel)(Operands, Parameters...), cudaStream_t stream, const In<T>& x,
                     const Projection<T> (&projections)[kNumProjections], Arguments... arguments) {
    Operands operands{};
    operands.x = x;
    for (int i = 0; i < kNumProjections; ++i) {
      operands.projections[i] = projections[i];
      if (projections[i].weight.columns != operands.x.columns) fail("a GEMM's operands differ in K");
      if (kGated && projections[i].weight.rows != projections[0].weight.rows) fail("gated projections differ in N");
    }
    const int64_t tiles = TileOrder(operands).count();
    if (tiles == 0) return;
    if (tiles > INT32_MAX / 2) fail("a GEMM has too many tiles");

    const Gpu gpu = Gpu::current();
    if (!gpu.is_hopper) return kernel<<<gpu.sm_count, threads, 0, stream>>>(operands, arguments...);

    operands.x_map = operands.x.map(box_rows(operands));
    for (int i = 0; i < kNumProjections; ++i) operands.weight_maps[i] = projections[i].weight.map(kTileColumns);
    STITCH_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    kernel<<<unsigned(minimum(tiles, gpu.sm_count)), threads, kSharedBytes, stream>>>(operands, arguments...);
  }

  // Calls epilogue(row, column / 8, values) once for every 8 results, or with gated projections,
  // epilogue(row, column / 8, first, second). Only some warps call it, so it may hold no barrier.
  template <class Epilogue>
  __device__ __forceinline__ static void run(const Operands& operands, Epilogue epilogue) {
#ifdef STITCH_SM90
    const uint32_t base = sm90::shared_base(), barriers = base + kSharedBytes - kBarrierBytes;
    Stages stages(base, barriers);
    Staging staging(base + kNumStages * kStageBytes, barriers + 16 * kNumStages);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    if (threadIdx.x == 0) {
      stages.init(kNumMathWarps);
      staging.init(kNumEpilogueWarps, kNumMathWarps);
      sm90::mbarrier_init_fence();
    }
    if (warp == kNumMathWarps && lane <= kNumProjections)
      sm90::tma_prefetch(lane == 0 ? operands.x_map : operands.weight_maps[lane - 1]);
    __syncthreads();

    const TileOrder order(operands);
    const int own_tiles = order.own_count();
    if (warp < kNumMathWarps) {
      for (int i = 0; i < own_tiles; ++i, staging.advance()) multiply_tile(operands, order.own(operands, i), warp, stages, staging);
    } else if (warp == kNumMathWarps) {
      for (int i = 0; lane == 0 && i < own_tiles; ++i) load_tile(operands, order.own(operands, i), stages);
      __syncwarp();
    } else {
      for (int i = 0; i < own_tiles - 1; ++i, staging.advance()) {
        const Tile tile = order.own(operands, i);
        staging.wait_full();
        finish_tile<32 * kNumEpilogueWarps>(operands, tile, staging, threadIdx.x - 32 * (kNumMathWarps + 1), epilogue);
        __syncwarp();
        staging.release();
      }
    }
    const Tile last = order.own(operands, own_tiles - 1);
    __syncthreads();
    finish_tile<threads>(operands, last, staging, threadIdx.x, epilogue);
#else
    portable_gemm<kKind>(operands, epilogue);
#endif
  }

 private:
  // Of x. TMA is slow to fill rows with zeros, and what lies in a stage's other rows reaches no result.
  __host__ __device__ static int box_rows(const Operands& operands) { return minimum(operands.x.rows, BLOCK_M); }

  struct Tile {
    int row;
    ColumnTile columns;
  };

  // Blocks take tiles in turn, down a band of rows and then across, so that those in flight share both
  // operands in L2.
  struct TileOrder {
    static constexpr unsigned kBand = 2048 / BLOCK_M;
    unsigned down, across;

    __host__ __device__ explicit TileOrder(const Operands& operands)
        : down((operands.x.rows + BLOCK_M - 1) / BLOCK_M), across(count_column_tiles<kTileColumns, kKind>(operands)) {}

    __host__ __device__ int64_t count() const { return int64_t(down) * across; }
    __device__ int own_count() const { return (down * across - 1 - blockIdx.x) / gridDim.x + 1; }

    __device__ Tile own(const Operands& operands, int i) const {
      const unsigned index = blockIdx.x + i * gridDim.x, top = index / across / kBand * kBand;
      const unsigned within = index - top * across, height = minimum(down - top, kBand);
      return {int(top + within % height) * BLOCK_M, column_tile<kTileColumns, kKind>(operands, within / height)};
    }
  };

#ifdef STITCH_SM90
  using Stages = sm90::Ring<kNumStages, kStageBytes>;  // each has BLOCK_M rows of x, and then the weights
  using Staging = sm90::Ring<1, kStagingBytes>;

  __device__ __forceinline__ static void load_tile(const Operands& operands, Tile tile, Stages& stages) {
    for (int k = 0; k < operands.x.columns; k += BLOCK_K, stages.advance()) {
      stages.acquire((box_rows(operands) + BLOCK_N) * kRowBytes);
#pragma unroll
      for (int box = 0; box < kNumBoxes; ++box)
        sm90::tma_load(stages.stage() + (BLOCK_M + box * kTileColumns) * kRowBytes,
                       operands.weight_maps[tile.columns.projection + box], tile.columns.start, k, stages.full_barrier());
      sm90::tma_load(stages.stage(), operands.x_map, tile.row, k, stages.full_barrier());
    }
  }

  // One tile's main loop, which ends in the staging buffer.
  __device__ __forceinline__ static void multiply_tile(const Operands& operands, Tile tile, int warp, Stages& stages,
                                                       const Staging& staging) {
    const int lane = threadIdx.x % 32;

    // A warp holds the tile's bias spread over its lanes, in pairs, so the main loop hides the load.
    const Projection<T>* projections = operands.projections + tile.columns.projection;
    uint32_t bias_pairs[BLOCK_N / 64];
    bool has_bias = false;
#pragma unroll
    for (int box = 0; box < kNumBoxes; ++box) has_bias |= projections[box].bias != nullptr;
#pragma unroll
    for (int i = 0; i < BLOCK_N / 64; ++i) {
      const int within = 64 * i + 2 * lane, column = tile.columns.start + within % kTileColumns;
      const Projection<T>& projection = projections[kGated ? within / kTileColumns : 0];
      const bool is_given = projection.bias && column < projection.weight.rows;
      bias_pairs[i] = is_given ? __ldg(reinterpret_cast<const uint32_t*>(projection.bias + column)) : 0;
    }

    float accumulator[BLOCK_N / 2];
    Stages previous = stages;
    for (int k = 0; k < operands.x.columns; k += BLOCK_K, previous = stages, stages.advance()) {
      const uint64_t x = sm90::describe(stages.stage() + warp / 4 * 64 * kRowBytes);
      const uint64_t weights = sm90::describe(stages.stage() + BLOCK_M * kRowBytes);
      stages.wait_full();
      sm90::wgmma_fence();
#pragma unroll
      for (int step = 0; step < BLOCK_K / 16; ++step)
        sm90::wgmma<T>(accumulator, sm90::advanced(x, 32 * step), sm90::advanced(weights, 32 * step), k > 0 || step > 0);
      sm90::wgmma_commit();
      sm90::wgmma_wait<1>();
      if (k > 0) previous.release();
    }
    sm90::wgmma_wait<0>();
    sm90::pin(accumulator);
    previous.release();

    // Of every 8 columns, a thread has columns 2 * (lane % 4) and the next, in two rows that are 8 apart.
    const auto stage_tile = [&](auto adds_bias) {
      const uint32_t row_address = staging.stage() + (16 * warp + lane % 16) * kStagingPitch + lane / 16 * 16;
#pragma unroll
      for (int first = 0; first < BLOCK_N / 8; first += 2) {
        uint32_t pairs[4];
#pragma unroll
        for (int j = first; j < first + 2; ++j) {
          Vec<float, 2> bias = splat<2>(-0.0f);
          if constexpr (decltype(adds_bias)::value)
            bias = unpack_pairs<T, 1>({__shfl_sync(~0u, bias_pairs[j / 8], j % 8 * 4 + lane % 4)});
#pragma unroll
          for (int i = 2 * j; i < 2 * j + 2; ++i)
            pairs[i % 4] = pack_pair<T>(accumulator[2 * i] + bias[0], accumulator[2 * i + 1] + bias[1]);
        }
        sm90::stmatrix(row_address + 16 * first, pairs);
      }
    };
    staging.wait_empty();
    if (has_bias) stage_tile(std::true_type{});
    else stage_tile(std::false_type{});
    __syncwarp();
    if (lane == 0) sm90::mbarrier_arrive(staging.full_barrier());
  }

  // The epilogue of the staged tile, by `kNumThreads` threads. Each keeps to its 8 columns.
  template <int kNumThreads, class Epilogue>
  __device__ __forceinline__ static void finish_tile(const Operands& operands, Tile tile, const Staging& staging,
                                                     int thread, Epilogue& epilogue) {
    constexpr int kVectors = kTileColumns / 8, kRowStep = kNumThreads / kVectors;
    const int within = thread % kVectors * 8, column = tile.columns.start + within;
    if (thread >= kRowStep * kVectors || column >= operands.projections[tile.columns.projection].weight.rows) return;
    const int rows = minimum(operands.x.rows - tile.row, BLOCK_M), vector = (tile.columns.offset + column) / 8;
#pragma unroll 2
    for (int row = thread / kVectors; row < rows; row += kRowStep) {
      const auto staged = [&](int box) {
        const uint32_t address = staging.stage() + row * kStagingPitch + 2 * (box * kTileColumns + within);
        return unpack_pairs<T>(*static_cast<const Vec<uint32_t, 4>*>(sm90::shared_pointer(address)));
      };
      if constexpr (kGated) epilogue(tile.row + row, vector, staged(0), staged(1));
      else epilogue(tile.row + row, vector, staged(0));
    }
  }
#endif
};

}  // namespace stitch
