// The first half of an inverted residual block in one kernel: a 1x1 convolution that expands the channels,
// an activation, and a depthwise convolution. The expanded image never leaves shared memory.
//
// A block keeps the pixels under its tile (the patch) in registers, as rows of A, and goes through the
// expanded channels BLOCK_N at a time. Scaling and the repair of underflow are those of SmallKGemm.
// Where the patches of two tiles overlap, both expand those pixels.
#pragma once

#include "../arch/tensor_map.cuh"
#include "../gemm/gemm.cuh"
#include "window.cuh"

namespace stitch {

struct ExpandedShape {
  int64_t batch;
  struct { int64_t height, width; } image, result;
};

// From K channels to CHANNELS. A block makes TILE_H by TILE_W pixels, and a thread STRIP_H by STRIP_W at a time.
template <MmaPrecision P, int K, int CHANNELS, class Down, class Across, int TILE_H, int TILE_W, int STRIP_H,
          int STRIP_W, int BLOCK_N, int BLOCKS_PER_SM>
struct ExpandedDepthwise {
  static constexpr int threads = 256, blocks_per_sm = BLOCKS_PER_SM;
  static constexpr int k_steps = ceil_div(K, 16), n_tiles = ceil_div(CHANNELS, BLOCK_N);
  static constexpr int patch_w = Across::span(TILE_W), patch_pixels = Down::span(TILE_H) * patch_w;
  static constexpr int pass_rows = threads / 2, passes = ceil_div(patch_pixels, pass_rows), rows = passes * pass_rows;

  // What a row of A needs besides its fragment. It would cost too many registers.
  struct alignas(16) Row {
    float inverse;
    RowBound bound;
    int pixel;  // in its image, or -1 in the padding
  };

  // Shared memory: the tiles of B, the rows, and the expanded patch. That has a plane for every 16 channels,
  // each in the other half of the banks, so neither two pixels of a plane nor 32 channels of a pixel conflict.
  using BTiles = TilesOfB<P, BLOCK_N, 16 * k_steps, 2, threads>;
  static constexpr int rows_start = ceil_div(BTiles::Stages::bytes, 128) * 8, plane = (patch_pixels | 1) * 16;
  static constexpr int shared_bytes = (rows_start + rows) * 16 + BLOCK_N / 16 * plane * sizeof(float);

  static_assert(BLOCK_N == 32 || BLOCK_N == 64, "a thread keeps its channels from one strip to the next");
  static_assert(TILE_H % STRIP_H == 0 && TILE_W % STRIP_W == 0, "a tile is whole strips");

  // Blocks share out a tile's channels, as far as that fills the GPU for longer than it takes each to load the patch.
  static unsigned blocks(ExpandedShape shape) {
    const int64_t tiles = count_tiles(shape), resident = Gpu::current().sm_count * blocks_per_sm;
    const auto time = [&](int splits) {
      return ((tiles * splits + resident - 1) / resident) * (ceil_div(n_tiles, splits) + 2);
    };
    int best = 1;
    for (int splits = 2; splits <= n_tiles; ++splits)
      if (time(splits) < time(best)) best = splits;
    return blocks_for(tiles * best, 1);
  }

