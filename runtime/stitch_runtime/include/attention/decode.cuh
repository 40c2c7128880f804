// Attention for a few queries, as in decoding, in the time that it takes to read K and V once.
//
// A group is one matrix of keys, with all the queries that share it. Its keys are split among the warps of
// a cluster of blocks (split-KV), a few at a time, and go straight from memory into the registers of an MMA.
// Each warp keeps an online softmax. The warps' results are merged in their block, and the blocks' through
// the cluster's shared memory, so there is no second kernel. Before sm_90, a group has only one block.
#pragma once

#include "../arch/cluster.cuh"
#include "../arch/tensor_map.cuh"
#include "decode_tile.cuh"

namespace stitch {

enum class EmptyRows { nan, zero };  // the result of a query that sees no key

struct AllKeys {
  __device__ const int* operator()(int64_t, int64_t) const { return nullptr; }
};

template <class T, int QUERIES, int QK_DIM, int V_DIM, EmptyRows kEmpty>
class DecodeAttention {
  static constexpr int BLOCK_M = minimum(QUERIES, 8), kRowBlocks = (QUERIES + BLOCK_M - 1) / BLOCK_M;
  using Tile = DecodeTile<T, BLOCK_M, QK_DIM, V_DIM>;
  using Split = SplitSoftmax<V_DIM>;
  using Partial = typename Split::Partial;
  static constexpr int kWarps = block_size / 32, kMaxSplits = 16, kPrefetchedTiles = 4;

  struct Shared {
    typename Tile::Query queries[BLOCK_M];
    Partial of_warps[BLOCK_M][kWarps];
    Partial of_blocks[BLOCK_M + kMaxSplits];  // for each query that this block finishes, one from each block
    cluster::Inbox inbox;
  };

 public:
  static constexpr int threads = block_size, blocks_per_sm = Tile::kRegisters > 96 ? 1 : 2;
  using RowThreads = ThreadGroup<16>;

  static LaunchConfig config(cudaStream_t stream, int64_t groups, int64_t keys) {
    const int64_t clusters = groups * kRowBlocks;
    const Gpu gpu = Gpu::current();
    // Only a whole Hopper GPU is sure to take clusters of over 8, and they start later.
    const bool is_long_and_narrow = gpu.is_hopper && gpu.sm_count >= 128 && clusters <= 4 && keys >= 4096;
    const int64_t most = minimum(gpu.sm_count / clusters, (keys - 1) / (kWarps * Tile::kKeys) + 1);
    unsigned splits = !cluster::is_compiled() ? 1 : is_long_and_narrow ? kMaxSplits : 8;
    while (splits > 1 && splits > most) splits /= 2;
    if (keys > INT32_MAX / 2) fail("attention has too many keys");
    return {blocks_for(clusters * splits, 1), threads, sizeof(Shared), stream, true, splits};
  }

  __device__ static int64_t group() { return blockIdx.x / cluster::size() / kRowBlocks; }

  // Waits for the kernel before it. Every lambda takes the group and a row first.
  //   live_keys  points at two counts: from the row's first visible key to the end, and from the start through
  //              its last. The others are not read. Both are 0 if it sees none, and then all are read.
  //   prologue   `RowThreads` store the query to `staged`.
  //   score      turns the logit of a key into its score.
  //   epilogue   takes four results.
  //   appends    `RowThreads` store one of kNewRows rows to K or V. Each block does so before it reads them.
  template <int kNewRows = 0, class LiveKeys, class Prologue, class Score, class Epilogue, class... Appends>
  __device__ __forceinline__ static void run(int keys, Rows<T> k, Rows<T> v, LiveKeys live_keys, Prologue prologue,
                                             Score score, Epilogue epilogue, Appends... appends) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const int warp = threadIdx.x / 32, first_row = blockIdx.x / cluster::size() % kRowBlocks * BLOCK_M;
    const int own_row = minimum(first_row + lane_group() % BLOCK_M, QUERIES - 1);
    const int offset = (warp * cluster::size() + cluster::rank()) * Tile::kKeys;
    const int step = cluster::size() * kWarps * Tile::kKeys;

    // The counts may not have been written yet. Any will do for a prefetch.
    const Range guess = live_range(load_counts(live_keys(group(), own_row), keys), keys);
    for (int i = 0, first = guess.begin + offset; i < kPrefetchedTiles && first < guess.end; ++i, first += step)
      Tile::prefetch_rows(k, v, first, guess.end);
    const int finished = (BLOCK_M + cluster::size() - 1 - cluster::rank()) / cluster::size();
    shared.inbox.open(finished * cluster::size() * sizeof(Partial));
    wait_for_inputs();

