// Direct convolutions of stride 1 on tensor cores, with any prologue and epilogue.
//
// A block makes a small box of one image's results. It reads the pixels under that box (the halo)
// once, and keeps them in shared memory as 16-bit values. Each tap of the filter is then an MMA with
// the same pixels, shifted. A strided first layer runs here too, with a stride's pixels as channels.
//
// A narrow convolution has up to 8 channels, and so several taps in each step of K. All its weights are
// one stage, and it can be `split`.
#pragma once

#include "../gemm/underflow.cuh"

namespace stitch {

// Sizes along depth, height and width.
template <int D, int H, int W>
struct Box {
  static constexpr int volume = D * H * W;
  __host__ __device__ static constexpr int size(int axis) { return axis == 0 ? D : axis == 1 ? H : W; }
  // Where element `i` lies along an axis.
  __host__ __device__ static constexpr int place(int axis, int i) {
    return axis == 0 ? i / (H * W) : axis == 1 ? i / W % H : i % W;
  }
};

// What neighbouring threads read: whichever lies closer together in memory.
enum class Along { channels, pixels };

// `filters` and `channels` are those of one group. `sizes` are those of a result, after any pooling.
struct ConvShape {
  int64_t groups, batch, filters, channels, sizes[3];
};

// A block makes a `Tile` of pixels by BLOCK_N filters, each the maximum over a `Pool`. It holds BLOCK_K
// channels at a time, and STAGES stages of the weights with STAGE_TAPS taps in each.
template <MmaPrecision P, class Tile, class Taps, class Pool, int BLOCK_N, int BLOCK_K, int STAGE_TAPS, int STAGES>
struct DirectConv {
  static constexpr bool is_narrow = BLOCK_K == 4 || BLOCK_K == 8;
  static_assert(is_narrow || parts<P> == 1, "a long K would lose digits, as tensor cores round sums towards zero");
  static_assert(is_narrow || BLOCK_K == 16 || BLOCK_K == 32, "a thread's share of a pixel is one access of 8 or 16 bytes");
  static_assert(is_narrow ? STAGE_TAPS == Taps::volume : STAGES >= 2, "one stage has all, or fills while another is in use");
  static_assert(Taps::volume % STAGE_TAPS == 0, "every stage is full");
  static_assert(16 % Pool::volume == 0, "a pool lies within one warp's 16 rows");

  __host__ __device__ static constexpr int halo_size(int axis) {
    return Tile::size(axis) * Pool::size(axis) + Taps::size(axis) - 1;
  }
  using Halo = Box<halo_size(0), halo_size(1), halo_size(2)>;
  static constexpr int threads = 128 * ceil_div(Tile::volume * Pool::volume, 64), k_steps = ceil_div(BLOCK_K, 16);
  static constexpr int pixel_cells = is_narrow ? BLOCK_K / 4 : 4;  // the threads that share a pixel
  static constexpr int own_pixels = ceil_div(Halo::volume, threads / pixel_cells);  // that a thread loads
  static constexpr int taps = Taps::volume, stages_per_tile = taps / STAGE_TAPS;
  // A whole stage is one batch of MMAs where the registers for its fragments can be spared.
  static constexpr int mma_taps = STAGE_TAPS * k_steps <= (BLOCK_N > 96 && BLOCK_N <= 128 ? 5 : 8) ? STAGE_TAPS : 1;
  static constexpr int stage_steps = ceil_div(STAGE_TAPS * BLOCK_K, 16), narrow_mma_steps = 4 / parts<P>;
  using BTiles = TilesOfB<P, BLOCK_N, stage_steps * 16, STAGES, threads>;
  // Shared memory holds the pipeline, a `Summary` and the halo.
  static constexpr int halo_start = ceil_div(BTiles::Stages::bytes + 8, 128) * 128;
  static constexpr int shared_bytes = halo_start + own_pixels * threads * k_steps * parts<P> * 8;
  static constexpr int registers = BLOCK_N / 2 + (own_pixels + (is_narrow ? 4 : mma_taps)) * k_steps * 4 + 28;
  static constexpr int blocks_per_sm = maximum(65536 / threads / registers, 1);

