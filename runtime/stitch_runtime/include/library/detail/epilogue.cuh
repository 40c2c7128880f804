// The kernel that finishes a library step where the library's own kernel does not.
#pragma once

#include "../../kernel.cuh"
#include "../../detail/definition.cuh"

namespace stitch {

// A library step's tensors, in the order that Program::step lists them.
struct Operands {
  View a, b, bias, residual, out;

  static Operands of(const View* v) { return {v[0], v[1], v[2], v[3], v[4]}; }

  size_t scratch_bytes() const { return scratch_beside(a.bytes() + b.bytes() + out.bytes()); }
};

// Calls `body` with a value of the floating-point type that `type` names.
template <class Body>
void with_float_type(DType type, Body body) {
  if (type == dtype_of<float>()) body(float());
  else if (type == dtype_of<float16>()) body(float16());
  else if (type == dtype_of<bfloat16>()) body(bfloat16());
  else throw Error(std::string("library steps do not take ") + type.name);
}

template <class T, int N>
__global__ void epilogue_kernel(T* __restrict__ out, const T* __restrict__ bias,
                                const T* __restrict__ residual, Activation activation,
                                int64_t count, int channels) {
  const int64_t i = thread_index() * N;
  if (i >= count) return;
  auto values = load<N>(out + i);
  Vec<float, N> shift = {}, skip = {};
  if (bias) shift = load<N>(bias + (count <= INT32_MAX ? int(i) % channels : i % channels));
  if (residual) skip = load<N>(residual + i);
#pragma unroll
  for (int k = 0; k < N; ++k)
    values[k] = clamp(values[k] + shift[k] + skip[k], activation.low, activation.high);
  store(out + i, values);
}

// Does, in place, whatever the library's own kernel left out. `out` is dense.
inline void finish(cudaStream_t stream, const View& out, const View& bias, const View& residual,
                   Activation activation) {
  if (!bias.present() && !residual.present() && !activation.present()) return;
  const int64_t count = out.numel();
  const int channels = bias.present() ? int(bias.numel()) : 4;
  const bool vectors = count % 4 == 0 && channels % 4 == 0 && out.alignment == 16 &&
                       bias.alignment == 16 && residual.alignment == 16;
  with_float_type(out.type, [&](auto element) {
    using T = decltype(element);
    const auto kernel = vectors ? epilogue_kernel<T, 4> : epilogue_kernel<T, 1>;
    kernel<<<blocks_for(vectors ? count / 4 : count), block_size, 0, stream>>>(
        (T*)out.data, (const T*)bias.data, (const T*)residual.data, activation, count, channels);
  });
}

}  // namespace stitch
