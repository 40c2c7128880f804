// The right operand of a tensor-core product, in the form that its tiles have in shared memory.
#pragma once

#include "../arch/mma.cuh"
#include "../arch/pipeline.cuh"

namespace stitch {

__host__ __device__ constexpr int64_t tiles_of(int64_t count, int tile) { return (count + tile - 1) / tile; }

// The power of two that brings values up to `largest` just inside float16's range.
struct Scale {
  int exponent = 29;  // as float32 stores it

  __device__ static Scale of(float largest, int headroom = 0) {
    return {clamp(int(__float_as_uint(largest) >> 23) + headroom, 29, 254)};
  }

  __device__ static float power(int stored) { return __uint_as_float(maximum(stored, 0) << 23); }
  __device__ float factor() const { return power(268 - exponent); }  // to below 2^15
  __device__ float limit() const { return power(exponent + 1); }
  // The inverses of a left and a right operand's factors, with 2^14 moved between them so that a
  // running sum has the range of the result.
  __device__ float left_inverse() const { return power(exponent - 28); }
  __device__ float right_inverse() const { return power(exponent); }
};

// The largest magnitude among a thread's values, NaN aside.
template <int Count>
__device__ float magnitude(const Vec<float, 4> (&values)[Count]) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 4 * Count; ++i) largest = fmaxf(largest, fabsf(values[i / 4][i % 4]));
  return largest;
}

// Combines the four threads that share a row.
template <class Combine>
__device__ float over_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

// One matrix of `columns` by `depth`, both padded to 16, out of several:
// [depth / 8][parts][columns] of 16 bytes, and then one more line that holds each column's scale.
template <MmaPrecision T>
struct Packed {
  int64_t columns, slabs;
  uint4* data;

  __device__ Packed(const void* all, int64_t group, int64_t real_columns, int64_t depth)
      : columns(tiles_of(real_columns, 16) * 16), slabs(tiles_of(depth, 16) * 2),
        data((uint4*)all + group * (slabs * parts<T> + 1) * columns) {}

  __device__ float* scales() const { return reinterpret_cast<float*>(data + slabs * parts<T> * columns); }

  __device__ Vec<float, 4> scales(int64_t column) const {
    const float4 four = __ldg(reinterpret_cast<const float4*>(scales() + minimum(column, columns - 4)));
    return {{four.x, four.y, four.z, four.w}};
  }

  __device__ int length(int64_t first_column, int tile) const { return minimum(columns - first_column, tile); }

  // Starts to copy a tile. Past the depth it repeats the last terms, which then meet zeros.
  template <int Columns, int Depth, class Ring>
  __device__ void fetch(const Ring& ring, int turn, int offset, int64_t column, int64_t term) const {
    ring.template copy<Depth / 8 * parts<T>, Columns>(turn, offset, length(column, Columns), [&](int line) {
      const int64_t slab = minimum(term / 8 + line / parts<T>, slabs - 1);
      return data + (slab * parts<T> + line % parts<T>) * columns + column;
    });
  }
};

// Packs matrices, with a team of `Size` threads for each column. read(group, column, k4) gives terms
// 4 * k4 and the three after it, and 0 for those past the depth.
//
// A column that is not all finite gets a NaN for its scale, so no result can hide it.
template <MmaPrecision T, int Size, class Read>
__device__ void pack(int64_t groups, int64_t columns, int64_t depth, void* out, Read read) {
  using threads = ThreadGroup<Size, block_size / Size>;
  const int64_t padded = tiles_of(columns, 16) * 16, index = minimum(threads::index(), groups * padded - 1);
  const int64_t group = index / padded, column = index % padded, steps = tiles_of(depth, 16);
  Vec<float, 4> values[4];
  const auto fetch = [&](int step) {
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) values[quad] = read(group, minimum(column, columns - 1), step * 4 + quad);
  };

  float largest = 0;
  for (int step = threads::rank(); step < steps; step += Size) {
    fetch(step);
#pragma unroll
    for (int i = 0; i < 16; ++i) largest = maximum(largest, fabsf(values[i / 4][i % 4]));
  }
  largest = threads::reduce(largest, Max());
  if (threads::index() != index) return;

  const Packed<T> packed(out, group, columns, depth);
  const Scale scale = Scale::of(largest);
  const float factor = T == MmaPrecision::bfloat16 ? 1 : scale.factor();
  if (threads::rank() == 0)
    packed.scales()[column] = !(largest < INFINITY) ? NAN : T == MmaPrecision::bfloat16 ? 1 : scale.right_inverse();
  for (int step = threads::rank(); step < steps; step += Size) {
    if (steps > Size) fetch(step);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[2][4];
#pragma unroll
      for (int quad = 0; quad < 4; ++quad)
        narrow<T>(values[quad][2 * half] * factor, values[quad][2 * half + 1] * factor, words[0][quad], words[1][quad]);
#pragma unroll
      for (int part = 0; part < parts<T>; ++part)
        packed.data[((2 * step + half) * parts<T> + part) * padded + shuffled(int(column))] =
            make_uint4(words[part][0], words[part][1], words[part][2], words[part][3]);
    }
  }
}

// Scales and narrows a thread's two rows, and gives what undoes each one's scale.
template <MmaPrecision T, int Steps>
__device__ void narrow_rows(const Vec<float, 4> (&values)[2][Steps], Fragments<T, Steps>& to, float (&inverse)[2]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float factor = inverse[row] = 1;
    if constexpr (T != MmaPrecision::bfloat16) {
      const Scale scale = Scale::of(over_row(magnitude(values[row]), [](float a, float b) { return fmaxf(a, b); }));
      factor = scale.factor(), inverse[row] = scale.left_inverse();
    }
#pragma unroll
    for (int step = 0; step < Steps; ++step) to.set(row, step, values[row][step], factor);
  }
}

// Hands one row of results, from column `first` on, to write(column / Width, Vec<float, Width>).
template <int Width, MmaPrecision T, int Columns, class Write>
__device__ __forceinline__ void hand_out(Accumulator<Columns>& sums, int row, float factor, const Packed<T>& right,
                                         int64_t first, int64_t columns, Write write) {
#pragma unroll
  for (int step = 0; step < Columns / 16; ++step) {
    const int column = first + step * 16 + own_quad() * 4;
    const Vec<float, 4> scales = right.scales(column);
#pragma unroll
    for (int start = 0; start < 4; start += Width) {
      Vec<float, Width> values;
#pragma unroll
      for (int i = 0; i < Width; ++i) values[i] = sums(row, step, start + i) * factor * scales[start + i];
      if (columns % Columns == 0 || column + start < columns) write(unsigned(column + start) / Width, values);
    }
  }
}

}  // namespace stitch