  // `prologue` is that of Gemm::run, with the images' pixels for rows. `activation` is like its epilogue, but
  // returns the EXPANDED_WIDTH values. `taps` is [Down::taps][Across::taps][CHANNELS].
  // epilogue(pixel, channel / WIDTH, sums) takes WIDTH results. Pixels count through the whole batch.
  template <int EXPANDED_WIDTH, int WIDTH, class Tap, class Prologue, class Activation, class Epilogue>
  __device__ __forceinline__ static void run(ExpandedShape shape, OperandB packed, const Tap* taps, Prologue prologue,
                                             Activation activation, Epilogue epilogue) {
    static_assert(CHANNELS % EXPANDED_WIDTH == 0 && CHANNELS % WIDTH == 0, "a pixel is whole vectors");
    wait_for_inputs();
    const unsigned tiles = count_tiles(shape);
    if (tiles == 0) return;
    const unsigned splits = gridDim.x / tiles, split = blockIdx.x % splits;
    const int first_tile = split * n_tiles / splits, count = (split + 1) * n_tiles / splits - first_tile;
    const Corner corner = Corner::of<TILE_H, TILE_W>(blockIdx.x / splits, shape.result.height, shape.result.width);
    const int64_t first_pixel = corner.image * shape.image.height * shape.image.width;
    const auto row_of = [&](int pixel) { return first_pixel + maximum(pixel, 0); };

    const Packed<P> b(packed, 0, CHANNELS, K);
    const BTiles b_tiles = {b, count, first_tile * BLOCK_N, BLOCK_N, 0};
    b_tiles.start();
    FragmentA<P, k_steps> a[passes];
    bool a_out_of_range = false;
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      a_out_of_range |= load_pass(shape, corner, pass, a[pass], [&](int pixel, int quad) {
        return prologue(0, row_of(pixel), 0, quad);
      });
    }

#pragma unroll 1
    for (int tile = 0; tile < count; ++tile) {
      const int first = (first_tile + tile) * BLOCK_N;
      const float b_loss = largest_of(b.losses().template lane_share<BLOCK_N>(first));
      b_tiles.advance(tile);
      const uint4* b_tile = b_tiles.wait(tile);

      // ---- Expand the patch ----
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        if (passes > 1) a[pass].redefine(uintptr_t(packed.packed) % 2);
        Accumulator<BLOCK_N> acc = {};
        __syncwarp();
        mma<BLOCK_N>(acc, a[pass], b_tile, false);
        Unscale unscale = {{own(pass, 0).inverse, own(pass, 1).inverse}, b.inverses()};
        const auto bound_of = [&](int row) { return own(pass, row).bound; };
        const auto exact = [&](int row, int quad) { return prologue(0, row_of(own(pass, row).pixel), 0, quad); };
        repair_underflow(acc, unscale, a_out_of_range, b_loss, bound_of, exact, b, first, K);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const int pixel = own(pass, row).pixel;
          finish_row<EXPANDED_WIDTH>(acc, row, unscale, first, CHANNELS, [&](int column, auto sums) {
            const auto values = activation(0, row_of(pixel), column, sums);
            if (pixel >= 0) put(place(pass, row), unsigned(column * EXPANDED_WIDTH) % BLOCK_N, values);
          });
        }
      }

