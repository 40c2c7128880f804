// How TmaGemm cuts its result into tiles, and a tile among warpgroups and threads.
#pragma once

#include "../arch/fragments.cuh"
#include "operands.cuh"

namespace stitch {

// `kMostRows` is the largest M that it is used for.
template <int M, int N, bool kPingPong, int kMost>
struct GemmTile {
  static constexpr int BLOCK_M = M, BLOCK_N = N, kMostRows = kMost;
  static constexpr int kInFlight = kPingPong ? 2 : 1;  // tiles
  static constexpr int kWarpgroups = kPingPong ? 2 : (M + 63) / 64;
  static constexpr int kSlabs = kPingPong ? M / 64 : 1;  // of 64 rows, for each warpgroup

  // A lone math warpgroup leaves room for the next kernel's block, which loads its weights meanwhile.
  static constexpr bool kIsSmall = kWarpgroups == 1, kIsNarrow = kIsSmall && N <= 64;
  static constexpr int kThreads = 128 * kWarpgroups + (kIsSmall ? 32 : 128), kBlocksPerSm = kIsSmall ? 2 : 1;
  static constexpr int kMathRegisters = kIsSmall ? 128 : kWarpgroups == 2 ? 232 : 160;
  static constexpr int kLoadRegisters = kWarpgroups == 2 ? 40 : 32, kSpareRegisters = kMathRegisters - kSlabs * N / 2 - 40;
  static constexpr int kDepth = M + N <= 96 ? 2 : 1;   // see GemmStages
  static constexpr int kDecodingWarps = 0;             // see quantised/gemm.cuh
  static constexpr bool kPromotes = false;
  static constexpr int kSplits = 1;

  static_assert(M % 64 == 0 || (M == 32 && !kPingPong), "a wgmma has 64 rows");
  static_assert(kWarpgroups <= 3 && kSpareRegisters >= 0, "the accumulators must fit the registers");
};

// Each math warpgroup takes 64 rows of a tile, and nothing hides the epilogue.
template <int BLOCK_M, int BLOCK_N, int kMostRows = INT32_MAX>
using Cooperative = GemmTile<BLOCK_M, BLOCK_N, false, kMostRows>;

// Two math warpgroups take whole tiles in turn, so that one's epilogue runs under the other's main loop.
template <int BLOCK_M, int BLOCK_N, int kMostRows = INT32_MAX>
using PingPong = GemmTile<BLOCK_M, BLOCK_N, true, kMostRows>;

// A cluster of blocks takes one tile, and each a part of K: for few rows and a long K.
template <class Tile, int kParts>
struct SplitK : Tile {
  static constexpr int kSplits = kParts;
  static_assert(Tile::kIsSmall && kParts <= 8, "for one math warpgroup, in one cluster");
};

// Tensor cores add up FP8 products with about 14 bits. This adds each stage's sum to the total in float32, as
// PyTorch does unless it is told to `use_fast_accum`.
template <class Tile>
struct Promoting : Tile {
  static constexpr bool kPromotes = true;
  static constexpr int kSpareRegisters = Tile::kSpareRegisters - Tile::kSlabs * Tile::BLOCK_N / 2;
  static_assert(kSpareRegisters >= 0, "two sets of accumulators must fit the registers");
};

// A tile of a GEMM with these projections, whose epilogue takes `kVectorWidth` columns at a time.
template <class Tile, class Projections, int kVectorWidth>
struct Tiling : Tile {
  using Tile::BLOCK_M, Tile::BLOCK_N;
  // A tile's BLOCK_N rows of weights are this many boxes, each from a projection of its own.
  static constexpr int kWidth = kVectorWidth, kBoxes = Projections::kPerTile, kColumns = BLOCK_N / kBoxes;
  static constexpr int kResults = Projections::kResults, kAcross = Projections::template kTiles<kColumns>;
  using Box = WeightBox<kColumns, kWidth>;
  using Accumulators = float[Tile::kSlabs][BLOCK_N / 2];

  int row, across;
  ColumnTile columns;

  __host__ __device__ static int64_t count(int rows) { return int64_t((rows + BLOCK_M - 1) / BLOCK_M) * kAcross; }

