// A few rows of x times a matrix of weights, in the time that it takes to read the weights once.
//
// The weights go straight from memory into the registers of an MMA, as its 16 rows, and the rows of x are
// its 8 columns. A block takes a tile of 16 columns of the result at a time, and its warps share out K.
// It asks for its first weights before it waits for the kernel ahead of it, so that memory stays busy from
// one kernel to the next.
#pragma once

#include "../arch/pipeline.cuh"
#include "../arch/tensor_map.cuh"
#include "formats.cuh"

namespace stitch {

template <class Format>
struct Matrix {
  Format weights;
  int columns, first = 0;  // which of its columns are used. `first` is a multiple of 16.
};

enum class Left {
  in_place,  // x is `Rows` in global memory
  staged,    // x is prologue(row, staged), in which `RowThreads` store that row to shared memory
};

enum class Matrices {
  joined,  // their columns follow each other: epilogue(row, column, acc)
  gated,   // two alike, for one result: epilogue(row, column, first, second)
};

// A block takes BLOCK_M rows: a power of two up to 16. Further rows go to other blocks, which read the weights again.
template <class Format, int BLOCK_M, int K, Left kLeft, Matrices kKind = Matrices::joined>
class Gemv {
  using T = typename Format::Element;
  using Fragment = typename Format::Fragment;
  static_assert(K % Format::kChunk == 0 && BLOCK_M <= 16 && block_size % BLOCK_M == 0);

  static constexpr int BLOCK_N = 16, kWarps = block_size / 32, kRowMmas = (BLOCK_M + 7) / 8;
  static constexpr int kResults = kKind == Matrices::gated ? 2 : 1, kWarpsK = kWarps / kResults;

  // A warp goes through its part of K in rounds of kDepth chunks, and has the loads of kAhead rounds in flight.
  static constexpr int kChunks = K / Format::kChunk, kMostChunks = maximum(Format::kBytesInFlight / int(sizeof(Fragment)), 1);
  static constexpr int kRounds = (kChunks - 1) / (kWarpsK * maximum(kMostChunks / Format::kRoundsInFlight, 1)) + 1;
  static constexpr int kDepth = (kChunks - 1) / (kWarpsK * kRounds) + 1;
  static constexpr int kAhead = Format::kRoundsInFlight == 1 ? 1 : minimum(kMostChunks / kDepth, 4);

  // With several rounds in flight, no registers are left to fetch x from global memory ahead of its use.
  static constexpr bool kIsStaged = kLeft == Left::staged || (kAhead > 1 && BLOCK_M * K * sizeof(T) <= 32 << 10);

  // Staged rows lie 64 bytes past a multiple of 128 apart, so two that are read together share no bank.
  static constexpr int kPitch = ((K * sizeof(T) + 63) / 128 * 128 + 64) / sizeof(T);

 public:
  static constexpr int threads = block_size, blocks_per_sm = kAhead * kDepth * sizeof(Fragment) > 288 ? 1 : 2;  // by the registers that they take
  using RowThreads = ThreadGroup<threads / BLOCK_M>;

  // Each of `groups` has rows of its own, and may pick other weights. `columns` are those of each joined matrix.
  template <int kCount>
  static LaunchConfig config(cudaStream_t stream, int64_t groups, int64_t rows, const int (&columns)[kCount],
                             bool are_weights_settled) {
    int tiles = 0;
    for (int count : columns) tiles += count_tiles(count);
    const unsigned row_blocks = blocks_for(groups * count_row_blocks(rows), 1);
    // One block leaves room on its SM for the next kernel's. Two are worth more for a long stream, and where they
    // then have all the weights in registers before the wait. Codes need the warps of two, to be decoded in time.
    const int sms = Gpu::current().sm_count;
    const bool is_held_whole = kAhead * kRounds * BLOCK_M == 1 && tiles * row_blocks <= 2 * sms;
    const bool is_long = int64_t(tiles) * K * kResults >= 1 << 22;
    const int most = maximum(sms * (is_held_whole || is_long || Format::kHasCodes ? blocks_per_sm : 1) / int(row_blocks), 1);
    const int tiles_each = (tiles - 1) / most + 1;
    const int shared_bytes = kIsStaged ? BLOCK_M * kPitch * sizeof(T) : 0;
    return {dim3(row_blocks, (tiles - 1) / tiles_each + 1), threads, shared_bytes, stream, are_weights_settled};
  }

  __device__ static int64_t group(int64_t rows) { return blockIdx.x / unsigned(count_row_blocks(rows)); }

  // Waits for the kernel before it. The epilogue runs once for each result, in only some threads.
  template <class X, int kCount, class Epilogue>
  __device__ __forceinline__ static void run(int64_t rows, X x, const Matrix<Format> (&matrices)[kCount],
                                             Epilogue epilogue) {
    launch_dependents();
    int tiles = 0;
#pragma unroll
    for (int i = 0; i < kCount / kResults; ++i) tiles += count_tiles(matrices[i].columns);
    // A block's steps are the rounds of its first tile, then those of its second, and so on.
    const auto index_at = [](unsigned step) { return int(blockIdx.y + step / kRounds * gridDim.y); };
    const auto load_step = [&](Fragment (&fragments)[kDepth], unsigned step) {
      if (step == 0 || index_at(step) < tiles) load(fragments, find_tile(matrices, index_at(step)), step % kRounds);
    };
    Fragment fragments[kAhead][kDepth];
#pragma unroll
    for (int a = 0; a < kAhead; ++a) load_step(fragments[a], a);
    wait_for_inputs();

    const int64_t first_row = int64_t(blockIdx.x % unsigned(count_row_blocks(rows))) * BLOCK_M;
    const T* own_rows[kRowMmas];
    find_rows(own_rows, x, first_row, rows);

    __shared__ Partials partials[2];  // two, so that a tile needs only one barrier
    Quad acc[kRowMmas] = {};
#pragma unroll 1
    for (unsigned first = 0;; first += kAhead) {
#pragma unroll
      for (int a = 0; a < kAhead; ++a) {
        const unsigned step = first + a;
        multiply(acc, fragments[a], own_rows, step % kRounds);
        load_step(fragments[a], step + kAhead);
        if ((step + 1) % kRounds) continue;
        finish(acc, partials[step / kRounds % 2], find_tile(matrices, index_at(step)), first_row, rows, epilogue);
        if (index_at(step + 1) >= tiles) return;
      }
    }
  }

