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

#include "../arch/sm90.cuh"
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
  static constexpr int threads = 32 * (kNumMathWarps + 1 + kNumEpilogueWarps);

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

    int device, sm_count, major;
    STITCH_CHECK(cudaGetDevice(&device));
    STITCH_CHECK(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device));
    STITCH_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
    if (major != 9) return kernel<<<sm_count, threads, 0, stream>>>(operands, arguments...);

    operands.x_map = operands.x.map(BLOCK_M);
    for (int i = 0; i < kNumProjections; ++i) operands.weight_maps[i] = projections[i].weight.map(kTileColumns);
    STITCH_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    kernel<<<unsigned(minimum(tiles, sm_count)), threads, kSharedBytes, stream>>>(operands, arguments...);
  }

  // Calls epilogue(row, column / 8, values) once for every 8 results, or with gated projections,
  // epilogue(row, column / 8, first, second). Only some warps call it, so it may hold no barrier.
  template <class Epilogue>
  __device__ __forceinline__ static void run(const Operands& operands, Epilogue epilogue) {
#ifdef STITCH_SM90
    const Shared shared{sm90::shared_base()};
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    if (threadIdx.x == 0) shared.init_barriers();
    if (warp == kNumMathWarps && lane <= kNumProjections)
      sm90::tma_prefetch(lane == 0 ? operands.x_map : operands.weight_maps[lane - 1]);
    __syncthreads();

    const TileOrder order(operands);
    const int own_tiles = order.own_count();
    if (warp < kNumMathWarps) {
      Position position;
      for (int i = 0; i < own_tiles; ++i) multiply_tile(operands, shared, order.own(operands, i), i, warp, position);
    } else if (warp == kNumMathWarps) {
      if (lane == 0) load_tiles(operands, shared, order);
      __syncwarp();
    } else {
      for (int i = 0; i < own_tiles - 1; ++i) {
        sm90::mbarrier_wait(shared.staging_full(), i % 2);
        finish_tile<32 * kNumEpilogueWarps>(operands, shared, order.own(operands, i),
                                            threadIdx.x - 32 * (kNumMathWarps + 1), epilogue);
        __syncwarp();
        if (lane == 0) sm90::mbarrier_arrive(shared.staging_empty());
      }
    }
    __syncthreads();
    finish_tile<threads>(operands, shared, order.own(operands, own_tiles - 1), threadIdx.x, epilogue);
#else
    portable_gemm<kKind>(operands, epilogue);
#endif
  }

 private:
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
  // Addresses in shared memory.
  struct Shared {
    uint32_t base;

    __device__ uint32_t x(int stage) const { return base + stage * kStageBytes; }
    __device__ uint32_t weights(int stage) const { return x(stage) + BLOCK_M * kRowBytes; }
    __device__ uint32_t staging() const { return x(kNumStages); }
    __device__ uint32_t full_barrier(int stage) const { return staging() + kStagingBytes + 16 * stage; }
    __device__ uint32_t empty_barrier(int stage) const { return full_barrier(stage) + 8; }
    __device__ uint32_t staging_full() const { return full_barrier(kNumStages); }
    __device__ uint32_t staging_empty() const { return empty_barrier(kNumStages); }

    __device__ void init_barriers() const {
      for (int stage = 0; stage < kNumStages; ++stage) {
        sm90::mbarrier_init(full_barrier(stage), 1);
        sm90::mbarrier_init(empty_barrier(stage), kNumMathWarps);
      }
      sm90::mbarrier_init(staging_full(), kNumMathWarps);
      sm90::mbarrier_init(staging_empty(), kNumEpilogueWarps);
      sm90::mbarrier_init_fence();
    }
  };

  // In the ring of stages.
  struct Position {
    int stage = 0, phase = 0;

    __device__ void advance() {
      if (++stage == kNumStages) stage = 0, phase ^= 1;
    }
  };

  // Pairs of T as floats. The toolkit's conversion of bfloat16 takes half as many instructions again.
  template <int kCount>
  __device__ static Vec<float, 2 * kCount> widen(const Vec<uint32_t, kCount>& pairs) {
    Vec<float, 2 * kCount> values;
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      if constexpr (std::is_same_v<T, float16>) values[i] = float(reinterpret_cast<const T*>(&pairs)[i]);
      else values[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    }
    return values;
  }

  __device__ __forceinline__ static void load_tiles(const Operands& operands, Shared shared, TileOrder order) {
    Position at;
    for (int i = 0, own_tiles = order.own_count(); i < own_tiles; ++i) {
      const Tile tile = order.own(operands, i);
      for (int k = 0; k < operands.x.columns; k += BLOCK_K, at.advance()) {
        const uint32_t full = shared.full_barrier(at.stage);
        sm90::mbarrier_wait(shared.empty_barrier(at.stage), at.phase ^ 1);
        sm90::mbarrier_arrive_expect_tx(full, kStageBytes);
#pragma unroll
        for (int box = 0; box < kNumBoxes; ++box)
          sm90::tma_load(shared.weights(at.stage) + box * kTileColumns * kRowBytes,
                         operands.weight_maps[tile.columns.projection + box], tile.columns.start, k, full);
        sm90::tma_load(shared.x(at.stage), operands.x_map, tile.row, k, full);
      }
    }
  }

  // The main loop of the block's tile number `index`, which ends in the staging buffer.
  __device__ __forceinline__ static void multiply_tile(const Operands& operands, Shared shared, Tile tile, int index,
                                                       int warp, Position& at) {
    const int lane = threadIdx.x % 32;
    const auto release = [&](int stage) {
      if (lane == 0) sm90::mbarrier_arrive(shared.empty_barrier(stage));
    };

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
    int previous = 0;
    for (int k = 0; k < operands.x.columns; k += BLOCK_K, previous = at.stage, at.advance()) {
      const uint32_t x = shared.x(at.stage) + warp / 4 * 64 * kRowBytes, weights = shared.weights(at.stage);
      sm90::mbarrier_wait(shared.full_barrier(at.stage), at.phase);
      sm90::wgmma_fence();
#pragma unroll
      for (int step = 0; step < BLOCK_K / 16; ++step)
        sm90::wgmma<T>(accumulator, x + 32 * step, weights + 32 * step, k > 0 || step > 0);
      sm90::wgmma_commit();
      sm90::wgmma_wait<1>(accumulator);
      if (k > 0) release(previous);
    }
    sm90::wgmma_wait<0>(accumulator);
    release(previous);

    // Of every 8 columns, a thread has columns 2 * (lane % 4) and the next, in two rows that are 8 apart.
    const auto stage_tile = [&](auto adds_bias) {
      const uint32_t row_address = shared.staging() + (16 * warp + lane % 16) * kStagingPitch + lane / 16 * 16;
#pragma unroll
      for (int first = 0; first < BLOCK_N / 8; first += 2) {
        uint32_t pairs[4];
#pragma unroll
        for (int j = first; j < first + 2; ++j) {
          Vec<float, 2> bias = splat<2>(-0.0f);
          if constexpr (decltype(adds_bias)::value)
            bias = widen<1>({__shfl_sync(~0u, bias_pairs[j / 8], j % 8 * 4 + lane % 4)});
#pragma unroll
          for (int i = 2 * j; i < 2 * j + 2; ++i)
            pairs[i % 4] = sm90::pack_pair<T>(accumulator[2 * i] + bias[0], accumulator[2 * i + 1] + bias[1]);
        }
        sm90::stmatrix(row_address + 16 * first, pairs);
      }
    };
    sm90::mbarrier_wait(shared.staging_empty(), index % 2 ^ 1);
    if (has_bias) stage_tile(std::true_type{});
    else stage_tile(std::false_type{});
    __syncwarp();
    if (lane == 0) sm90::mbarrier_arrive(shared.staging_full());
  }

  // The epilogue of the staged tile, by `kNumThreads` threads. Each keeps to its 8 columns.
  template <int kNumThreads, class Epilogue>
  __device__ __forceinline__ static void finish_tile(const Operands& operands, Shared shared, Tile tile, int thread,
                                                     Epilogue& epilogue) {
    constexpr int kVectors = kTileColumns / 8, kRowStep = kNumThreads / kVectors;
    const int within = thread % kVectors * 8, column = tile.columns.start + within;
    if (thread >= kRowStep * kVectors || column >= operands.projections[tile.columns.projection].weight.rows) return;
    const int rows = minimum(operands.x.rows - tile.row, BLOCK_M), vector = (tile.columns.offset + column) / 8;
#pragma unroll 2
    for (int row = thread / kVectors; row < rows; row += kRowStep) {
      const auto staged = [&](int box) {
        const uint32_t address = shared.staging() + row * kStagingPitch + 2 * (box * kTileColumns + within);
        return widen(Vec<uint32_t, 4>(*static_cast<const Vec<uint32_t, 4>*>(sm90::shared_pointer(address))));
      };
      if constexpr (kGated) epilogue(tile.row + row, vector, staged(0), staged(1));
      else epilogue(tile.row + row, vector, staged(0));
    }
  }
#endif
};

}  // namespace stitch
