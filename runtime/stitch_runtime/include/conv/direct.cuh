// Convolutions of stride 1 on tensor cores, with any code before and after them.
//
// A block makes a small box of one image's results. It reads the pixels under that box once, and keeps
// them in shared memory as 16-bit values. Each tap of the filter is then the same pixels, shifted.
#pragma once

#include "../gemm/packed.cuh"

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

// `columns` and `channels` are those of one group. `sizes` are those of a result, after any pooling.
struct ConvShape {
  int64_t groups, count, columns, channels, sizes[3];
};

// A block makes a `Tile` of pixels by `BLOCK_N` filters, each the maximum over a `Pool`. It holds
// `BLOCK_K` channels (16 or 32) at a time, and `STAGES` stages of the weights with `Line` taps in each.
template <MmaPrecision T, class Tile, class Taps, class Pool, int BLOCK_N, int BLOCK_K, int Line, int STAGES>
struct DirectConv {
  __host__ __device__ static constexpr int reach(int axis) {
    return Tile::size(axis) * Pool::size(axis) + Taps::size(axis) - 1;
  }
  using Halo = Box<reach(0), reach(1), reach(2)>;
  static constexpr int threads = 128 * tiles_of(Tile::volume * Pool::volume, 64), steps = BLOCK_K / 16;
  static constexpr int slots = tiles_of(Halo::volume, threads / 4), lines = Taps::volume / Line;
  static constexpr int together = Line * steps <= (BLOCK_N > 96 && BLOCK_N <= 128 ? 5 : 8) ? Line : 1;
  using Ring = Pipeline<STAGES, Line * BLOCK_K / 8 * BLOCK_N, threads>;
  static constexpr int halo_start = tiles_of(Ring::bytes + 4, 128) * 128;
  static constexpr int shared_bytes = halo_start + slots * threads * steps * 8;
  static constexpr int registers = BLOCK_N / 2 + (slots + together) * steps * 4 + 28;
  static constexpr int blocks_per_sm = maximum(65536 / threads / registers, 1);
  static_assert(parts<T> == 1 && STAGES >= 2 && Taps::volume % Line == 0 && 16 % Pool::volume == 0);

  static unsigned blocks(ConvShape e) {
    int64_t count = e.groups * e.count * tiles_of(e.columns, BLOCK_N);
    for (int axis = 0; axis < 3; ++axis) count *= tiles_of(e.sizes[axis], Tile::size(axis));
    return blocks_for(count, 1);
  }

  // read(group, row, pixel, quad) gives channels 4 * quad and on, for a pixel of the padded image
  // whose results start at `row`. write(group, row, column / Width, sums) takes `Width` results.
  template <int Width, Along Lanes, class Read, class Write>
  __device__ __forceinline__ static void run(ConvShape e, const void* packed, Read read, Write write) {
    unsigned block = blockIdx.x;
    const auto digit = [&](unsigned base) {
      const unsigned value = block % base;
      return block /= base, int(value);
    };
    const int first_column = digit(tiles_of(e.columns, BLOCK_N)) * BLOCK_N, group = digit(e.groups);
    int corner[3];
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) corner[axis] = digit(tiles_of(e.sizes[axis], Tile::size(axis))) * Tile::size(axis);
    const int64_t first_row = block * e.sizes[0] * e.sizes[1] * e.sizes[2];
    const int chunks = e.channels / BLOCK_K;

    const int quad = Lanes == Along::channels ? own_quad() : threadIdx.x / 32 % 4;
    const int first_pixel = Lanes == Along::channels ? threadIdx.x / 4 : threadIdx.x / 128 * 32 + threadIdx.x % 32;
    int pixels[slots] = {};  // those that this thread reads. Past the padding, it repeats the edge.
#pragma unroll
    for (int i = 0; i < 3 * slots; ++i) {
      const int axis = i % 3, size = e.sizes[axis] * Pool::size(axis) + Taps::size(axis) - 1;
      const int place = Halo::place(axis, minimum(first_pixel + i / 3 * threads / 4, Halo::volume - 1));
      pixels[i / 3] = pixels[i / 3] * size + minimum(corner[axis] * Pool::size(axis) + place, size - 1);
    }
    Vec<float, 4> values[slots][steps];
    const auto fetch = [&](int chunk) {
#pragma unroll
      for (int i = 0; i < slots * steps; ++i)
        values[i / steps][i % steps] = read(group, first_row, pixels[i / steps], (chunk * steps + i % steps) * 4 + quad);
    };
    fetch(0);

    if (threadIdx.x == 0) *peak() = 0;
    const Packed<T> right(packed, group, e.columns, e.channels * Taps::volume);
    const Ring ring;
    const auto request = [&](int turn) {
      if (turn < chunks * lines) {
        ring.expect(turn, Line * BLOCK_K / 8 * right.length(first_column, BLOCK_N));
        right.template fetch<BLOCK_N, Line * BLOCK_K>(ring, turn, 0, first_column, int64_t(turn) * Line * BLOCK_K);
      }
      ring.commit();
    };
    const auto advance = [&](int turn) {  // all are done with the turn before this one
      ring.template wait_copies<STAGES - 2>();
      block_barrier();
      request(turn + STAGES - 1);
    };
    for (int turn = 0; turn < STAGES - 1; ++turn) request(turn);
    if (T == MmaPrecision::float16) block_barrier();

