// Convolutions as steps, in one to three dimensions, with every tensor channels-last:
//   p.step(id, source, Conv{.stride = {2, 2}, .padding = {1, 1}}, x, weight, out, {.bias = b});
// The number of groups follows from the channels of `x` and of `weight`.
#pragma once

#include "../program.cuh"

namespace stitch {

struct Conv {
  int64_t stride[3] = {1, 1, 1}, padding[3] = {}, dilation[3] = {1, 1, 1};
  bool tf32 = true;  // false keeps float32 operands whole, even where the caller allows TF32
};

LibraryCall* library_call(const Conv&, Activation);

}  // namespace stitch