  static unsigned blocks(ConvShape shape) {
    int64_t count = shape.groups * shape.batch * ceil_div(shape.filters, BLOCK_N);
    for (int axis = 0; axis < 3; ++axis) count *= ceil_div(shape.sizes[axis], Tile::size(axis));
    return blocks_for(count, 1);
  }

  // prologue(group, row, pixel, quad) gives four channels from 4 * quad on, for a pixel of the padded
  // image whose results start at `row`. It may be called again, so it must only read.
  // epilogue(group, row, filter / WIDTH, results) takes WIDTH results, each of them once.
  template <int WIDTH, Along LANES, class Prologue, class Epilogue>
  __device__ __forceinline__ static void run(ConvShape shape, const void* packed, Prologue prologue,
                                             Epilogue epilogue) {
    // ---- This block's tile ----
    unsigned block = blockIdx.x;
    const auto digit = [&](unsigned base) {
      const unsigned value = block % base;
      return block /= base, int(value);
    };
    const int first_filter = digit(ceil_div(shape.filters, BLOCK_N)) * BLOCK_N, group = digit(shape.groups);
    int corner[3];
#pragma unroll
    for (int axis = 2; axis >= 0; --axis)
      corner[axis] = digit(ceil_div(shape.sizes[axis], Tile::size(axis))) * Tile::size(axis);
    const int64_t first_row = block * shape.sizes[0] * shape.sizes[1] * shape.sizes[2];
    const int k_tiles = is_narrow ? 1 : shape.channels / BLOCK_K;
    const auto in_image = [&](int halo_pixel) {  // past the padding, it repeats the edge
      int pixel = 0;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const int size = shape.sizes[axis] * Pool::size(axis) + Taps::size(axis) - 1;
        pixel = pixel * size + minimum(corner[axis] * Pool::size(axis) + Halo::place(axis, halo_pixel), size - 1);
      }
      return pixel;
    };

    // ---- Loads: the halo into registers, and the weights into the pipeline ----
    const int quad = (LANES == Along::channels ? threadIdx.x : threadIdx.x / 32) % pixel_cells;
    const int first_pixel =
        LANES == Along::channels ? threadIdx.x / pixel_cells : threadIdx.x / (32 * pixel_cells) * 32 + threadIdx.x % 32;
    int pixels[own_pixels];
#pragma unroll
    for (int i = 0; i < own_pixels; ++i)
      pixels[i] = in_image(minimum(first_pixel + i * threads / pixel_cells, Halo::volume - 1));
    Values values;
    const auto load_halo = [&](int k_tile) {
#pragma unroll
      for (int i = 0; i < own_pixels * k_steps; ++i)
        values[i] = prologue(group, first_row, pixels[i / k_steps], (k_tile * k_steps + i % k_steps) * 4 + quad);
    };
    const int64_t k = shape.channels * Taps::volume;
    const Packed<P> b(packed, group, shape.filters, k);
    wait_for_inputs();
    load_halo(0);

    if (threadIdx.x == 0) *summary() = {};
    const BTiles b_tiles = {b, k_tiles * stages_per_tile, first_filter, 0, stage_steps * 16};
    b_tiles.start();
    const float b_loss = largest_of(b.losses().template lane_share<BLOCK_N>(first_filter));
    if (is_scaled<P>) block_barrier();  // for the summary

    // ---- Main loop ----
    const Cell* const own[2] = {halo() + own_pixel(0) * pixel_cells + own_quad() % pixel_cells,
                                halo() + own_pixel(1) * pixel_cells + own_quad() % pixel_cells};
    Accumulator<BLOCK_N> acc = {};
    Range range;
    Scale scale;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      if (is_scaled<P>) propose_scale(values, range, scale);
      b_tiles.advance(k_tile * stages_per_tile);
      if (is_scaled<P>) adopt_scale(scale, acc);
      store_halo(values, is_scaled<P> ? scale.factor() : 1, halo() + first_pixel * pixel_cells + quad);
      if (k_tile + 1 < k_tiles) load_halo(k_tile + 1);
      else if (is_out_of_range<P>(range, scale.limit())) atomicOr(&summary()->is_out_of_range, 1u);
      block_barrier();
#pragma unroll 1
      for (int stage = 0; stage < stages_per_tile; ++stage) {
        if (stage > 0) b_tiles.advance(k_tile * stages_per_tile + stage);
        const uint4* weights = b_tiles.wait(k_tile * stages_per_tile + stage);
        if constexpr (is_narrow) {
          multiply_narrow<0>(acc, own, weights);
        } else {
#pragma unroll
          for (int tap = 0; tap < STAGE_TAPS; tap += mma_taps) {
            auto a = shifted(own, stage * STAGE_TAPS, tap);
            mma<BLOCK_N>(acc, a, weights + tap * BLOCK_K / 8 * BLOCK_N, true);
          }
        }
      }
    }

