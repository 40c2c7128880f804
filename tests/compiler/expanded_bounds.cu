// Runs conv/expanded.cuh on buffers of exactly their size, for AddressSanitizer.
#include <vector>

#include "abi.h"
#include "conv/expanded.cuh"

using namespace stitch;

template <MmaPrecision P>
__global__ void pack_kernel(void* out, const float* weight, int n, int k) {
  pack<P, 1>(1, n, k, out, [&](int64_t, int64_t column, int quad) {
    return load_if<4>(quad * 4 < k, weight + column * k + quad * 4);
  });
}

template <class Tiles, int WIDTH>
__global__ void fused_kernel(float* out, const float* x, const void* packed, const float* bias, const float* taps,
                             ExpandedShape shape, int n, int k) {
  const auto prologue = [&](int64_t, int64_t row, int, int quad) {
    return load_if<4>(quad * 4 < k, x + row * k + quad * 4);
  };
  const auto activation = [&](int64_t, int64_t, int column, Vec<float, WIDTH> sums) {
    for (int i = 0; i < WIDTH; ++i) sums[i] += bias[column * WIDTH + i];
    return sums;
  };
  const auto epilogue = [&](int64_t row, int column, Vec<float, WIDTH> sums) {
    store(out + row * n + column * WIDTH, sums);
  };
  Tiles::template run<WIDTH, WIDTH>(shape, packed, taps, prologue, activation, epilogue);
}

// The second image has a huge channel without weights, so its results are right only after the repair.
// One weight underflows too. Gives the number of wrong results.
template <MmaPrecision P, int K, int N, int TAPS, int STRIDE, int WIDTH, int... TILE>
int count_wrong(int h, int w, int splits, int missing_bytes) {
  using Window = SlidingWindow<TAPS, STRIDE, TAPS / 2>;
  using Tiles = ExpandedDepthwise<P, K, N, Window, Window, TILE..., 1>;
  constexpr int tile[] = {TILE...};
  const int down = (h - 1) / STRIDE + 1, across = (w - 1) / STRIDE + 1;
  std::vector<float> x(2 * h * w * K, 1), weight(N * K, 1), bias(N, 2), taps(TAPS * TAPS * N, 1);
  std::vector<float> out(2 * down * across * N);
  std::vector<uint4> packed((Tiles::k_steps * 2 * (parts<P> + 2) + 1) * ceil_div(N, 16) * 16);
  for (int pixel = h * w; pixel < 2 * h * w; ++pixel) x[pixel * K] = 1e15f;
  for (int column = 0; column < N; ++column) weight[column * K] = 0;
  weight[(N - 1) * K] = 1e-30f;

  pack_kernel<P><<<1, block_size>>>(packed.data(), weight.data(), N, K);
  const unsigned blocks = 2 * ceil_div(down, tile[0]) * ceil_div(across, tile[1]) * splits;
  fused_kernel<Tiles, WIDTH><<<blocks, Tiles::threads, Tiles::shared_bytes - missing_bytes>>>(
      out.data(), x.data(), packed.data(), bias.data(), taps.data(), ExpandedShape{2, {h, w}, {down, across}}, N, K);

  const auto inside = [](int result, int size) {
    return minimum(Window::start(result) + TAPS, size) - maximum(Window::start(result), 0);
  };
  int wrong = 0;
  for (int i = 0; i < out.size(); ++i)
    wrong += out[i] != inside(i / N / across % down, h) * inside(i / N % across, w) * (K + 1);
  return wrong;
}

// In each, the last tile of channels and the last pass are partly empty.
extern "C" STITCH_API int count_all_wrong(int missing_bytes) {
  return count_wrong<MmaPrecision::float16, 24, 72, 5, 2, 2, 6, 14, 3, 2, 32>(13, 27, 1, missing_bytes) +
         count_wrong<MmaPrecision::split, 4, 67, 3, 1, 1, 3, 5, 3, 1, 64>(4, 3, 2, missing_bytes) +
         count_wrong<MmaPrecision::bfloat16, 8, 12, 3, 2, 4, 2, 2, 1, 2, 32>(5, 5, 1, missing_bytes);
}