  // Tiles are numbered down a band of rows and then across, so that those in flight share both operands in L2.
  __device__ Tiling(int rows, unsigned index) {
    constexpr unsigned kBand = 2048 / BLOCK_M;
    const unsigned top = index / kAcross / kBand * kBand, within = index - top * kAcross;
    const unsigned height = minimum((rows + BLOCK_M - 1) / BLOCK_M - top, kBand);
    row = (top + within % height) * BLOCK_M, across = within / height;
    columns = Projections::template tile<kColumns>(across);
  }
};

// Shared memory that is one warp's own.
struct Scratch {
  char* data = nullptr;
  int bytes = 0;
};

// One thread's share of a tile: `kVectors` vectors in each of `kRows` rows. The four lanes of a quad have the same
// rows, and neighbouring vectors. Of gated projections, the second has the later half of a row's vectors.
template <class Tile>
class Fragment {
 public:
  static constexpr int kWidth = Tile::kWidth, kRows = 2 * Tile::kSlabs, kVectors = Tile::BLOCK_N / (4 * kWidth);
  static constexpr int kPerBox = kVectors / Tile::kBoxes, kResults = Tile::kResults;
  using Tiling = Tile;

  // One vector of each row.
  struct Values : Vec<Vec<float, kWidth>, kRows> {
    // Calls visit(value, r, i).
    template <class Visit>
    __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
      for (int i = 0; i < kRows * kWidth; ++i) visit((*this)[i % kRows][i / kRows], i % kRows, i / kRows);
    }
  };

  // `warp` counts from the first of those that share the tile. One whose rows another block finishes has none.
  __device__ Fragment(const Tile& tile, int rows, int warp, bool has_rows = true, Scratch scratch = {})
      : rows(rows), across(tile.across), row_(tile.row + 16 * warp + threadIdx.x % 32 / 4),
        end_row_(has_rows ? minimum(rows, tile.row + Tile::BLOCK_M) : 0), start_(tile.columns.offset + tile.columns.start),
        end_(tile.columns.end), scratch_(scratch) {}

  const int rows;    // of the GEMM
  const int across;  // the tile's place in its row of tiles

  __device__ int64_t row(int r) const { return row_ + r / 2 * 64 + r % 2 * 8; }
  __device__ bool has_row(int r) const { return int(row(r)) < end_row_; }
  __device__ int64_t readable_row(int r) const { return minimum(int(row(r)), rows - 1); }

  // Among the columns of all projections, from a place among the tile's BLOCK_N.
  __device__ int column_at(unsigned at) const { return start_ + at % Tile::kColumns + at / Tile::kColumns * kResults; }
  __device__ bool has_column(unsigned at) const { return kIsWhole || column_at(at % Tile::kColumns) < end_; }

  __device__ int column(int v) const { return column_at(4 * kWidth * v) + threadIdx.x % 4 * kWidth; }
  __device__ bool has_vector(int v) const { return kIsWhole || column(v % kPerBox) < end_; }

  __device__ bool has_scratch(int bytes) const { return bytes <= scratch_.bytes; }
  __device__ char* take_scratch(int bytes) { return scratch_.data + (scratch_.bytes -= bytes); }

  // Calls visit(v) for each vector that is inside the result.
  template <class Visit>
  __device__ __forceinline__ void for_vectors(Visit visit) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      if (has_vector(v)) visit(v);
  }

  // Brings the tile's part of a tensor with a value for each column into L1.
  template <class T>
  __device__ void prefetch(const T* per_column) const {
#ifdef __CUDA_ARCH__
    const int within = threadIdx.x % 32 * 8;
#pragma unroll
    for (int box = 0; box < Tile::kBoxes; ++box)
      if (within < Tile::kColumns && start_ + within < end_)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(per_column + box * Tile::kResults + start_ + within));
#endif
  }

  // The function of v that the first stage gets: see epilogue.cuh.
  __device__ __forceinline__ static auto values(const typename Tile::Accumulators& accumulators) {
    struct { Values at[kVectors]; } all;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      all.at[v].for_each([&](float& value, int r, int i) {
        const int shared_row = v / kPerBox * Tile::kColumns + Tile::Box::shared_row(v % kPerBox * 4 * kWidth + i);
        value = accumulators[r / 2][shared_row / 8 * 4 + r % 2 * 2 + i % 2];
      });
    }
    return [=](int v) { return all.at[v]; };
  }

 private:
  static constexpr bool kIsWhole = Tile::kAcross * Tile::kColumns == Tile::kResults;
  int row_, end_row_, start_, end_;
  Scratch scratch_;
};

}  // namespace stitch
