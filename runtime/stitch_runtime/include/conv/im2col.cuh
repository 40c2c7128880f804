// A convolution of channels-last images as a TmaGemm. A row of x is the window of one result's pixel, with K running
// over [taps down][taps across][channels], as channels-last filters lie. TMA's im2col mode gathers those rows, and
// fills in the padding, so they never exist in memory.
#pragma once

#include "../gemm/tma_gemm.cuh"

namespace stitch {

// A filter along one axis.
template <int kTaps, int kStride = 1, int kPadding = 0, int kDilation = 1, int kEndPadding = kPadding>
struct Window {
  static constexpr int taps = kTaps, stride = kStride, padding = kPadding, dilation = kDilation;
  static constexpr int last_start = kEndPadding - (kTaps - 1) * kDilation;  // from the image's last pixel
  static int64_t results(int64_t pixels) { return (pixels + last_start + kPadding + kStride - 1) / kStride; }
};

// Stands for the type of the operands in TmaGemm, and is its x.
template <class T, int kChannels, class Down, class Across = Down>
class Im2col {
  static_assert(kChannels * sizeof(T) % 128 == 0, "a box of K lies within one tap");

 public:
  using Element = T;
  static constexpr int columns = Down::taps * Across::taps * kChannels;
  int rows = 0;

  Im2col() = default;

  Im2col(const In<T>& images) : data_(images.data) {
    constexpr int kInnermostFirst[] = {1, 3, 2, 0};
    int64_t stride = 1;
    for (int i = 0; i < 4; stride *= sizes_[i++]) {
      sizes_[i] = images.size(kInnermostFirst[i]), strides_[i] = stride;
      if (sizes_[i] > 1 && images.stride(kInnermostFirst[i]) != stride) fail("a convolution's images must be channels-last");
    }
    if (sizes_[0] != kChannels) fail("a convolution's channels are not those that it was written for");
    const int64_t width = Across::results(sizes_[1]), height = Down::results(sizes_[2]);
    if (minimum(width, height) < 1) fail("a convolution's filter is larger than its padded image");
    if (width * height * sizes_[3] > INT32_MAX - 1024) fail("a convolution has too many pixels for TMA");
    rows = int(width * height * sizes_[3]), width_ = Divisor(width), height_ = Divisor(height);
  }

  TensorMap map(int box_rows) const {
    return im2col_map(data_, sizes_, strides_, {-Across::padding, -Down::padding}, {Across::last_start, Down::last_start},
                      {Across::stride, Down::stride}, box_rows);
  }

#ifdef STITCH_SM90
  __device__ __forceinline__ void load(uint32_t to, const TensorMap& map, int row, int k, uint32_t barrier) const {
    const Place at = place(row, k);
    sm90::tma_load_im2col(to, map, {at.channel, at.x, at.y, at.image}, {at.tap_x, at.tap_y}, barrier);
  }
#endif

  // For GPUs without TMA. Null where there are zeros.
  __device__ const T* find(int row, int k) const {
    const Place at = place(row, k);
    const int x = at.x + at.tap_x, y = at.y + at.tap_y;
    const bool is_inside = row < rows && k < columns && x >= 0 && x < sizes_[1] && y >= 0 && y < sizes_[2];
    return is_inside ? data_ + at.image * strides_[3] + y * strides_[2] + x * kChannels + at.channel : nullptr;
  }

 private:
  // The one thread that loads has no time for a division.
  struct Divisor {
    uint64_t inverse;
    int value;

    explicit Divisor(int64_t value = 1) : inverse((1ull << 63) / value + 1), value(int(value)) {}
    __device__ int quotient(unsigned of) const { return int((unsigned __int128)inverse * (2 * of) >> 64); }
  };

  struct Place { int image, y, x, tap_y, tap_x, channel; };  // `y` and `x` are those of the first tap

  // Past the end of K the channels run on, and so give zeros.
  __device__ __forceinline__ Place place(int row, unsigned k) const {
    const int line = width_.quotient(row), image = height_.quotient(line);
    const unsigned tap = minimum(k / kChannels, unsigned(columns / kChannels - 1));
    return {image, (line - image * height_.value) * Down::stride - Down::padding,
            (row - line * width_.value) * Across::stride - Across::padding, int(tap / Across::taps * Down::dilation),
            int(tap % Across::taps * Across::dilation), int(k - tap * kChannels)};
  }

  const T* data_ = nullptr;
  int64_t sizes_[4] = {}, strides_[4] = {};  // of channels, width, height and images
  Divisor width_, height_;                   // of a result
};

// The sum of two convolutions as one GEMM, whose K runs over the first's and then the second's. A residual block's
// shortcut is then never stored: on an H100, ResNet-50's four take 94 us with their blocks' last convolutions, and 175 apart.
template <class First, class Second>
class Joined {
  using T = typename First::Element;

 public:
  using Element = T;
  static constexpr int columns = First::columns + Second::columns;
  int rows = 0;

  Joined() = default;

  Joined(const In<T>& first, const In<T>& second) : first_(first), second_(second) {
    if ((rows = first_.rows) != second_.rows) fail("the results of two joined convolutions differ in size");
  }

  TensorMap map(int box_rows) {
    second_map_ = second_.map(box_rows);
    return first_.map(box_rows);
  }

#ifdef STITCH_SM90
  __device__ __forceinline__ void load(uint32_t to, const TensorMap& map, int row, int k, uint32_t barrier) const {
    if (k < First::columns) first_.load(to, map, row, k, barrier);
    else second_.load(to, second_map_, row, k - First::columns, barrier);
  }
#endif

  __device__ const T* find(int row, int k) const {
    return k < First::columns ? first_.find(row, k) : second_.find(row, k - First::columns);
  }

 private:
  TensorMap second_map_ = {};
  First first_;
  Second second_;
};

template <class Images>
struct GatheredOperands {
  using Element = typename Images::Element;
  using Weight = In<Element>;
  TensorMap x_map, weight_maps[1];
  Images x;
  RowMajor<Element> weights[1];
};

template <class T, int kChannels, class Down, class Across>
struct GemmOperands<Im2col<T, kChannels, Down, Across>, 1> : GatheredOperands<Im2col<T, kChannels, Down, Across>> {};

template <class First, class Second>
struct GemmOperands<Joined<First, Second>, 1> : GatheredOperands<Joined<First, Second>> {};

}  // namespace stitch