 private:
  struct Tile {
    Format weights;
    int first, last;  // the tile's first column in `weights`, and the last one there that is used at all
    int result;       // its first column in the result
  };
  using Partials = float[kWarps][BLOCK_M][BLOCK_N];

  __host__ __device__ static int count_tiles(int columns) { return (columns + BLOCK_N - 1) / BLOCK_N; }
  __host__ __device__ static int64_t count_row_blocks(int64_t rows) { return (rows + BLOCK_M - 1) / BLOCK_M; }
  __device__ static int own_chunk(int round, int i) { return (round * kWarpsK + int(threadIdx.x / 32 % kWarpsK)) * kDepth + i; }
  __device__ static bool exists(int chunk) { return kRounds * kWarpsK * kDepth == kChunks || chunk < kChunks; }

  // Of gated matrices, half the warps take each.
  template <int kCount>
  __device__ __forceinline__ static Tile find_tile(const Matrix<Format> (&matrices)[kCount], int index) {
    Matrix<Format> found = matrices[0];
    int before = 0;
#pragma unroll
    for (int i = 1; i < kCount; ++i) {
      if (kKind == Matrices::gated ? threadIdx.x < threads / 2 : index < count_tiles(found.columns)) break;
      if (kKind == Matrices::joined) index -= count_tiles(found.columns), before += found.columns;
      found = matrices[i];
    }
    return {found.weights, found.first + index * BLOCK_N, found.first + found.columns - 1, before + index * BLOCK_N};
  }

  // The rows of x that this lane brings to its MMAs. The last one stands in for any after it.
  template <class X>
  __device__ __forceinline__ static void find_rows(const T* (&own)[kRowMmas], X x, int64_t first_row, int64_t rows) {
    T* staged = reinterpret_cast<T*>(shared_memory());
    if constexpr (kIsStaged) {
      const int row = threadIdx.x / RowThreads::size;
      if constexpr (kLeft == Left::staged) x(minimum(first_row + row, rows - 1), staged + row * kPitch);
      else copy_row(x.data + minimum(first_row + row, rows - 1) * x.stride, staged + row * kPitch);
      __syncthreads();
    }
#pragma unroll
    for (int m = 0; m < kRowMmas; ++m) {
      const int row = (8 * m + lane_group()) % BLOCK_M;
      if constexpr (kIsStaged) own[m] = staged + row * kPitch;
      else own[m] = x.data + minimum(first_row + row, rows - 1) * x.stride;
    }
  }

  __device__ __forceinline__ static void copy_row(const T* from, T* to) {
    constexpr int kUnits = K * sizeof(T) / 16;
#pragma unroll
    for (int first = 0; first < kUnits; first += RowThreads::size) {
      const int unit = first + RowThreads::rank();
      if (kUnits % RowThreads::size == 0 || unit < kUnits) reinterpret_cast<uint4*>(to)[unit] = reinterpret_cast<const uint4*>(from)[unit];
    }
  }

  __device__ __forceinline__ static void load(Fragment (&fragments)[kDepth], const Tile& tile, int round) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int chunk = own_chunk(round, i);
      if (exists(chunk)) fragments[i] = tile.weights.load(tile.first, tile.last, chunk * Format::kChunk);
    }
  }

  __device__ __forceinline__ static void multiply(Quad (&acc)[kRowMmas], const Fragment (&fragments)[kDepth],
                                                  const T* const (&rows)[kRowMmas], int round) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int chunk = own_chunk(round, i);
#pragma unroll
      for (int m = 0; m < kRowMmas; ++m)
        if (exists(chunk)) Format::multiply(acc[m], fragments[i], rows[m] + chunk * Format::kChunk);
    }
  }

  // Adds up the warps' accumulators for the epilogue, and leaves them at zero.
  template <class Epilogue>
  __device__ __forceinline__ static void finish(Quad (&acc)[kRowMmas], Partials& partials, const Tile& tile, int64_t first_row,
                                                int64_t rows, Epilogue& epilogue) {
#pragma unroll
    for (int i = 0; i < 4 * kRowMmas; ++i) {
      const int row = i / 4 * 8 + 2 * own_quad() + i % 2;
      if (row < BLOCK_M) partials[threadIdx.x / 32][row][Format::column(i / 2 % 2)] = acc[i / 4][i % 4];
      acc[i / 4][i % 4] = 0;
    }
    __syncthreads();
    const int row = threadIdx.x / BLOCK_N, column = threadIdx.x % BLOCK_N;
    if (row >= BLOCK_M || first_row + row >= rows || column > tile.last - tile.first) return;
    Vec<float, 1> sums[kResults] = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sums[warp / kWarpsK][0] += partials[warp][row][column];
    if constexpr (kKind == Matrices::gated) epilogue(first_row + row, tile.result + column, sums[0], sums[1]);
    else epilogue(first_row + row, tile.result + column, sums[0]);
  }
};

}  // namespace stitch
