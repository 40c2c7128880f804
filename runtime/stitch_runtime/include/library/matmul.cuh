// Matmuls as steps:
//   p.step(id, source, Linear{}, x, weight, out, {.bias = b, .activation = ReLU});
//   p.step(id, source, Matmul{}, a, b, out);
#pragma once

#include "../program.cuh"

namespace stitch {

// out = a b. `b` is one matrix, or as many as `a`. Each has contiguous rows or contiguous columns,
// and `out` is contiguous.
struct Matmul {
  bool transposed = false;  // `b` is given as its transpose
};

struct Linear : Matmul {
  Linear() : Matmul{true} {}
};

LibraryCall* library_call(const Matmul&, Activation);

}  // namespace stitch
