// epilogue(x weight'): a persistent, warp-specialised GEMM for Hopper, in float16, bfloat16, TF32 or FP8.
//
//   load warp         TMA copies tiles of x and of the weights into a ring of stages, the first weights
//                     while the kernel before still runs
//   math warpgroups   wgmma; then the stages of the epilogue, on the accumulators where they are
//
// A lane's accumulators are whole vectors of the result (see WeightBox), so nothing passes through shared memory.
#pragma once

#include "activations.cuh"
#include "folded_norm.cuh"
#include "tma_mainloop.cuh"
#ifndef STITCH_SM90
#include "portable.cuh"
#endif

namespace stitch {

// `Result` is the type that the epilogue stores. A call takes the first of `Tiles` that is meant for its M.
// `Weights` is the type of both operands, or a format from quantised/gemm.cuh.
template <class Weights, class Result, class Projections, class... Tiles>
class TmaGemm {
  static constexpr int kWidth = sizeof(Result) >= 4 ? 4 : 8;
  template <class Tile> using TilingOf = Tiling<Tile, Projections, kWidth>;
  static constexpr int kNumLarge = (!Tiles::kIsSmall + ...);
  static_assert(kNumLarge <= 1, "setmaxnreg shares out the registers of one size of block");
  static_assert(((Tiles::kMostRows == INT32_MAX) || ...), "some tile must take any M");

 public:
  using Operands = GemmOperands<Weights, Projections::kCount>;
  using T = typename Operands::Element;
  static constexpr int threads = kNumLarge ? ((Tiles::kIsSmall ? 0 : Tiles::kThreads) + ...) : (Tiles::kThreads | ...);
  static constexpr int blocks_per_sm = kNumLarge ? 1 : 2;

  // Launches kernel(operands, arguments...).
  template <class... Parameters, class... Arguments>
  static void launch(void (*kernel)(Operands, Parameters...), cudaStream_t stream, const decltype(Operands::x)& x,
                     const typename Operands::Weight (&weights)[Projections::kCount], Arguments... arguments) {
    Operands operands{};
    operands.x = x;
    LaunchConfig config{1, 1, 0, stream};
    for (int i = 0; i < Projections::kCount; ++i) {
      operands.weights[i] = weights[i], config.may_start_early &= weights[i].settled;
      if (operands.weights[i].columns != operands.x.columns) fail("a GEMM's operands differ in K");
      if (operands.weights[i].rows != Projections::size(i)) fail("a weight's N is not the one that its GEMM was written for");
    }
    if (operands.x.rows == 0) return;
    (void)((operands.x.rows <= Tiles::kMostRows && (configure<TilingOf<Tiles>>(operands, config), true)) || ...);
    launch_early(kernel, config, operands, arguments...);
  }

  // `stages` are any of those in epilogue.cuh and folded_norm.cuh, and then epilogue(row, column / width, values), which is called once
  // for each vector of results: 8 of them, or 4 if `Result` is float. With gated projections it takes two vectors.
  // A kernel that it starts early keeps this one's small L1, which slows one that streams through memory by a third.
  template <bool kStartsNext = true, class... Stages>
  __device__ __forceinline__ static void run(const Operands& operands, Stages... stages) {
    (void)((operands.x.rows <= Tiles::kMostRows && (run_tiles<TilingOf<Tiles>, kStartsNext>(operands, stages...), true)) || ...);
  }

 private:
  template <class Tile>
  static void configure(Operands& operands, LaunchConfig& config) {
    const int64_t tiles = Tile::count(operands.x.rows);
    if (tiles > INT32_MAX / 8) fail("a GEMM has too many tiles");
    const Gpu gpu = Gpu::current();
    config.grid = unsigned(minimum(tiles, gpu.sm_count * Tile::kBlocksPerSm)), config.block = Tile::kThreads;
    if (!gpu.is_hopper) return;
    if (Tile::kSplits > 1 && cluster::is_compiled()) config.cluster = Tile::kSplits, config.grid = unsigned(tiles) * Tile::kSplits;
    config.shared_bytes = GemmStages<Tile>::kSharedBytes;
    operands.x_map = operands.x.map(GemmStages<Tile>::box_rows(operands.x.rows));
    if constexpr (!Tile::kDecodingWarps)
      for (int i = 0; i < Projections::kCount; ++i) operands.weight_maps[i] = Tile::Box::map(operands.weights[i]);
  }

  template <class Tile, bool kStartsNext, class... Stages>
  __device__ __forceinline__ static void run_tiles(const Operands& operands, Stages&... stages) {
    constexpr int kWarpsPerTile = 4 * Tile::kWarpgroups / Tile::kInFlight;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), rows = operands.x.rows;
    GemmMainloop<T, Tile, Operands> mainloop(operands, warp);
    constexpr int kSplits = decltype(mainloop)::kSplits;
    if (warp >= 4 * Tile::kWarpgroups) return mainloop.load(kStartsNext);

    mainloop.become_math();
    wait_for_inputs();
#pragma unroll 1
    for (unsigned index = blockIdx.x / kSplits + warp / kWarpsPerTile * gridDim.x; index < Tile::count(rows);
         index += Tile::kInFlight * gridDim.x) {
      const Tile tile(rows, index);
      const auto multiply = [&] {
        typename Tile::Accumulators accumulators;
        mainloop.multiply(tile, accumulators);
        return Fragment<Tile>::values(accumulators);
      };
      const bool has_rows = warp % kSplits == blockIdx.x % kSplits;
      run_stages(Fragment<Tile>(tile, rows, warp % kWarpsPerTile, has_rows, mainloop.scratch()), multiply, stages...);
    }
  }
};

}  // namespace stitch
