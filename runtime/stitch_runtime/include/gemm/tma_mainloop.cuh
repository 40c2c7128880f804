// TmaGemm's main loop on Hopper: one thread fills a ring of stages by TMA, and math warpgroups multiply them.
#pragma once

#include "../arch/ring.cuh"
#include "split_k.cuh"
#include "tiles.cuh"

namespace stitch {

// A stage holds `kDepth` times 128 bytes of K: each time a box of x, and then those of the weights. After the
// stages come the barriers, the partial sums of split-K, and each math warp's scratch for 8 to 16 bytes a column.
template <class Tile>
struct GemmStages {
  static constexpr int kDepth = Tile::kDepth, kBarrierBytes = 512;
  static constexpr int kSliceBytes = (Tile::BLOCK_M + Tile::BLOCK_N) * 128, kBytes = kDepth * kSliceBytes;
  static constexpr int kRoom = ((228 / Tile::kBlocksPerSm - 1) << 10) - kBarrierBytes - PartialSums<Tile>::kBytes;
  static constexpr int kColumns = 4 * Tile::kWarpgroups * Tile::BLOCK_N, kCount = (kRoom - (Tile::kIsNarrow ? 0 : 8 * kColumns)) / kBytes;
  static constexpr int kBarriers = kCount * kBytes, kPartialSums = kBarriers + kBarrierBytes, kScratch = kPartialSums + PartialSums<Tile>::kBytes;
  static constexpr int kColumnBytes = Tile::kIsNarrow ? 0 : minimum((kRoom - kBarriers) / kColumns, 16);
  static constexpr int kSharedBytes = kScratch + kColumns * kColumnBytes;
  static_assert(kCount >= 3, "the tile is too large for shared memory");

  // Of x. TMA is slow to fill rows with zeros, and what lies in a stage's other rows reaches no result.
  __host__ __device__ static int box_rows(int rows) { return minimum(rows, Tile::BLOCK_M); }
};

#ifdef STITCH_SM90
template <class Tile, class Operands> class TileDecoder;

template <class T, class Tile, class Operands>
class GemmMainloop {
  using Stages = GemmStages<Tile>;
  using Ring = sm90::Ring<Stages::kCount, Stages::kBytes>;
  static constexpr int kSliceK = 128 / sizeof(T), BLOCK_K = Stages::kDepth * kSliceK;

 public:
#ifdef STITCH_HOST
  static constexpr int kSplits = 1;
#else
  static constexpr int kSplits = Tile::kSplits;
#endif

  // The whole block must call it.
  __device__ GemmMainloop(const Operands& operands, int warp, uint32_t base = sm90::shared_base())
      : operands_(operands), k_tiles_((operands.x.columns + kSplits * BLOCK_K - 1) / (kSplits * BLOCK_K)), warpgroup_(warp / 4),
        ring_(base, base + Stages::kBarriers), turns_(base + Stages::kPartialSums - 32, warpgroup_) {
    if (warp == 0) {
      ring_.init(4 * Tile::kWarpgroups / Tile::kInFlight, 1 + Tile::kDecodingWarps), turns_.init();
      sm90::mbarrier_init_fence();
    }
    if (threadIdx.x == 32) sm90::tma_prefetch(operands.x_map);
    __syncthreads();
    if constexpr (kSplits > 1) partial_sums().open();
  }

  // For a whole math warp, which is then done with what it kept there for the tile before.
  __device__ static Scratch scratch() {
    constexpr int kBytes = Tile::BLOCK_N * Stages::kColumnBytes;
    __syncwarp();
    return {(char*)sm90::shared_pointer(sm90::shared_base() + Stages::kScratch + threadIdx.x / 32 * kBytes), kBytes};
  }

