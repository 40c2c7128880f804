// TmaGemm on quantised weights, with 16-bit x: TmaGemm<Quantised<...>, Result, Projections, Decoding<Tile>...>.
//
// In place of the one thread that has TMA fetch the weights, four warps read codes into registers, some stages
// ahead, and decode them into shared memory just as TMA would have left them. The rest of the GEMM is the same.
#pragma once

#include "../gemm/tma_gemm.cuh"
#include "weights.cuh"

namespace stitch {

template <class Format>
struct QuantisedMatrix {
  Format weights;
  int rows, columns;
  bool settled;
};

template <class T, class Codes, int kGroup, class Scale, class Shift, int kCount>
struct GemmOperands<Quantised<T, Codes, kGroup, Scale, Shift>, kCount> {
  using Format = Quantised<T, Codes, kGroup, Scale, Shift>;
  using Element = T;
  using Weight = QuantisedMatrix<Format>;
  TensorMap x_map;
  RowMajor<T> x;
  Weight weights[kCount];
};

template <class Tile>
struct Decoding : Tile {
  static constexpr int kDecodingWarps = 4, kDepth = 2, kThreads = 128 * (Tile::kWarpgroups + 1);
  static constexpr int kLoadRegisters = 120, kMathRegisters = Tile::kIsSmall ? 128 : 192;
  static constexpr int kSpareRegisters = kMathRegisters - Tile::kSlabs * Tile::BLOCK_N / 2 - 40;
  static_assert(Tile::kWarpgroups <= 2 && kSpareRegisters >= 0, "the decoding warps need registers too");
};

#ifdef STITCH_SM90
// One lane's share of a tile's weights. Each 8 lanes' rows are neighbours in shared memory, where the swizzle
// then spreads them over all banks.
template <class Tile, class Operands>
class TileDecoder {
  using Format = typename Operands::Format;
  using Row = typename Format::Row;
  static constexpr int BLOCK_K = 64 * Tile::kDepth, kChunks = BLOCK_K / Format::kChunk, kRows = Tile::BLOCK_N / 32;
  static constexpr int kAhead = minimum(maximum(256 / (kRows * kChunks * int(sizeof(Row))), 1), 4);  // stages

 public:
  __device__ __forceinline__ TileDecoder(const Operands& operands, const Tile& tile, int k_tiles)
      : operands_(operands), columns_(tile.columns), k_tiles_(k_tiles) {
#pragma unroll
    for (int a = 0; a < kAhead; ++a) load(a, a);
  }

  // Fills the tile's stages. One thread calls begin(k_tile) for each, once it is empty.
  template <class Ring, class Begin>
  __device__ __forceinline__ void run(Ring& ring, Begin begin) {
#pragma unroll 1
    for (int first = 0; first < k_tiles_; first += kAhead) {
#pragma unroll
      for (int a = 0; a < kAhead; ++a) {
        if (first + a >= k_tiles_) break;
        ring.wait_empty();
        if (threadIdx.x % 128 == 0) begin(first + a);
        store(a, ring.stage() + Tile::BLOCK_M * 128);
        sm90::async_proxy_fence();
        __syncwarp();
        if (threadIdx.x % 32 == 0) sm90::mbarrier_arrive(ring.full_barrier());
        load(a, first + a + kAhead);
        ring.advance();
      }
    }
  }

 private:
  __device__ static int shared_row(int r) { return 32 * r + threadIdx.x % 128 / 4; }

  // Past the end of K, where x is 0, the last chunk stands in. So does the last row past the end of N.
  __device__ __forceinline__ void load(int a, int k_tile) {
    if (k_tile >= k_tiles_) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto& matrix = operands_.weights[columns_.projection + 32 * r / Tile::kColumns];
      const int row = minimum(columns_.start + Tile::Box::row_at(shared_row(r) % Tile::kColumns), matrix.rows - 1);
#pragma unroll
      for (int c = 0; c < kChunks; ++c)
        rows_[a][r][c] = matrix.weights.load_row(row, minimum(k_tile * BLOCK_K + c * Format::kChunk, matrix.columns - Format::kChunk));
    }
  }

  __device__ __forceinline__ void store(int a, uint32_t stage) const {
#pragma unroll
    for (int i = 0; i < kRows * kChunks; ++i) {
      const int row = shared_row(i / kChunks), c = i % kChunks;
      const auto address = [&](int p) {
        const unsigned k = c * Format::kChunk + Format::position(p);
        return stage + k / 64 * GemmStages<Tile>::kSliceBytes + row * 128 + (k % 64 * 2 ^ row % 8 * 16);
      };
#pragma unroll
      for (int p = 0; p < Format::kPairs; p += 4) {
        const auto first = Format::decode(rows_[a][i / kChunks][c], p), second = Format::decode(rows_[a][i / kChunks][c], p + 2);
        const Bytes16 pairs = {{first[0], first[1], second[0], second[1]}};
        if constexpr (Format::kHasRuns) {
          sm90::store_shared(address(p), pairs.lanes);
        } else {
#pragma unroll
          for (int j = 0; j < 4; ++j) sm90::store_shared<1>(address(p + j), {pairs[j]});
        }
      }
    }
  }

  const Operands& operands_;
  ColumnTile columns_;
  int k_tiles_;
  Row rows_[kAhead][kRows][kChunks];
};
#endif

}  // namespace stitch
