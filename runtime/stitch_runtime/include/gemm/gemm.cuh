// GEMMs and implicit-GEMM convolutions on tensor cores, with any prologue and epilogue.
//
// B is packed ahead (packed.cuh). A goes from the prologue straight into registers, so it can be a
// window of an image, a concatenation, a norm or an activation, at no pass over memory of its own.
#pragma once

#include "planar.cuh"
#include "underflow.cuh"

namespace stitch {

// `groups` GEMMs of [m, k] by [k, n].
struct GemmShape {
  int64_t groups, m, n, k;
};

// Loads a thread's two rows of one K tile of A. Rows past `m` repeat the last.
template <int K_STEPS, class Prologue>
__device__ __forceinline__ void load_rows(Vec<float, 4> (&values)[2][K_STEPS], Prologue prologue, unsigned group,
                                          int64_t first_row, int64_t m, int k_tile) {
#pragma unroll
  for (int i = 0; i < 2 * K_STEPS; ++i)
    values[i / K_STEPS][i % K_STEPS] =
        prologue(group, minimum(first_row + i / K_STEPS * 8, m - 1), k_tile, i % K_STEPS * 4 + own_quad());
}

// Repairs a thread's share of a tile, as repair_underflow says, and hands it to the epilogue.
template <int WIDTH, int BLOCK_K, MmaPrecision P, int BLOCK_N, class Bounds, class Prologue, class Epilogue>
__device__ __forceinline__ void finish_tile(Accumulator<BLOCK_N>& acc, Unscale unscale, bool a_out_of_range,
                                            float b_loss, Bounds bound_of, const Packed<P>& b, GemmShape shape,
                                            unsigned group, int64_t first_row, int first_column, Prologue prologue,
                                            Epilogue epilogue) {
  const auto a = [&](int row, int quad) {
    return prologue(group, minimum(first_row + row * 8, shape.m - 1), quad / (BLOCK_K / 4), quad % (BLOCK_K / 4));
  };
  repair_underflow(acc, unscale, a_out_of_range, b_loss, bound_of, a, b, first_column, shape.k);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (first_row + row * 8 >= shape.m) break;
    finish_row<WIDTH>(acc, row, unscale, first_column, shape.n, [&](int column, auto results) {
      epilogue(group, first_row + row * 8, column, results);
    });
  }
}

// A block makes BLOCK_M by BLOCK_N results, from BLOCK_K of K at a time, with STAGES tiles of B in
// shared memory. Each warpgroup takes 64 rows.
template <MmaPrecision P, int BLOCK_M, int BLOCK_N, int BLOCK_K, int STAGES>
struct Gemm {
  static_assert(BLOCK_M == 64 || BLOCK_M == 128, "a block has one or two warpgroups");
  static_assert(BLOCK_N % 16 == 0 && BLOCK_K % 16 == 0, "an MMA is 16 wide and 16 deep");
  static_assert(STAGES >= 2, "one stage fills while another is in use");

  static constexpr int threads = 2 * BLOCK_M, k_steps = BLOCK_K / 16;
  using BTiles = TilesOfB<P, BLOCK_N, BLOCK_K, STAGES, threads>;
  static constexpr int shared_bytes = BTiles::Stages::bytes;
  // The accumulator and A's fragment for each part, the next K tile of A as float32, and the rest.
  static constexpr int registers = (BLOCK_N / 2 + BLOCK_K / 4) * parts<P> + BLOCK_K / 2 + 48;
  static constexpr int blocks_per_sm = maximum(65536 / threads / registers, 1);

  static unsigned blocks(int64_t groups, int64_t m, int64_t n) {
    return blocks_for(groups * ceil_div(m, BLOCK_M) * ceil_div(n, BLOCK_N), 1);
  }