    // ---- Epilogue ----
    int results[2] = {};  // where this thread's rows are in their image
    bool exists[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      exists[row] = own_result(row) < Tile::volume;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const int place = corner[axis] + Tile::place(axis, own_result(row));
        exists[row] &= place < shape.sizes[axis], results[row] = results[row] * shape.sizes[axis] + place;
      }
    }
    const float inverse = is_scaled<P> ? scale.inverse_for_a() : 1;
    Unscale unscale = {{inverse, inverse}, b.inverses()};
    if constexpr (is_scaled<P>) {
      const auto a = [&](int row, int i) {  // K is [channels / BLOCK_K][taps][BLOCK_K]
        constexpr int quads = BLOCK_K / 4;
        if (is_narrow && i >= Taps::volume * quads) return Quad{};
        const int pixel = in_image(own_pixel(row) + shift(i / quads % Taps::volume));
        return prologue(group, first_row, pixel, i / quads / Taps::volume * quads + i % quads);
      };
      const auto bound_of = [&](int row) {
        const float largest = summary()->largest ? scale.limit() : 0;
        return exists[row] ? RowBound::of(largest, scale.limit(), summary()->is_out_of_range) : RowBound();
      };
      repair_underflow(acc, unscale, summary()->is_out_of_range, b_loss, bound_of, a, b, first_filter, k);
    }
    if constexpr (Pool::volume > 1) pool(acc);
