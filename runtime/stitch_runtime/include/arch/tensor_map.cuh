// Tensor maps, which tell TMA how a matrix lies in memory. Making one takes no GPU work.
#pragma once

#include <cuda.h>

#include "../base.cuh"

namespace stitch {

using TensorMap = CUtensorMap;

// Found through the runtime, so that a program links and loads without the driver.
inline auto tensor_map_encoder() {
  void* function = nullptr;
  STITCH_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr));
  if (!function) fail("the driver cannot make tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// For boxes of `box_rows` rows of 128 bytes, swizzled, from a matrix of 16-bit values with contiguous rows.
inline TensorMap tensor_map(const void* data, int64_t rows, int64_t columns, int64_t row_stride, int box_rows) {
  static const auto encode = tensor_map_encoder();
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows)}, strides[] = {cuuint64_t(row_stride) * 2};
  const cuuint32_t box[] = {64, cuuint32_t(box_rows)}, steps[] = {1, 1};
  TensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    fail("the driver refused a tensor map");
  return map;
}

}  // namespace stitch