  // prologue(group, row, k_tile, quad) gives four values of A from k_tile * BLOCK_K + 4 * quad on, and
  // 0 for those past K. It may be called again for the same values, so it must only read.
  // epilogue(group, row, column / WIDTH, results) takes WIDTH results, each of them once.
  template <int WIDTH, class Prologue, class Epilogue>
  __device__ __forceinline__ static void run(GemmShape shape, OperandB packed, Prologue prologue, Epilogue epilogue) {
    // ---- This block's tile ----
    // Blocks that run together take a band of rows, so that they share both operands in L2.
    constexpr unsigned band = 1024 / BLOCK_M;
    const unsigned m_tiles = ceil_div(shape.m, BLOCK_M), n_tiles = ceil_div(shape.n, BLOCK_N);
    const unsigned group = shape.groups == 1 ? 0 : blockIdx.x / (m_tiles * n_tiles);
    const unsigned tile = blockIdx.x - group * m_tiles * n_tiles, top = tile / (band * n_tiles) * band;
    const unsigned height = minimum(m_tiles - top, band), within = tile - top * n_tiles;
    const int64_t first_row = int64_t(top + within % height) * BLOCK_M + own_row();
    const int first_column = within / height * BLOCK_N, k_tiles = ceil_div(shape.k, BLOCK_K);

    // ---- Loads: B into the pipeline, and A into registers ----
    const Packed<P> b(packed, group, shape.n, shape.k);
    const BTiles b_tiles = {b, k_tiles, first_column, 0, BLOCK_K};
    wait_for_inputs();
    b_tiles.start();
    Vec<float, 4> next_a[2][k_steps];
    load_rows(next_a, prologue, group, first_row, shape.m, 0);
    const float b_loss = largest_of(b.losses().template lane_share<BLOCK_N>(first_column));

    // ---- Main loop ----
    // The second warpgroup runs half an iteration behind, so that one converts during the other's MMAs.
    const bool lags = BLOCK_M > 64 && __shfl_sync(~0u, threadIdx.x / 128, 0);
    if (lags) b_tiles.advance(0);
    Accumulator<BLOCK_N> acc = {}, partial = {};
    Range ranges[2];
    Scale scales[2];
    float inverses[2] = {1, 1};
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      FragmentA<P, k_steps> a;
      if constexpr (keeps_scale) convert_under_kept_scale(next_a, a, ranges, scales, acc);
      else convert_rows(next_a, a, ranges, inverses);
      if (k_tile + 1 < k_tiles) load_rows(next_a, prologue, group, first_row, shape.m, k_tile + 1);
      if (!lags) b_tiles.advance(k_tile);
      mma<BLOCK_N>(promotes ? partial : acc, a, b_tiles.wait(k_tile), !promotes);
      if (lags && k_tile + 1 < k_tiles) b_tiles.advance(k_tile + 1);
      if constexpr (promotes) {
#pragma unroll
        for (int i = 0; i < BLOCK_N / 2; ++i) acc.values[i] += partial.values[i] * inverses[acc.row_of(i)];
      }
    }

    // ---- Epilogue ----
    if constexpr (keeps_scale) inverses[0] = scales[0].inverse_for_a(), inverses[1] = scales[1].inverse_for_a();
    const Unscale unscale = {{promotes ? 1 : inverses[0], promotes ? 1 : inverses[1]}, b.inverses()};
    const auto bound_of = [&](int row) { return RowBound::of<P>(ranges[row], inverses[row]); };
    finish_tile<WIDTH, BLOCK_K>(acc, unscale, is_out_of_range<P>(ranges, inverses), b_loss, bound_of, b, shape, group,
                                first_row, first_column, prologue, epilogue);
  }

 private:
  // Tensor cores round their sums towards zero, and over a long K that drift would cost float32's
  // accuracy. So `split` adds each K tile's sums on the CUDA cores, and unscales them on the way.
  static constexpr bool promotes = P == MmaPrecision::split;
  // `float16` stays in the tensor cores, so its accumulator is under the rows' scales.
  static constexpr bool keeps_scale = P == MmaPrecision::float16;

  // Keeps each row's scale until a value outgrows it, and then rescales the accumulator.
  __device__ static void convert_under_kept_scale(const Vec<float, 4> (&values)[2][k_steps], FragmentA<P, k_steps>& to,
                                                  Range (&ranges)[2], Scale (&scales)[2], Accumulator<BLOCK_N>& acc) {
    ranges[0].include(values[0]), ranges[1].include(values[1]);
    if (__any_sync(~0u, ranges[0].largest() >= scales[0].limit() || ranges[1].largest() >= scales[1].limit())) {
      float ratios[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Scale wider = Scale::of(over_row(ranges[row].largest(), MaxNumber()), Scale::headroom);
        ratios[row] = scales[row].ratio_to(wider), scales[row] = wider;
      }
#pragma unroll
      for (int i = 0; i < BLOCK_N / 2; ++i) acc.values[i] *= ratios[acc.row_of(i)];
    }
#pragma unroll
    for (int i = 0; i < 2 * k_steps; ++i)
      to.set(i / k_steps, i % k_steps, values[i / k_steps][i % k_steps], scales[i / k_steps].factor());
  }
};

// For a K of one tile, where starting a block would take longer than its work. A block keeps its 64
// rows of A in registers, and goes through all of N, BLOCK_N at a time.
template <MmaPrecision P, int BLOCK_N, int BLOCK_K, Planar PLANAR = Planar::neither>
struct SmallKGemm {
  static_assert(BLOCK_N % 16 == 0 && BLOCK_K % 16 == 0, "an MMA is 16 wide and 16 deep");

