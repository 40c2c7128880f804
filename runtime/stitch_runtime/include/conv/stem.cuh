// A network's stem in one kernel: a 16-bit convolution of few channels, a scale and a shift for each
// filter, and an overlapping max pool. The convolution's result never leaves shared memory.
//
// Blocks are persistent, and keep their filters in shared memory. Images are channels-last, so what a
// row of a filter covers is contiguous. The pixels under a tile (the patch) are then a plain copy,
// which arrives during the tile before, and A's fragments are words of it.
#pragma once

#include "../arch/pairs.cuh"
#include "../arch/sm90.cuh"
#include "../gemm/packed.cuh"
#include "window.cuh"

namespace stitch {

struct StemShape {
  int64_t batch;
  struct { int64_t height, width; } image, convolved, pooled;
};

// A block makes tiles of TILE_H by TILE_W pooled pixels, for BLOCK_N of the filters. A row of an image
// must be whole chunks of 16 bytes.
template <class T, int CHANNELS, int FILTERS, class ConvH, class ConvW, class PoolH, class PoolW, int TILE_H,
          int TILE_W, int BLOCK_N>
struct StemConv {
  static constexpr int threads = 256, blocks_per_sm = 2, filter_blocks = ceil_div(FILTERS, BLOCK_N);
  // The tile before pooling. Its pixels are the MMA's rows.
  static constexpr int conv_h = PoolH::span(TILE_H), conv_w = PoolW::span(TILE_W);
  static constexpr int pass_rows = threads / 2, passes = ceil_div(conv_h * conv_w, pass_rows);
  // Along a row, in values: from one window to the next, and from a patch's start to its first window.
  static constexpr int step = ConvW::stride * CHANNELS, lead = floor_mod(ConvW::start(PoolW::start(0)) * CHANNELS, 8);
  // K has whole chunks for each row of a filter. They start on a word, and so `skew` values early.
  static constexpr int skew = lead % 2, row_end = skew + ConvW::taps * CHANNELS, row_chunks = ceil_div(row_end, 8);
  static constexpr int k_steps = ceil_div(ConvH::taps * row_chunks, 2);
  // Shared memory, in chunks: the weights, the tile before pooling, two patches, and the scales and shifts.
  static constexpr int patch_pitch = ceil_div(lead - skew + (conv_w - 1) * step, 8) + row_chunks;
  static constexpr int patch_chunks = ConvH::span(conv_h) * patch_pitch, patch_room = ceil_div(patch_chunks, 8) * 8;
  static constexpr int pixel_chunks = BLOCK_N / 8, weight_chunks = 2 * k_steps * BLOCK_N;
  static constexpr int patches_start = weight_chunks + passes * pass_rows * pixel_chunks;
  static constexpr int scales_start = patches_start + 2 * patch_room;
  static constexpr int shared_bytes = scales_start * 16 + 2 * BLOCK_N * sizeof(float);

  static_assert(sizeof(T) == 2 && FILTERS % 8 == 0, "a chunk is 8 filters of a pixel");
  static_assert(BLOCK_N == 32 || BLOCK_N == 64, "a thread has 8 of every 32 filters");
  static_assert(step % 2 == 0, "all windows start in the same half of a word");
  static_assert(TILE_W * PoolW::stride * step % 8 == 0, "all patches start at the same place in a chunk");
  static_assert(TILE_W % 2 == 0, "a thread pools two neighbours");

  static unsigned blocks(StemShape shape) {
    const int resident = maximum(Gpu::current().sm_count * blocks_per_sm / filter_blocks, 1);
    return minimum(blocks_for(count_tiles(shape), 1), unsigned(resident)) * filter_blocks;
  }