      // ---- Convolve it ----
      const int channel = first + threadIdx.x % (BLOCK_N / WIDTH) * WIDTH;
      Vec<float, WIDTH> filter[Down::taps * Across::taps];
#pragma unroll
      for (int i = 0; i < Down::taps * Across::taps; ++i)
        filter[i] = load<WIDTH>(taps + i * CHANNELS + minimum(channel, CHANNELS - WIDTH));
      __syncthreads();
      if (is_in_image<BLOCK_N>(channel, CHANNELS)) convolve(shape, corner, channel, filter, epilogue);
      __syncwarp();
    }
  }

 private:
  __host__ __device__ static int64_t count_tiles(ExpandedShape shape) {
    return shape.batch * ceil_div(shape.result.height, TILE_H) * ceil_div(shape.result.width, TILE_W);
  }

  // Of one of this thread's two rows of A, in the patch.
  __device__ static int place(int pass, int row) { return pass * pass_rows + own_row() + row * 8; }
  __device__ static Row& own(int pass, int row) {
    return reinterpret_cast<Row*>(shared_memory() + rows_start)[place(pass, row)];
  }

  __device__ static float* expanded(int place, unsigned channel) {
    return reinterpret_cast<float*>(shared_memory() + rows_start + rows) + channel / 16 * plane + channel % 16 + place * 16;
  }

  template <int WIDTH>
  __device__ static void put(int place, int channel, const Vec<float, WIDTH>& values) {
    if constexpr (WIDTH == 4)  // nvcc would cut a struct into four stores
      *reinterpret_cast<float4*>(expanded(place, channel)) = {values[0], values[1], values[2], values[3]};
    else store(expanded(place, channel), values);
  }

  // Converts this thread's two rows, and says whether is_out_of_range holds for them. The padding is that of the
  // expanded image, so its zeros are written here once, and stay.
  template <class Source>
  __device__ __forceinline__ static bool load_pass(ExpandedShape shape, Corner corner, int pass,
                                                   FragmentA<P, k_steps>& a, Source source) {
    Vec<float, 4> values[2][k_steps];
    int pixels[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int at = place(pass, row), y = Down::start(corner.y) + at / patch_w, x = Across::start(corner.x) + at % patch_w;
      const bool is_inside = at < patch_pixels && in_range(y, shape.image.height) && in_range(x, shape.image.width);
      pixels[row] = is_inside ? y * int(shape.image.width) + x : -1;
#pragma unroll
      for (int step = 0; step < k_steps; ++step) values[row][step] = source(pixels[row], step * 4 + own_quad());
#pragma unroll
      for (int step = 0; step < BLOCK_N / 16; ++step)
        if (!is_inside && at < patch_pixels) put(at, step * 16 + own_quad() * 4, Vec<float, 4>{});
    }
    Range ranges[2];
    float inverses[2];
    convert_rows(values, a, ranges, inverses);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const RowBound bound = is_scaled<P> ? RowBound::of<P>(ranges[row], inverses[row]) : RowBound();
      if (own_quad() == 0) own(pass, row) = {inverses[row], bound, pixels[row]};
    }
    return is_out_of_range<P>(ranges, inverses);
  }

  // Each value under a strip is read once, for all the windows that hold it.
  template <int WIDTH, int TAPS, class Epilogue>
  __device__ __forceinline__ static void convolve(ExpandedShape shape, Corner corner, int channel,
                                                  const Vec<float, WIDTH> (&filter)[TAPS], Epilogue epilogue) {
    constexpr int lanes = BLOCK_N / WIDTH, across = TILE_W / STRIP_W, strips = TILE_H / STRIP_H * across;
#pragma unroll 1
    for (unsigned strip = threadIdx.x / lanes; strip < strips; strip += threads / lanes) {
      const int top = strip / across * STRIP_H, left = strip % across * STRIP_W;
      const auto exists = [&](int y, int x) {
        return is_in_image<TILE_H>(corner.y + top + y, shape.result.height) &&
               is_in_image<TILE_W>(corner.x + left + x, shape.result.width);
      };
      if (!exists(0, 0)) continue;
      const float* under = expanded(top * Down::stride * patch_w + left * Across::stride, unsigned(channel) % BLOCK_N);
      Vec<float, WIDTH> sums[STRIP_H * STRIP_W] = {};
#pragma unroll
      for (int y = 0; y < Down::span(STRIP_H); ++y) {
#pragma unroll
        for (int x = 0; x < Across::span(STRIP_W); ++x) {
          const Vec<float, WIDTH> value = load<WIDTH>(under + (y * patch_w + x) * 16);
#pragma unroll
          for (int i = 0; i < STRIP_H * STRIP_W; ++i) {
            const int r = y - i / STRIP_W * Down::stride, s = x - i % STRIP_W * Across::stride;
            if (!in_range(r, Down::taps) || !in_range(s, Across::taps)) continue;
#pragma unroll
            for (int c = 0; c < WIDTH; ++c) sums[i][c] += value[c] * filter[r * Across::taps + s][c];
          }
        }
      }
      const int64_t pixel = (corner.image * shape.result.height + corner.y + top) * shape.result.width + corner.x + left;
#pragma unroll
      for (int i = 0; i < STRIP_H * STRIP_W; ++i)
        if (exists(i / STRIP_W, i % STRIP_W))
          epilogue(pixel + i / STRIP_W * shape.result.width + i % STRIP_W, unsigned(channel) / WIDTH, sums[i]);
    }
  }
};

}  // namespace stitch
