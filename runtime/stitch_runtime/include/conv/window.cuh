// The geometry of a window that slides over an image.
#pragma once

#include "../base.cuh"

namespace stitch {

// Of a convolution or a pool, along one axis. The padding is that before it.
template <int TAPS, int STRIDE, int PADDING>
struct SlidingWindow {
  static constexpr int taps = TAPS, stride = STRIDE;
  // Where the window of a result starts, and how much those of `count` results cover.
  __host__ __device__ static constexpr int start(int result) { return result * STRIDE - PADDING; }
  __host__ __device__ static constexpr int span(int count) { return (count - 1) * STRIDE + TAPS; }
};

// For a position in a tile. It costs nothing where the tiles are whole.
template <int TILE>
__device__ bool is_in_image(int position, int size) { return size % TILE == 0 || position < size; }

// A tile's first pixel.
struct Corner {
  int image, y, x;

  // Tiles count across, then down, then through the batch.
  template <int TILE_H, int TILE_W>
  __device__ static Corner of(unsigned tile, int64_t height, int64_t width) {
    const unsigned down = (height + TILE_H - 1) / TILE_H, across = (width + TILE_W - 1) / TILE_W;
    return {int(tile / (down * across)), int(tile % (down * across) / across * TILE_H), int(tile % across * TILE_W)};
  }
};

}  // namespace stitch
