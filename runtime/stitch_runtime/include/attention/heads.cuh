// The operands of an attention that reads them where they lie, and the order of its tiles.
#pragma once

#include "../arch/tensor_map.cuh"
#include "../kernel.cuh"

namespace stitch {

// Q, K or V, as [groups..., rows, columns] with up to three dimensions of groups. Along one whose stride is
// 0, groups share a matrix, as grouped-query heads do.
template <class T>
struct Heads {
  TensorMap map;  // made only where TMA runs
  const T* data;
  int64_t row_stride, strides[3];  // innermost first
  int rows, columns, sizes[3];

  Heads(const In<T>& tensor) : data(tensor.data) {
    if (tensor.rank < 2 || tensor.rank > 5) fail("Q, K and V have from two to five dimensions");
    rows = int(tensor.size(-2)), columns = int(tensor.size(-1)), row_stride = rows > 1 ? tensor.stride(-2) : columns;
    bool is_aligned = tensor.stride(-1) == 1 && (columns | row_stride) % 8 == 0 && uintptr_t(data) % 16 == 0;
    for (int d = 0; d < 3; ++d) {
      sizes[d] = d + 3 <= tensor.rank ? int(tensor.size(-3 - d)) : 1;
      strides[d] = sizes[d] > 1 ? tensor.stride(-3 - d) : 0;
      is_aligned &= strides[d] % 8 == 0;
    }
    if (!is_aligned) fail("the rows of Q, K and V must be contiguous, and start and end on multiples of 16 bytes");
    if (tensor.numel() / maximum(tensor.size(-1), 1) > INT32_MAX - 1024) fail("Q, K or V has too many rows for TMA");
  }

  int groups() const { return sizes[0] * sizes[1] * sizes[2]; }

  void make_map(int box_rows) {
    int64_t counts[5] = {columns, rows, 1, 1, 1}, steps[5] = {1, row_stride, 8, 8, 8};
    for (int d = 0; d < 3; ++d)
      if (strides[d]) counts[2 + d] = sizes[d], steps[2 + d] = strides[d];
    map = tensor_map(data, counts, steps, {box_rows, 1, 1, 1});
  }

  // The coordinates of a group's matrix.
  __device__ Vec<int, 4> find(unsigned group) const {
    Vec<int, 4> at;
#pragma unroll
    for (int d = 0; d < 3; ++d) at[d] = strides[d] ? group % sizes[d] : 0, group /= sizes[d];
    return at;
  }

  __device__ const T* matrix(unsigned group) const {
    const Vec<int, 4> at = find(group);
    return data + at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2];
  }
};

template <class T>
void require_matching(const Heads<T>& q, const Heads<T>& k, const Heads<T>& v) {
  if (q.groups() != k.groups() || q.groups() != v.groups() || q.columns != k.columns || k.rows != v.rows)
    fail("the sizes of Q, K and V do not match");
  if (k.rows == 0 && q.rows && q.groups()) fail("an attention needs at least one key");
}

template <class T>
struct AttentionOperands {
  Heads<T> q, k, v;
  // A unit of work is a tile of queries, or with `is_paired`, two from opposite ends of their group. Under a
  // causal mask, such pairs all take equally long.
  unsigned tiles_per_group, units_per_group, units;
  bool is_paired;

  // Calls visit(group, tile) for each of this block's tiles. Blocks in flight share K and V in L2.
  template <class Visit>
  __device__ __forceinline__ void for_own_tiles(Visit visit) const {
#pragma unroll 1
    for (unsigned i = 0, unit; (unit = blockIdx.x + (i >> is_paired) * gridDim.x) < units; ++i) {
      const unsigned first = unit % units_per_group, last = tiles_per_group - 1 - first;
      const bool is_second = is_paired && i % 2;
      if (!is_second || first != last) visit(int(unit / units_per_group), int(is_second ? first : last));
    }
  }
};

}  // namespace stitch