  // For the warps after the math warpgroups, which hand most of their registers to those.
  __device__ __forceinline__ void load(bool starts_next = true) {
    if constexpr (!Tile::kIsSmall) sm90::release_registers<Tile::kLoadRegisters>();
    if constexpr (Tile::kDecodingWarps) decode_tiles(starts_next);
    else if (threadIdx.x == 128 * Tile::kWarpgroups) load_tiles(starts_next);
  }

  __device__ void become_math() {
    if constexpr (!Tile::kIsSmall) sm90::claim_registers<Tile::kMathRegisters>();
    if (Tile::kInFlight > 1 && warpgroup_ > 0) ring_.advance(k_tiles_);
  }

  __device__ __forceinline__ void multiply(const Tile&, typename Tile::Accumulators& accumulators) {
    const int first_row = Tile::kInFlight > 1 ? 0 : 64 * warpgroup_;
    Ring previous = ring_;
    typename Tile::Accumulators partial;
    auto& sums = Tile::kPromotes ? partial : accumulators;
    // The first wgmma ignores these. Unset, ptxas would keep their registers through the whole epilogue before.
#pragma unroll
    for (int i = 0; i < Tile::kSlabs * Tile::BLOCK_N / 2; ++i) accumulators[i % Tile::kSlabs][i / Tile::kSlabs] = 0;
    // Warpgroups that share a tile take its last stages in turn, so that one's epilogue starts under the next one's wgmmas.
    const int in_turn_from = maximum(k_tiles_ - minimum(Stages::kCount - 1, 3), 0);
    if (Tile::kInFlight > 1) turns_.take();
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles_; ++k_tile, previous = ring_, ring_.advance()) {
      if (Tile::kInFlight == 1 && k_tile == in_turn_from) turns_.take();
      const uint64_t x = sm90::describe(ring_.stage() + first_row * 128);
      const uint64_t weights = sm90::describe(ring_.stage() + Tile::BLOCK_M * 128);
      ring_.wait_full();
      sm90::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4 * Stages::kDepth; ++step) {
        const int offset = step / 4 * Stages::kSliceBytes + step % 4 * 32;
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab)
          sm90::wgmma<T>(sums[slab], sm90::advanced(x, offset + slab * 64 * 128), sm90::advanced(weights, offset),
                         (k_tile > 0 && !Tile::kPromotes) || step > 0);
      }
      sm90::wgmma_commit();
      if (k_tile == k_tiles_ - 1) turns_.pass();
      sm90::wgmma_wait<!Tile::kPromotes>();
      if (k_tile > 0) previous.release();
      if constexpr (Tile::kPromotes) promote(partial[0], accumulators[0], k_tile == 0);
    }
    sm90::wgmma_wait<0>();