    const Counts counts = load_counts(live_keys(group(), own_row), keys);
    fill<kNewRows>(shared, first_row, prologue, appends...);
    const Range live = live_range(counts, keys);
    __syncthreads();
    launch_dependents();  // whose loads would have held up those above

    Tile tile;
    int first = live.begin + offset;
    tile.load_keys(k, first, live.end);
#pragma unroll 1
    for (; first < live.end; first += step) {
      tile.load_values(v, first, live.end);
      auto scores = tile.logits(shared.queries[lane_group() % BLOCK_M]);
#pragma unroll
      for (int j = 0; j < Tile::kKeys / 4; ++j) {
        const int key = Tile::own_key(first, j);
        const float scored = score(group(), own_row, minimum(key, live.end - 1), Vec<float, 1>{{scores[j]}})[0];
        scores[j] = key < live.end ? scored : -INFINITY;
      }
      tile.load_keys(k, first + step, live.end);
      tile.accumulate(scores);
    }
    tile.write([&](int row) -> Partial& { return shared.of_warps[row][warp]; });
    __syncthreads();
    finish(shared, first_row, epilogue);
  }

 private:
  struct Counts { int from_end, end; };
  struct Range { int begin, end; };

  __device__ static Counts load_counts(const volatile int* counts, int keys) {
    return counts ? Counts{counts[0], counts[1]} : Counts{keys, keys};
  }

  // The keys that any of the block's queries sees.
  __device__ static Range live_range(Counts counts, int keys) {
    const auto [from_end, end] = counts.end > 0 ? counts : Counts{keys, keys};
    using Queries = ThreadGroup<8, 4>;
    return {keys - clamp(Queries::reduce(from_end, Max()), 0, keys), minimum(Queries::reduce(end, Max()), keys)};
  }

  // Four warps take the queries, and one each append, so that their loads are in flight together. A spare
  // thread group works on a spare row in shared memory, or else stores the last row again.
  template <int kNewRows, class Prologue, class... Appends>
  __device__ __forceinline__ static void fill(Shared& shared, int first_row, Prologue prologue, Appends... appends) {
    static_assert(sizeof...(appends) <= kWarps - 4);
    const int warp = threadIdx.x / 32, row = threadIdx.x / RowThreads::size;
    if (2 * warp < BLOCK_M) {
      void* staged = row < BLOCK_M ? (void*)&shared.queries[row] : (void*)shared.of_warps;
      prologue(group(), minimum(first_row + row, QUERIES - 1), static_cast<T*>(staged));
    }
    int next_warp = 4;
    [[maybe_unused]] const auto append_rows = [&](auto append) {
      if (warp != next_warp++) return;
      for (int i = 0; i < kNewRows; i += 2) append(group(), minimum(i + row % 2, kNewRows - 1));
    };
    (append_rows(appends), ...);
  }

  // Block r % splits of the cluster finishes query r. `splits` is a power of two.
  template <class Epilogue>
  __device__ __forceinline__ static void finish(Shared& shared, int first_row, Epilogue epilogue) {
    constexpr int kQuads = V_DIM / 4;
    const int splits = cluster::size();
    for (int item = threadIdx.x; item < BLOCK_M * kQuads; item += threads) {
      const int row = item / kQuads, col4 = item % kQuads;
      const auto merged = Split::template merge<kWarps>(shared.of_warps[row], col4);
      const int owner = row & (splits - 1);
      Partial& sent = shared.of_blocks[row - owner + cluster::rank()];
      shared.inbox.send(owner, &sent.sums[col4], merged.sums);
      if (col4 == 0) shared.inbox.send(owner, reinterpret_cast<Quad*>(&sent.peak), {{merged.peak, merged.total}});
    }
    shared.inbox.wait();
    for (int item = threadIdx.x; item < BLOCK_M * kQuads; item += threads) {
      const int slot = item / kQuads * splits, row = slot + cluster::rank(), col4 = item % kQuads;
      if (row >= BLOCK_M || first_row + row >= QUERIES) break;
      const auto merged = Split::template merge<kMaxSplits>(shared.of_blocks + slot, splits, col4);
      const float scale = kEmpty == EmptyRows::zero && merged.total == 0 ? 0 : __fdividef(1, merged.total);
      epilogue(group(), first_row + row, col4, each(merged.sums, [&](float sum) { return sum * scale; }));
    }
  }
};

}  // namespace stitch
