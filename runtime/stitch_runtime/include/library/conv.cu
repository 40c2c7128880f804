#include "conv.cuh"

#include "detail/cublaslt.cuh"

namespace stitch {

struct Window {
  int64_t stride[3], padding[3], dilation[3];
};

}  // namespace stitch

#ifndef STITCH_HOST
#include "detail/cudnn.cuh"
#endif

namespace stitch {

struct ConvProblem {
  Operands operands;
  Activation activation;
  bool tf32;
  Window window;

  std::string key() const {
    std::string text = "conv";
    for (const int64_t* values : {window.stride, window.padding, window.dilation})
      for (int d = 0; d < 3; ++d) text += ' ' + std::to_string(values[d]);
    return text;
  }

  int64_t k() const { return operands.b.numel() / operands.b.size(0); }

  template <class T>
  __host__ __device__ double element(int64_t offset) const {
    const View &x = operands.a, &weight = operands.b, &out = operands.out;
    const int64_t filter = offset % out.size(1), channels = weight.size(1);
    const int64_t group = filter / (out.size(1) / (x.size(1) / channels));

    int64_t pixel = offset / out.size(1), corner[3] = {}, taps[3] = {1, 1, 1}, extent[3] = {1, 1, 1};
    for (int d = x.rank - 3; d >= 0; pixel /= out.size(2 + d--)) {
      corner[d] = pixel % out.size(2 + d) * window.stride[d] - window.padding[d];
      taps[d] = weight.size(2 + d);
      extent[d] = x.size(2 + d);
    }
    const T* image = (const T*)x.data + pixel * x.stride(0) + group * channels;
    const T* tap = (const T*)weight.data + filter * weight.stride(0);
    double sum = 0;
    for (int64_t i = 0; i < taps[0]; ++i)
      for (int64_t j = 0; j < taps[1]; ++j)
        for (int64_t k = 0; k < taps[2]; ++k, tap += channels) {
          const int64_t u = corner[0] + i * window.dilation[0], v = corner[1] + j * window.dilation[1],
                        w = corner[2] + k * window.dilation[2];
          if (u >= 0 && u < extent[0] && v >= 0 && v < extent[1] && w >= 0 && w < extent[2])
            sum += dot(image + ((u * extent[1] + v) * extent[2] + w) * x.size(1), 1, tap, 1, channels);
        }
    return sum;
  }

#ifndef STITCH_HOST
  // Channels-last, a 1x1 convolution that visits every pixel is a GEMM too.
  std::vector<Family> families(Session& session) const {
    std::vector<Family> all = dnn_families(session, operands, window, activation, tf32);
    const int64_t channels = operands.a.size(1), filters = operands.out.size(1);
    bool pointwise = k() == channels && operands.b.size(1) == channels;
    for (int d = 0; d < 3; ++d) pointwise &= window.stride[d] == 1 && window.padding[d] == 0;
    if (!pointwise) return all;
    const Matrices a = {1, operands.a.numel() / channels, channels, 0, channels, 1};
    const Matrices b = {1, channels, filters, 0, 1, channels};
    const std::vector<Family> matmuls = lt_families(session, operands, a, b, activation, tf32);
    all.insert(all.begin(), matmuls.begin(), matmuls.end());
    return all;
  }
#endif
};

inline bool is_channels_last(const Shape& shape) {
  int64_t stride = 1;
  for (int i = shape.rank; i > 0; --i) {
    const int d = i == shape.rank ? 1 : i == 1 ? 0 : i;
    if (shape.size(d) > 1 && shape.stride(d) != stride) return false;
    stride *= shape.size(d);
  }
  return true;
}

ConvProblem state(const Conv& op, const Session& session, const Operands& o,
            Activation activation) {
  require(o.a.rank >= 3 && o.a.rank <= 5 && o.b.rank == o.a.rank && o.out.rank == o.a.rank,
          "a convolution's tensors must all have 3, 4 or 5 dimensions");
  require(is_channels_last(o.a) && is_channels_last(o.b) && is_channels_last(o.out),
          "a convolution's tensors must be channels-last");
  require(o.b.size(1) > 0 && o.a.size(1) % o.b.size(1) == 0 && o.out.size(1) == o.b.size(0) &&
              o.out.size(0) == o.a.size(0), "the convolution's channels or batch sizes do not match");
  const auto& [stride, padding, dilation, tf32] = op;
  Window window = {{1, 1, 1}, {}, {1, 1, 1}};
  for (int d = 0; d < o.a.rank - 2; ++d) {
    require(stride[d] > 0 && dilation[d] > 0, "give a stride and a dilation for every dimension");
    const int64_t reach = dilation[d] * (o.b.size(2 + d) - 1) + 1;
    require(o.out.size(2 + d) == (o.a.size(2 + d) + 2 * padding[d] - reach) / stride[d] + 1,
            "the output's size does not follow from the stride, padding and dilation");
    window.stride[d] = stride[d], window.padding[d] = padding[d], window.dilation[d] = dilation[d];
  }
  check_epilogue(o, o.out.size(1));
  const bool allowed = o.a.type == dtype_of<float>() && session.flags & STITCH_TF32_CONV;
  return {o, activation, tf32 && allowed, window};
}

LibraryCall* library_call(const Conv& op, Activation activation) {
  return new Call<Conv>(op, activation);
}

}  // namespace stitch
