// What a launcher of a TMA kernel needs: tensor maps, and the GPU's size. Neither takes any GPU work.
#pragma once

#include "driver.cuh"

namespace stitch {

using TensorMap = CUtensorMap;

struct Gpu {
  int sm_count;
  bool is_hopper;

  static Gpu current() {
    int device, sm_count, major;
    STITCH_CHECK(cudaGetDevice(&device));
    STITCH_CHECK(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device));
    STITCH_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
    return {sm_count, major == 9};
  }
};

template <class T>
constexpr CUtensorMapDataType map_type = sizeof(T) == 4   ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                         : sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                          : CU_TENSOR_MAP_DATA_TYPE_UINT8;

// For boxes whose rows have 128 bytes, and are swizzled. Dimensions are listed innermost first, and the first
// one's stride is 1. `box` has the sizes of the others. Floats arrive rounded to TF32.
template <class T, int kRank>
TensorMap tensor_map(const T* data, const int64_t (&sizes)[kRank], const int64_t (&strides)[kRank], const int (&box)[kRank - 1]) {
  static const auto encode = STITCH_DRIVER(cuTensorMapEncodeTiled);
  cuuint64_t counts[kRank], bytes[kRank];
  cuuint32_t box_sizes[kRank], steps[kRank];
  for (int d = 0; d < kRank; ++d)
    counts[d] = sizes[d], bytes[d] = sizeof(T) * strides[d], box_sizes[d] = d ? box[d - 1] : 128 / sizeof(T), steps[d] = 1;
  TensorMap map;
  if (encode(&map, map_type<T>, kRank, const_cast<T*>(data), counts, bytes + 1, box_sizes, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             sizes[0] * sizeof(T) > 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    fail("the driver refused a tensor map");
  return map;
}

// The same for channels-last images, where a box has one pixel from each of `box_rows` windows. Across and then down,
// windows start `steps` apart, from `first` to `last`, which counts from the image's last pixel.
template <class T>
TensorMap im2col_map(const T* data, const int64_t (&sizes)[4], const int64_t (&strides)[4], const int (&first)[2],
                     const int (&last)[2], const cuuint32_t (&steps)[2], int box_rows) {
  static const auto encode = STITCH_DRIVER(cuTensorMapEncodeIm2col);
  cuuint64_t counts[4], bytes[4];
  for (int d = 0; d < 4; ++d) counts[d] = sizes[d], bytes[d] = sizeof(T) * strides[d];
  const cuuint32_t all_steps[] = {1, steps[0], steps[1], 1};
  TensorMap map;
  if (encode(&map, map_type<T>, 4, const_cast<T*>(data), counts, bytes + 1, first, last, 128 / sizeof(T), box_rows, all_steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    fail("the driver refused a tensor map");
  return map;
}

}  // namespace stitch