  // `packed` is a tile of B for each BLOCK_N filters, in an order that gives a thread runs of 8: see `convolve`.
  // epilogue(pixel, filter / WIDTH, results) takes WIDTH pooled results. Pixels count through the whole batch.
  template <int WIDTH, bool STARTS_NEXT, class Epilogue>
  __device__ __forceinline__ static void run(StemShape shape, const T* images, const T* packed, const float* scale,
                                             const float* shift, Epilogue epilogue) {
    const unsigned tiles = count_tiles(shape), stride = gridDim.x / filter_blocks;
    const int filter_block = blockIdx.x % filter_blocks, first_filter = filter_block * BLOCK_N;
    unsigned tile = blockIdx.x / filter_blocks;
    wait_for_inputs();
    if (STARTS_NEXT) launch_dependents();

    load_patch(shape, images, corner_of(shape, tile), patch(0));
    const uint4* weights = reinterpret_cast<const uint4*>(packed) + filter_block * weight_chunks;
    for (int i = threadIdx.x; i < weight_chunks; i += threads) copy_async(shared_memory() + i, weights + i);
    if (threadIdx.x < BLOCK_N) {
      const int filter = minimum(first_filter + int(threadIdx.x), FILTERS - 1);
      scales()[threadIdx.x] = scale[filter], shifts()[threadIdx.x] = shift[filter];
    }
    wait_async_copies();
#ifdef STITCH_SM90
    sm90::async_proxy_fence();
#endif

#pragma unroll 1
    for (int buffer = 0; tile < tiles; tile += stride, buffer ^= 1) {
      wait_async_copies();
      __syncthreads();
      if (tile + stride < tiles) load_patch(shape, images, corner_of(shape, tile + stride), patch(buffer ^ 1));
      const Corner corner = corner_of(shape, tile);
#pragma unroll 1
      for (int pass = 0; pass < passes; ++pass) convolve(shape, corner, patch(buffer), pass * pass_rows + own_row());
      __syncthreads();
      pool<WIDTH>(shape, corner, first_filter, epilogue);
    }
  }

 private:
  static constexpr bool is_bfloat16 = std::is_same_v<T, bfloat16>;
  static constexpr MmaPrecision P = is_bfloat16 ? MmaPrecision::bfloat16 : MmaPrecision::float16;
  static constexpr uint32_t minus_infinities = is_bfloat16 ? 0xff80ff80 : 0xfc00fc00;
  using Chunk = Vec<uint32_t, 4>;

  __device__ static uint4* patch(int buffer) { return shared_memory() + patches_start + buffer * patch_room; }
  __device__ static float* scales() { return reinterpret_cast<float*>(shared_memory() + scales_start); }
  __device__ static float* shifts() { return scales() + BLOCK_N; }

  // Of the tile before pooling. Odd pixels swap their halves, so that two neighbours' stores share no bank.
  __device__ static Chunk& convolved(unsigned pixel, unsigned chunk) {
    Chunk* all = reinterpret_cast<Chunk*>(shared_memory() + weight_chunks);
    return all[pixel * pixel_chunks + (chunk ^ pixel % 2 * 4 % pixel_chunks)];
  }

  __host__ __device__ static int64_t count_tiles(StemShape shape) {
    return shape.batch * ceil_div(shape.pooled.height, TILE_H) * ceil_div(shape.pooled.width, TILE_W);
  }

  __device__ static Corner corner_of(StemShape shape, unsigned tile) {
    return Corner::of<TILE_H, TILE_W>(tile, shape.pooled.height, shape.pooled.width);
  }

  // Starts the copy, which fills in the convolution's padding.
  __device__ __forceinline__ static void load_patch(StemShape shape, const T* images, Corner corner, uint4* to) {
    const int pitch = shape.image.width * CHANNELS / 8;
    const uint4* image = reinterpret_cast<const uint4*>(images) + corner.image * shape.image.height * pitch;
    const int top = ConvH::start(PoolH::start(corner.y));
    const int left = (ConvW::start(PoolW::start(corner.x)) * CHANNELS - lead) >> 3;
#pragma unroll
    for (int first = 0; first < patch_chunks; first += threads) {
      const int i = first + threadIdx.x, y = top + i / patch_pitch, x = left + i % patch_pitch;
      const bool is_inside = in_range(y, shape.image.height) && in_range(x, pitch);
      if (i < patch_chunks) copy_async(to + i, image + (is_inside ? y * pitch + x : 0), is_inside);
    }
  }

  // Keeps those of this thread's two values in a chunk that the filter covers. A weight of zero would not do:
  // times an infinity beside the window, it is NaN.
  __device__ static uint32_t mask(int chunk) {
    const int first = chunk * 8 + own_quad() * 2;
    const auto keeps = [](int i) { return i >= skew && i < row_end; };
    return (keeps(first) ? 0xffff : 0) | (keeps(first + 1) ? 0xffff0000 : 0);
  }

