#include "matmul.cuh"

#include "detail/cublaslt.cuh"

namespace stitch {

struct MatmulProblem {
  Operands operands;
  Activation activation;
  bool tf32;
  Matrices a, b;

  std::string key() const { return "matmul " + std::to_string(b.row_stride); }
  int64_t k() const { return a.columns; }

  template <class T>
  __host__ __device__ double element(int64_t offset) const {
    const int64_t column = offset % b.columns, row = offset / b.columns % a.rows;
    const int64_t matrix = offset / b.columns / a.rows;
    return dot((const T*)operands.a.data + matrix * a.batch_stride + row * a.row_stride,
               a.column_stride,
               (const T*)operands.b.data + matrix * b.batch_stride + column * b.column_stride,
               b.row_stride, a.columns);
  }

#ifndef STITCH_HOST
  std::vector<Family> families(Session& session) const {
    return lt_families(session, operands, a, b, activation, tf32);
  }
#endif
};

// Dimensions [first, last) as one: its size and stride.
inline std::pair<int64_t, int64_t> collapse(const Shape& shape, int first, int last) {
  int64_t size = 1, stride = 0;
  for (int d = last - 1; d >= first; --d) {
    if (shape.size(d) == 1) continue;
    if (size == 1) stride = shape.stride(d);
    require(shape.stride(d) == stride * size, "leading dimensions must share one stride");
    size *= shape.size(d);
  }
  return {size, stride};
}

// With `stacked` false, all leading dimensions count as rows of one matrix.
inline Matrices as_matrices(const Shape& shape, bool stacked) {
  const int split = stacked ? shape.rank - 2 : 0;
  const auto [batch, batch_stride] = collapse(shape, 0, split);
  const auto [rows, row_stride] = collapse(shape, split, shape.rank - 1);
  return {batch, rows, shape.size(-1), batch_stride, row_stride, shape.stride(-1)};
}

MatmulProblem state(const Matmul& op, const Session& session, const Operands& o,
               Activation activation) {
  require(o.a.rank >= 1 && o.out.rank >= 1 && (o.b.rank == 2 || (o.b.rank == o.a.rank && o.b.rank > 2)),
          "the second operand must be a matrix, or have the rank of the first");
  const Matrices a = as_matrices(o.a, o.b.rank > 2);
  Matrices b = as_matrices(o.b, o.b.rank > 2);
  if (op.transposed) b = {b.batch, b.columns, b.rows, b.batch_stride, b.column_stride, b.row_stride};
  require(a.columns == b.rows && a.batch == b.batch, "the operands' sizes do not match");
  const auto [count, stride] = collapse(o.out, 0, o.out.rank);
  require(count == a.batch * a.rows * b.columns && (count <= 1 || stride == 1),
          "the output must be contiguous, with the matmul's size");
  check_epilogue(o, b.columns);
  const bool tf32 = o.a.type == dtype_of<float>() && session.flags & STITCH_TF32_MATMUL;
  return {o, activation, tf32, a, b};
}

LibraryCall* library_call(const Matmul& op, Activation activation) {
  return new Call<Matmul>(op, activation);
}

}  // namespace stitch
