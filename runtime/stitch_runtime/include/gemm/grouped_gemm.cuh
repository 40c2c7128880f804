// The GEMM of a mixture of experts: rows are in the order of their experts, and each takes its expert's weights.
//
// It has TmaGemm's main loop. The weights [experts, N, K] count as one matrix, and no tile has rows of two experts.
#pragma once

#include "tma_gemm.cuh"

namespace stitch {

// Both tables have an entry for each expert and one more. They are on the device, so the grid allows for any routing.
struct ExpertRows {
  int count;
  const int32_t* first_row;
  const int32_t* first_tile;  // counted down the rows of tiles

  __host__ __device__ operator int() const { return count; }
};

template <class T, int kExperts, int N, class Shape>
class GroupedGemm {
  using Plain = Tiling<Shape, Concatenated<N>, 8>;

  // An expert's tiles are numbered down its rows and then across, so that those in flight share weights in L2.
  struct Tile : Plain {
    int end_row;

    __device__ static unsigned count(const ExpertRows& rows) { return rows.first_tile[kExperts] * Plain::kAcross; }

    __device__ Tile(const ExpertRows& rows, unsigned index) : Plain(1, 0) {
      int expert = 0;
      for (int after = kExperts; after - expert > 1;) {
        const int middle = (expert + after) / 2;
        (rows.first_tile[middle] <= int(index / Plain::kAcross) ? expert : after) = middle;
      }
      const int top = rows.first_tile[expert], height = rows.first_tile[expert + 1] - top, within = index - top * Plain::kAcross;
      this->row = rows.first_row[expert] + within % height * Shape::BLOCK_M, end_row = rows.first_row[expert + 1];
      this->across = within / height;
      this->columns = {0, expert * N + this->across * Shape::BLOCK_N, -expert * N, N};
    }
  };

 public:
  struct Operands {
    TensorMap x_map, weight_maps[1];
    struct : RowMajor<T> { ExpertRows rows; } x;
    RowMajor<T> weights[1];
  };
  static constexpr int threads = Shape::kThreads, blocks_per_sm = Shape::kBlocksPerSm;

  // Launches kernel(operands, arguments...). The weights' addresses follow from the tables, so it cannot start early.
  template <class... Parameters, class... Arguments>
  static void launch(void (*kernel)(Operands, Parameters...), cudaStream_t stream, const In<T>& x, const In<T>& weights,
                     const In<int32_t>& first_row, const In<int32_t>& first_tile, Arguments... arguments) {
    Operands operands{};
    const RowMajor<T>& rows = static_cast<RowMajor<T>&>(operands.x) = x;
    operands.x.rows = {rows.rows, first_row.data, first_tile.data}, operands.weights[0] = weights;
    if (operands.weights[0].columns != rows.columns) fail("a GEMM's operands differ in K");
    if (operands.weights[0].rows != kExperts * N) fail("the experts' weights are not those that their GEMM was written for");
    if (minimum(first_row.numel(), first_tile.numel()) <= kExperts) fail("a table of the experts' rows is too short");
    if (rows.rows == 0) return;
    const int64_t most_tiles = Plain::count(rows.rows) + int64_t(minimum(kExperts, rows.rows)) * Plain::kAcross;
    if (most_tiles > INT32_MAX / 2) fail("a GEMM has too many tiles");
    const Gpu gpu = Gpu::current();
    LaunchConfig config{unsigned(minimum(most_tiles, gpu.sm_count * blocks_per_sm)), threads, 0, stream, false};
    if (gpu.is_hopper) {
      config.shared_bytes = GemmStages<Tile>::kSharedBytes;
      operands.x_map = rows.map(GemmStages<Tile>::box_rows(rows.rows));
      operands.weight_maps[0] = Tile::Box::map(operands.weights[0]);
    }
    launch_early(kernel, config, operands, arguments...);
  }

  // epilogue(row, column / 8, values) is called once for each 8 results.
  template <class Epilogue>
  __device__ __forceinline__ static void run(const Operands& operands, Epilogue epilogue) {
    constexpr int kWarpsPerTile = 4 * Shape::kWarpgroups / Shape::kInFlight;
    wait_for_inputs();
    const unsigned tiles = Tile::count(operands.x.rows);
    if (blockIdx.x >= tiles) return;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    GemmMainloop<T, Tile, Operands> mainloop(operands, warp);
    if (warp >= 4 * Shape::kWarpgroups) return mainloop.load();

    mainloop.become_math();
#pragma unroll 1
    for (unsigned index = blockIdx.x + warp / kWarpsPerTile * gridDim.x; index < tiles; index += Shape::kInFlight * gridDim.x) {
      const Tile tile(operands.x.rows, index);
      const auto multiply = [&] {
        typename Tile::Accumulators accumulators;
        mainloop.multiply(tile, accumulators);
        return Fragment<Tile>::values(accumulators);
      };
      run_stages(Fragment<Tile>(tile, tile.end_row, warp % kWarpsPerTile), multiply, epilogue);
    }
  }
};

}  // namespace stitch