  // This thread's share of the pixels `first` and `first + 8`. Those in the pool's padding become minus infinity.
  __device__ __forceinline__ static void convolve(StemShape shape, Corner corner, const uint4* patch, int first) {
    FragmentA<P, k_steps> a = {};
    bool is_inside[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int pixel = minimum(first + row * 8, conv_h * conv_w - 1), y = pixel / conv_w, x = pixel % conv_w;
      is_inside[row] = in_range(PoolH::start(corner.y) + y, shape.convolved.height) &&
                       in_range(PoolW::start(corner.x) + x, shape.convolved.width);
      const uint32_t* window =
          reinterpret_cast<const uint32_t*>(patch + y * ConvH::stride * patch_pitch) + lead / 2 + x * (step / 2) + own_quad();
#pragma unroll
      for (int i = 0; i < ConvH::taps * row_chunks; ++i) {
        const int chunk = i % row_chunks;
        a.words[0][i / 2][i % 2 * 2 + row] = window[(i / row_chunks * patch_pitch + chunk) * 4] & mask(chunk);
      }
    }
    Accumulator<BLOCK_N> acc = {};
    mma<BLOCK_N>(acc, a, shared_memory(), false);

    // Out of every 32, B's column 8 * i + 2 * quad + j is filter 8 * quad + 2 * i + j.
#pragma unroll
    for (int part = 0; part < BLOCK_N / 32; ++part) {
      const int chunk = part * 4 + own_quad();
      const Vec<float, 8> scale = load<8>(scales() + chunk * 8), shift = load<8>(shifts() + chunk * 8);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto result = [&](int i) { return fmaf(acc(row, part * 2 + i / 4, i % 4), scale[i], shift[i]); };
        Chunk words;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t pair = pack_pair<T>(result(2 * i), result(2 * i + 1));
          words[i] = is_inside[row] ? pair : minus_infinities;
        }
        convolved(first + row * 8, chunk) = words;
      }
    }
  }

  template <int COUNT, class Source>
  __device__ __forceinline__ static Chunk largest(Source source) {
    Chunk result = source(0);
#pragma unroll
    for (int i = 1; i < COUNT; ++i) {
      const Chunk next = source(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) result[j] = max_pairs<T>(result[j], next[j]);
    }
    return result;
  }

  // A thread takes 8 filters of two neighbouring pixels, whose windows share columns.
  template <int WIDTH, class Epilogue>
  __device__ __forceinline__ static void pool(StemShape shape, Corner corner, int first_filter, Epilogue epilogue) {
    constexpr int pairs = TILE_W / 2, items = TILE_H * pairs * pixel_chunks;
#pragma unroll
    for (int first = 0; first < items; first += threads) {
      const unsigned item = first + threadIdx.x, chunk = item % pixel_chunks;
      const int y = item / pixel_chunks / pairs, x = item / pixel_chunks % pairs * 2, filter = first_filter + chunk * 8;
      if (item >= items || !is_in_image<TILE_H>(corner.y + y, shape.pooled.height)) continue;
      if (!is_in_image<BLOCK_N>(filter, FILTERS)) continue;
      const unsigned origin = y * PoolH::stride * conv_w + x * PoolW::stride;
      Chunk columns[PoolW::span(2)];
#pragma unroll
      for (int s = 0; s < PoolW::span(2); ++s)
        columns[s] = largest<PoolH::taps>([&](int r) { return convolved(origin + r * conv_w + s, chunk); });
      const int64_t pixel = (corner.image * shape.pooled.height + corner.y + y) * shape.pooled.width + corner.x + x;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (!is_in_image<TILE_W>(corner.x + x + side, shape.pooled.width)) continue;
        const auto values = unpack_pairs<T>(largest<PoolW::taps>([&](int s) { return columns[side * PoolW::stride + s]; }));
#pragma unroll
        for (int start = 0; start < 8; start += WIDTH) {
          Vec<float, WIDTH> some;
#pragma unroll
          for (int i = 0; i < WIDTH; ++i) some[i] = values[start + i];
          epilogue(pixel + side, unsigned(filter + start) / WIDTH, some);
        }
      }
    }
  }
};

}  // namespace stitch