    const Cell* const own[2] = {halo() + own_pixel(0) * 4 + own_quad(), halo() + own_pixel(1) * 4 + own_quad()};
    Accumulator<BLOCK_N> sums = {};
    Scale scale;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (T == MmaPrecision::float16) offer(values, scale);
      advance(chunk * lines);
      if (T == MmaPrecision::float16) rescale(scale, sums);
      keep(values, T == MmaPrecision::float16 ? scale.factor() : 1, halo() + first_pixel * 4 + quad);
      if (chunk + 1 < chunks) fetch(chunk + 1);
      block_barrier();
#pragma unroll 1
      for (int line = 0; line < lines; ++line) {
        if (line > 0) advance(chunk * lines + line);
        const uint4* weights = ring.take(chunk * lines + line);
#pragma unroll
        for (int tap = 0; tap < Line; tap += together) {
          auto left = shifted(own, line * Line, tap);
          multiply<BLOCK_N>(sums, left, weights + tap * BLOCK_K / 8 * BLOCK_N, true);
        }
      }
    }

    if constexpr (Pool::volume > 1) pool(sums);
#pragma unroll
    for (int row = 0; row < (Pool::volume > 1 ? 1 : 2); ++row) {
      bool exists = own_result(row) < Tile::volume && own_place(row) == 0;
      int pixel = 0;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const int place = corner[axis] + Tile::place(axis, own_result(row));
        exists &= place < e.sizes[axis], pixel = pixel * e.sizes[axis] + place;
      }
      if (!exists) continue;
      hand_out<Width>(sums, row, T == MmaPrecision::float16 ? scale.left_inverse() : 1, right, first_column, e.columns,
                      [&](int column, auto results) { write(group, first_row + pixel, column, results); });
    }
  }

 private:
  using Cell = Vec<uint32_t, 2 * steps>;  // one thread's terms of one pixel
  using Values = Vec<float, 4>[slots][steps];

  __device__ static Cell* halo() { return reinterpret_cast<Cell*>(shared_memory() + halo_start / 16); }
  __device__ static unsigned* peak() { return reinterpret_cast<unsigned*>(halo()) - 1; }

  // A pool's pixels are a thread's two rows, and those of its neighbours.
  static constexpr int pooled = maximum(Pool::volume / 2, 1);
  __device__ static int own_result(int row) {
    return Pool::volume == 1 ? own_row() + row * 8 : threadIdx.x / 4 / pooled;
  }
  __device__ static int own_place(int row) { return Pool::volume == 1 ? 0 : row * pooled + threadIdx.x / 4 % pooled; }

  __device__ static int own_pixel(int row) {
    int pixel = 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int result = Tile::place(axis, minimum(own_result(row), Tile::volume - 1));
      pixel = pixel * reach(axis) + result * Pool::size(axis) + Pool::place(axis, own_place(row));
    }
    return pixel;
  }

  __device__ static constexpr int shift(int tap) {
    return (Taps::place(0, tap) * reach(1) + Taps::place(1, tap)) * reach(2) + Taps::place(2, tap);
  }

  // The block shares one scale, and keeps it until a value outgrows it. An infinity has no say, so
  // that it spoils only the results that it reaches.
  __device__ static void offer(const Values& values, Scale scale) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < slots * steps * 4; ++i) {
      const float value = values[i / 4 / steps][i / 4 % steps][i % 4];
      largest = fmaxf(largest, fmaf(value, 0, fabsf(value)));
    }
    if (largest >= scale.limit()) atomicMax(peak(), __float_as_uint(largest));
  }

  __device__ static void rescale(Scale& scale, Accumulator<BLOCK_N>& sums) {
    const Scale wider = Scale::of(__uint_as_float(*peak()), 4);
    if (wider.exponent == scale.exponent) return;
#pragma unroll
    for (float& sum : sums.values) sum *= Scale::power(127 + scale.exponent - wider.exponent);
    scale = wider;
  }

  __device__ static void keep(const Values& values, float factor, Cell* to) {
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      Cell cell;
#pragma unroll
      for (int i = 0; i < 2 * steps; ++i) {
        const Vec<float, 4>& four = values[slot][i / 2];
        narrow<T>(four[i % 2 * 2] * factor, four[i % 2 * 2 + 1] * factor, cell[i], cell[i]);
      }
      to[slot * threads] = cell;
    }
  }

  // `first` starts a line, so its shift and that of a tap within the line add up.
  __device__ static Fragments<T, together * steps> shifted(const Cell* const (&own)[2], int first, int tap) {
    Fragments<T, together * steps> left;
#pragma unroll
    for (int i = 0; i < 2 * together; ++i) {
      const Cell cell = own[i % 2][4 * (shift(first) + shift(tap + i / 2))];
#pragma unroll
      for (int j = 0; j < 2 * steps; ++j) left.words[0][i / 2 * steps + j / 2][j % 2 * 2 + i % 2] = cell[j];
    }
    return left;
  }

  // Scales are positive, so the largest sum gives the largest result.
  __device__ static void pool(Accumulator<BLOCK_N>& sums) {
#pragma unroll
    for (int i = 0; i < BLOCK_N / 4; ++i) {
      float& largest = sums(0, i / 4, i % 4);
      largest = maximum(largest, sums(1, i / 4, i % 4));
#pragma unroll
      for (int apart = 4; apart < 4 * pooled; apart *= 2) largest = maximum(largest, __shfl_xor_sync(~0u, largest, apart));
    }
  }
};

}  // namespace stitch