#pragma unroll
    for (int row = 0; row < (Pool::volume > 1 ? 1 : 2); ++row) {
      if (!exists[row] || place_in_pool(row) != 0) continue;
      finish_row<WIDTH>(acc, row, unscale, first_filter, shape.filters, [&](int filter, auto some) {
        epilogue(group, first_row + results[row], filter, some);
      });
    }
  }

 private:
  using Cell = Vec<uint32_t, 2 * k_steps * parts<P>>;  // one thread's channels of one pixel, part by part
  using Values = Vec<float, 4>[own_pixels * k_steps];
  struct Summary {       // of the pixels that the whole block has seen
    unsigned largest;    // the bits of the float that set the scale
    unsigned is_out_of_range;
  };

  __device__ static Cell* halo() { return reinterpret_cast<Cell*>(shared_memory() + halo_start / 16); }
  __device__ static Summary* summary() { return reinterpret_cast<Summary*>(halo()) - 1; }

  // A pool's pixels are a thread's two rows, and those of its neighbours.
  static constexpr int pool_threads = maximum(Pool::volume / 2, 1);
  __device__ static int own_result(int row) {
    return Pool::volume == 1 ? own_row() + row * 8 : threadIdx.x / 4 / pool_threads;
  }
  __device__ static int place_in_pool(int row) {
    return Pool::volume == 1 ? 0 : row * pool_threads + threadIdx.x / 4 % pool_threads;
  }

  // In the halo: the pixel under the first tap for one of this thread's rows, and how far on a tap's is.
  __device__ static int own_pixel(int row) {
    int pixel = 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int result = Tile::place(axis, minimum(own_result(row), Tile::volume - 1));
      pixel = pixel * halo_size(axis) + result * Pool::size(axis) + Pool::place(axis, place_in_pool(row));
    }
    return pixel;
  }
  __device__ static constexpr int shift(int tap) {
    return (Taps::place(0, tap) * halo_size(1) + Taps::place(1, tap)) * halo_size(2) + Taps::place(2, tap);
  }

  // A pixel feeds many rows of the MMA, so the block shares one scale. It keeps that until a value
  // outgrows it. A barrier lies between these two.
  __device__ static void propose_scale(const Values& values, Range& range, Scale scale) {
    range.include(values);
    if (range.largest() >= scale.limit() || scale.exponent == Scale::least_exponent)
      atomicMax(&summary()->largest, __float_as_uint(range.largest()));
  }

  __device__ static void adopt_scale(Scale& scale, Accumulator<BLOCK_N>& acc) {
    const Scale wider = Scale::of(__uint_as_float(summary()->largest), Scale::headroom);
    if (wider.exponent == scale.exponent) return;
#pragma unroll
    for (float& value : acc.values) value *= scale.ratio_to(wider);
    scale = wider;
  }

  __device__ static void store_halo(const Values& values, float factor, Cell* to) {
#pragma unroll
    for (int pixel = 0; pixel < own_pixels; ++pixel) {
      Cell cell;
#pragma unroll
      for (int i = 0; i < 2 * k_steps; ++i) {
        const Vec<float, 4>& four = values[pixel * k_steps + i / 2];
        convert_pair<P>(four[i % 2 * 2] * factor, four[i % 2 * 2 + 1] * factor, cell[i], cell[i + (parts<P> - 1) * 2]);
      }
      to[pixel * threads] = cell;
    }
  }

  // A's fragment for some taps. `first` starts a stage, so its shift and that of a tap within the
  // stage add up.
  __device__ static FragmentA<P, mma_taps * k_steps> shifted(const Cell* const (&own)[2], int first, int tap) {
    FragmentA<P, mma_taps * k_steps> a;
#pragma unroll
    for (int i = 0; i < 2 * mma_taps; ++i) {
      const Cell cell = own[i % 2][4 * (shift(first) + shift(tap + i / 2))];
#pragma unroll
      for (int j = 0; j < 2 * k_steps; ++j) a.words[0][i / 2 * k_steps + j / 2][j % 2 * 2 + i % 2] = cell[j];
    }
    return a;
  }

  // The steps of K from FIRST on. A row's four threads take neighbouring taps. Past the last tap they
  // bring zeros, since an infinity times a weight of zero is NaN.
  template <int FIRST>
  __device__ __forceinline__ static void multiply_narrow(Accumulator<BLOCK_N>& acc, const Cell* const (&own)[2],
                                                         const uint4* weights) {
    constexpr int steps = FIRST + narrow_mma_steps < stage_steps ? narrow_mma_steps : stage_steps - FIRST;
    constexpr int step_taps = 16 / BLOCK_K;
    const int own_tap = own_quad() / pixel_cells;
    FragmentA<P, steps> a;
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      const int tap = (FIRST + step) * step_taps;
      int further = 0;  // few steps differ in it, so they share their addresses
#pragma unroll
      for (int i = 1; i < step_taps; ++i) further = own_tap == i ? shift(tap + i) - shift(tap) : further;
      const bool exists = tap + step_taps <= Taps::volume || tap + own_tap < Taps::volume;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Cell cell = exists ? (own[row] + further * pixel_cells)[shift(tap) * pixel_cells] : Cell{};
#pragma unroll
        for (int i = 0; i < 2 * parts<P>; ++i) a.words[i / 2][step][i % 2 * 2 + row] = cell[i];
      }
    }
    mma<BLOCK_N>(acc, a, weights + place_in_b<P>(BLOCK_N, 0, 2 * FIRST), true);
    if constexpr (FIRST + steps < stage_steps) multiply_narrow<FIRST + steps>(acc, own, weights);
  }

  // No scale is negative, so the largest sum gives the largest result.
  __device__ static void pool(Accumulator<BLOCK_N>& acc) {
#pragma unroll
    for (int i = 0; i < BLOCK_N / 4; ++i) {
      float& largest = acc(0, i / 4, i % 4);
      largest = maximum(largest, acc(1, i / 4, i % 4));
#pragma unroll
      for (int apart = 4; apart < 4 * pool_threads; apart *= 2)
        largest = maximum(largest, __shfl_xor_sync(~0u, largest, apart));
    }
  }
};

}  // namespace stitch
