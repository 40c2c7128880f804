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

// For boxes of `box_rows` rows of 128 bytes, swizzled, from a matrix of 16-bit values or a stack of them.
// Dimensions are listed innermost first, and the first one's stride is 1.
template <int kRank>
TensorMap tensor_map(const void* data, const int64_t (&sizes)[kRank], const int64_t (&strides)[kRank], int box_rows) {
  static const auto encode = STITCH_DRIVER(cuTensorMapEncodeTiled);
  cuuint64_t counts[kRank], bytes[kRank];
  for (int d = 0; d < kRank; ++d) counts[d] = sizes[d], bytes[d] = 2 * strides[d];
  const cuuint32_t box[] = {64, cuuint32_t(box_rows), 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  TensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data), counts, bytes + 1, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             sizes[0] > 64 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    fail("the driver refused a tensor map");
  return map;
}

}  // namespace stitch
