// A float16 convolution that has TF32's accuracy or nearly float32's, as each launch chooses.
//
// cuDNN computes small batches in true float32 even where TF32 is allowed. To follow it, the same main loop
// runs over a K that is three times as long. With each value cut into a high part, which float16 holds
// exactly, and the low rest, the passes are low A by high B, high by low, and high by high. The small ones
// come first, because tensor cores round the running sum towards zero.
//
// The weights are packed for one pass, and after that for three.
#pragma once

#include "../gemm/gemm.cuh"
#include "direct.cuh"

namespace stitch {

// Quad `quad` of an operand's three passes, of which `low_pass` has the low parts. `values` gives those of
// the operand itself, whose K is `k`. Each pass is padded to 16, and past the last there are zeros.
template <class Values>
__device__ __forceinline__ Quad three_pass_quad(int quad, int64_t k, int low_pass, Values values) {
  const unsigned quads = ceil_div(k, 16) * 4, pass = quad / quads;
  return each(values(int(quad % quads)), [&](float value) {
    const float high = cut_to_tf32(value);
    return pass == low_pass ? value - high : pass < 3 ? high : 0;
  });
}

__device__ inline int64_t three_pass_k(int64_t k) { return 3 * ceil_div(k, 16) * 16; }

// Where the weights for three passes start: past the last group of those for one.
__device__ inline const void* three_pass_weights(const void* packed, int64_t groups, int64_t n, int64_t k) {
  return Packed<MmaPrecision::float16>(packed, groups, n, k).data;
}

// Follows `pack`, with the same arguments.
template <int THREADS, class Prologue>
__device__ void pack_three_passes(int64_t groups, int64_t n, int64_t k, const void* out, Prologue prologue) {
  const auto parts = [&](int64_t group, int64_t column, int quad) {
    return three_pass_quad(quad, k, 1, [&](int own) { return prologue(group, column, own); });
  };
  pack<MmaPrecision::float16, THREADS>(groups, n, three_pass_k(k), three_pass_weights(out, groups, n, k), parts);
}

// Runs `Tiles` in one pass if `uses_tf32`, and else in three. The other arguments are those of Tiles::run.
template <class Tiles, int BLOCK_K>
struct OneOrThreePasses {
  // For a Gemm.
  template <int WIDTH, class Prologue, class Epilogue>
  __device__ __forceinline__ static void run(bool uses_tf32, GemmShape shape, const void* packed, Prologue prologue,
                                             Epilogue epilogue) {
    if (uses_tf32) return Tiles::template run<WIDTH>(shape, packed, prologue, epilogue);
    constexpr int tile = BLOCK_K / 4;
    const auto parts = [&](int64_t group, int64_t row, int k_tile, int quad) {
      const auto values = [&](int own) { return prologue(group, row, own / tile, own % tile); };
      return three_pass_quad(k_tile * tile + quad, shape.k, 0, values);
    };
    const GemmShape longer = {shape.groups, shape.m, shape.n, three_pass_k(shape.k)};
    Tiles::template run<WIDTH>(longer, three_pass_weights(packed, shape.groups, shape.n, shape.k), parts, epilogue);
  }

  // For a DirectConv.
  template <int WIDTH, Along LANES, class Prologue, class Epilogue>
  __device__ __forceinline__ static void run(bool uses_tf32, ConvShape shape, const void* packed, Prologue prologue,
                                             Epilogue epilogue) {
    static_assert(!Tiles::is_narrow, "a narrow convolution has one K tile, and can be `split` instead");
    if (uses_tf32) return Tiles::template run<WIDTH, LANES>(shape, packed, prologue, epilogue);
    const auto parts = [&](int64_t group, int64_t row, int pixel, int quad) {
      return three_pass_quad(quad, shape.channels, 0, [&](int own) { return prologue(group, row, pixel, own); });
    };
    ConvShape longer = shape;
    longer.channels *= 3;
    const void* weights = three_pass_weights(packed, shape.groups, shape.filters, shape.channels * Tiles::taps);
    Tiles::template run<WIDTH, LANES>(longer, weights, parts, epilogue);
  }
};

}  // namespace stitch