#pragma unroll
    for (auto& slab : accumulators) sm90::pin(slab);
    previous.release();
    if (Tile::kInFlight > 1) ring_.advance(k_tiles_);
    if constexpr (kSplits > 1) partial_sums().add_up(accumulators[0]);
  }

 private:
  __device__ static auto partial_sums() {
    char* buffer = (char*)sm90::shared_pointer(sm90::shared_base() + Stages::kPartialSums);
    return PartialSums<Tile>{reinterpret_cast<cluster::Inbox*>(buffer - 64), reinterpret_cast<Vec<float, 4>*>(buffer)};
  }

  __device__ int column(int k_tile, int slice) const { return (blockIdx.x % kSplits * k_tiles_ + k_tile) * BLOCK_K + slice * kSliceK; }

  template <int kCount>
  __device__ __forceinline__ static void promote(float (&partial)[kCount], float (&total)[kCount], bool is_first) {
    static_assert(Tile::kSlabs == 1);
    sm90::pin(partial);
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] = (is_first ? 0 : total[i]) + partial[i];
    sm90::pin(partial);
  }

  __device__ __forceinline__ void load_tiles(bool starts_next) {
    const auto rows = operands_.x.rows;  // a grouped GEMM's also says where its experts begin
    int early = load_first_weights(Tile(rows, blockIdx.x / kSplits));
    wait_for_inputs();
    if (starts_next) launch_dependents();
    for (unsigned index = blockIdx.x / kSplits; index < Tile::count(rows); index += gridDim.x, early = 0) {
      const Tile tile(rows, index);
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles_; ++k_tile, ring_.advance()) {
        if (k_tile >= early) load_weights(ring_, tile, k_tile);
        load_x(tile, k_tile);
      }
    }
  }

  __device__ __forceinline__ void decode_tiles(bool starts_next) {
    const int rows = operands_.x.rows;
    for (unsigned index = blockIdx.x; index < Tile::count(rows); index += gridDim.x) {
      const Tile tile(rows, index);
      TileDecoder<Tile, Operands> decoder(operands_, tile, k_tiles_);
      wait_for_inputs();
      if (starts_next) launch_dependents();
      decoder.run(ring_, [&](int k_tile) {
        sm90::mbarrier_arrive_expect_tx(ring_.full_barrier(), Stages::kDepth * Stages::box_rows(rows) * 128);
        load_x(tile, k_tile);
      });
    }
  }

  __device__ __forceinline__ void load_x(const Tile& tile, int k_tile) const {
#pragma unroll
    for (int slice = 0; slice < Stages::kDepth; ++slice) {
      const uint32_t to = ring_.stage() + slice * Stages::kSliceBytes;
      const int k = column(k_tile, slice);
      if constexpr (std::is_base_of_v<RowMajor<T>, decltype(operands_.x)>) sm90::tma_load(to, operands_.x_map, {k, tile.row}, ring_.full_barrier());
      else operands_.x.load(to, operands_.x_map, tile.row, k, ring_.full_barrier());  // see conv/im2col.cuh
    }
  }

  // It acquires the stage, for x too.
  __device__ __forceinline__ void load_weights(const Ring& ring, const Tile& tile, int k_tile) const {
    ring.acquire(Stages::kDepth * (Stages::box_rows(operands_.x.rows) + Tile::BLOCK_N) * 128);
    for_weight_boxes(tile, k_tile, [&](int offset, const TensorMap& map, const int (&at)[4]) {
      sm90::tma_load(ring.stage() + offset, map, at, ring.full_barrier());
    });
  }

  template <class Visit>
  __device__ __forceinline__ void for_weight_boxes(const Tile& tile, int k_tile, Visit visit) const {
#pragma unroll
    for (int i = 0; i < Stages::kDepth * Tile::kBoxes; ++i) {
      const int slice = i / Tile::kBoxes, box = i % Tile::kBoxes;
      visit(slice * Stages::kSliceBytes + (Tile::BLOCK_M + box * Tile::kColumns) * 128, operands_.weight_maps[tile.columns.projection + box],
            {column(k_tile, slice), 0, tile.columns.start / Tile::kWidth, 0});
    }
  }

  // While the kernel before still runs. Returns how many stages got theirs. With few rows, the next weights go to L2.
  __device__ __forceinline__ int load_first_weights(const Tile& tile) const {
    const int count = minimum(k_tiles_, Stages::kCount);
    Ring ring = ring_;
#pragma unroll 1
    for (int k_tile = 0; k_tile < count; ++k_tile, ring.advance()) load_weights(ring, tile, k_tile);
    if constexpr (Tile::kIsSmall) {
      const int down = (int(operands_.x.rows) + Tile::BLOCK_M - 1) / Tile::BLOCK_M;
#pragma unroll 1
      for (int k_tile = count + tile.row / Tile::BLOCK_M; k_tile < minimum(k_tiles_, 4 * count); k_tile += down)
        for_weight_boxes(tile, k_tile, [](int, const TensorMap& map, const int (&at)[4]) { sm90::tma_prefetch(map, at); });
    }
    return count;
  }

  const Operands& operands_;
  int k_tiles_, warpgroup_;
  Ring ring_;
  sm90::Turns<Tile::kWarpgroups> turns_;
};
#endif

}  // namespace stitch