  static constexpr int BLOCK_M = 64, threads = 128, k_steps = BLOCK_K / 16;
  using BTiles = TilesOfB<P, BLOCK_N, BLOCK_K, 2, threads>;
  static constexpr bool is_a_planar = PLANAR == Planar::a || PLANAR == Planar::both;
  static constexpr bool is_result_planar = PLANAR == Planar::result || PLANAR == Planar::both;
  // One tile serves A and then each tile of results. The barrier in `advance` frees it for the next.
  using Transposed = PlanarTile<maximum(is_a_planar * BLOCK_K, is_result_planar * BLOCK_N)>;
  static constexpr int shared_bytes = BTiles::Stages::bytes + Transposed::bytes;
  // A as float32 is dead before the accumulator is needed.
  static constexpr int registers =
      maximum(BLOCK_N / 2 + 16, BLOCK_K / 2) + BLOCK_K / 4 * parts<P> + (BLOCK_K > 96 ? 32 : 40);
  static constexpr int blocks_per_sm = 65536 / threads / registers;

  static unsigned blocks(int64_t groups, int64_t m, int64_t) { return blocks_for(groups * ceil_div(m, BLOCK_M), 1); }

  // As Gemm::run.
  template <int WIDTH, class Prologue, class Epilogue>
  __device__ __forceinline__ static void run(GemmShape shape, OperandB packed, Prologue prologue, Epilogue epilogue) {
    // ---- Loads ----
    const unsigned group = blockIdx.x % unsigned(shape.groups);
    const int64_t top = int64_t(blockIdx.x / unsigned(shape.groups)) * BLOCK_M, first_row = top + own_row();
    const int64_t planar_row = top + Transposed::row();
    const Transposed transposed = {reinterpret_cast<Vec<float, 4>*>(shared_memory() + BTiles::Stages::bytes / 16)};
    const Packed<P> b(packed, group, shape.n, shape.k);
    wait_for_inputs();
    Vec<float, 4> values[2][k_steps];
    if constexpr (is_a_planar) {
#pragma unroll
      for (int i = 0; i < 2 * k_steps; ++i)
        values[i / k_steps][i % k_steps] = prologue(group, minimum(planar_row, shape.m - 1), 0, Transposed::quad(i));
    } else {
      load_rows(values, prologue, group, first_row, shape.m, 0);
    }

    const int n_tiles = ceil_div(shape.n, BLOCK_N);
    const BTiles b_tiles = {b, n_tiles, 0, BLOCK_N, 0};
    b_tiles.start();
    auto losses = b.losses().template lane_share<BLOCK_N>(0);
    if constexpr (is_a_planar) transposed.to_mma_order(values);
    FragmentA<P, k_steps> a;
    Range ranges[2];
    Unscale unscale = {{}, b.inverses()};
    convert_rows(values, a, ranges, unscale.rows);
    // The vote makes ptxas finish the ranges here. It would otherwise hold their inputs into the MMA.
    const bool a_out_of_range = is_scaled<P> && __any_sync(~0u, is_out_of_range<P>(ranges, unscale.rows));
    const auto bound_of = [&](int row) { return RowBound::of<P>(ranges[row], unscale.rows[row]); };

    // ---- An MMA and an epilogue for each tile of N ----
#pragma unroll 1
    for (int n_tile = 0; n_tile < n_tiles; ++n_tile) {
      b_tiles.advance(n_tile);
      Accumulator<BLOCK_N> acc = {};
      mma<BLOCK_N>(acc, a, b_tiles.wait(n_tile), false);
      const float b_loss = largest_of(losses);
      losses = b.losses().template lane_share<BLOCK_N>((n_tile + 1) * BLOCK_N);
      const auto keep = [&](unsigned, int64_t row, int quad, Vec<float, 4> results) {
        transposed.at(row - top, quad - n_tile * (BLOCK_N / 4)) = results;
      };
      if constexpr (is_result_planar) {
        finish_tile<4, BLOCK_K>(acc, unscale, a_out_of_range, b_loss, bound_of, b, shape, group, first_row,
                                n_tile * BLOCK_N, prologue, keep);
        __syncthreads();
        const auto finish = [&](int column, auto results) { epilogue(group, planar_row, column, results); };
        if (planar_row < shape.m) transposed.template hand_out<WIDTH, BLOCK_N>(n_tile * BLOCK_N, shape.n, finish);
      } else {
        finish_tile<WIDTH, BLOCK_K>(acc, unscale, a_out_of_range, b_loss, bound_of, b, shape, group, first_row,
                                    n_tile * BLOCK_N, prologue, epilogue);
      }
    }
  }
};

}  // namespace stitch
