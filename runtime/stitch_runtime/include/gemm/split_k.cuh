// How the blocks of a cluster add up a tile whose K they have shared out. See SplitK in tiles.cuh.
//
// The host shim has no clusters, so there one block takes all of K.
#pragma once

#include "../arch/cluster.cuh"

namespace stitch {

// A tile's rows are dealt out by warps: each block adds up the partial sums of its own, and finishes those.
template <class Tile>
struct PartialSums {
  static constexpr int kSplits = Tile::kSplits, kOwnWarps = (4 + kSplits - 1) / kSplits, kWarpBytes = 16 * Tile::BLOCK_N * 4;
  static constexpr int kBytes = kOwnWarps * (kSplits - 1) * kWarpBytes;

  cluster::Inbox* inbox;
  Vec<float, 4>* buffer;

  // The whole block must call it.
  __device__ void open() const { inbox->open((3 + kSplits - cluster::rank()) / kSplits * (kSplits - 1) * kWarpBytes); }

  // Once for each block. The order of the sum is fixed.
  __device__ __forceinline__ void add_up(float (&sums)[Tile::BLOCK_N / 2]) const {
    constexpr int kQuads = Tile::BLOCK_N / 8;
    const int warp = threadIdx.x / 32, owner = warp % kSplits, rank = cluster::rank();
    Vec<float, 4>* slots = buffer + warp / kSplits * (kSplits - 1) * kQuads * 32 + threadIdx.x % 32;
    if (rank != owner) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i)
        inbox->send(owner, slots + ((rank - (rank > owner)) * kQuads + i) * 32, {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
      return;
    }
    inbox->wait();
#pragma unroll
    for (int i = 0; i < (kSplits - 1) * kQuads; ++i) {
      const Vec<float, 4> other = slots[32 * i];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i % kQuads * 4 + j] += other[j];
    }
  }
};

}  // namespace stitch
