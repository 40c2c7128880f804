// Stands in for the CUDA driver's tensor maps: those with the 128-byte swizzle.
#pragma once

#include "cuda_runtime.h"

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };
enum CUtensorMapDataType {  // as their sizes
  CU_TENSOR_MAP_DATA_TYPE_UINT8 = 1, CU_TENSOR_MAP_DATA_TYPE_UINT16 = 2, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 = 4
};
enum CUtensorMapInterleave { CU_TENSOR_MAP_INTERLEAVE_NONE };
enum CUtensorMapSwizzle { CU_TENSOR_MAP_SWIZZLE_128B = 3 };
enum CUtensorMapL2promotion { CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2, CU_TENSOR_MAP_L2_PROMOTION_L2_256B };
enum CUtensorMapFloatOOBfill { CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE };
constexpr unsigned long long cudaEnableDefault = 0;

struct CUtensorMap {
  const char* data;
  int64_t sizes[5], byte_strides[5];  // innermost first
  int box[5];
  struct { int first, last, step; } windows[2];  // in im2col mode, where `box[1]` counts windows

  int box_rows() const { return box[1] * box[2] * box[3] * box[4]; }
};

// Refuses what the driver refuses.
inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                       const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                       const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                       CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  bool is_valid = rank >= 2 && rank <= 5 && uintptr_t(data) % 16 == 0 && box[0] * type == 128;
  *map = {static_cast<const char*>(data), {1, 1, 1, 1, 1}, {}, {1, 1, 1, 1, 1}};
  for (unsigned d = 0; is_valid && d < rank; ++d) {
    map->sizes[d] = sizes[d], map->byte_strides[d] = d ? strides[d - 1] : type, map->box[d] = box[d];
    is_valid = (sizes[d] - 1) >> 32 == 0 && box[d] - 1 < 256 &&
               (d == 0 || (strides[d - 1] % 16 == 0 && strides[d - 1] >> 40 == 0));
  }
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

inline CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                        const cuuint64_t* sizes, const cuuint64_t* strides, const int* first, const int* last,
                                        cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps, CUtensorMapInterleave a,
                                        CUtensorMapSwizzle b, CUtensorMapL2promotion c, CUtensorMapFloatOOBfill d) {
  const cuuint32_t box[] = {channels, pixels, 1, 1};
  bool is_valid = rank == 4 && cuTensorMapEncodeTiled(map, type, rank, data, sizes, strides, box, steps, a, b, c, d) == CUDA_SUCCESS;
  for (int i = 0; is_valid && i < 2; ++i) {
    map->windows[i] = {first[i], int(sizes[1 + i]) - 1 + last[i], int(steps[1 + i])};
    is_valid = first[i] == int8_t(first[i]) && last[i] == int8_t(last[i]) && steps[1 + i] - 1 < 8 && first[i] <= map->windows[i].last;
  }
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

using CUcontext = CUctx_st*;
inline CUresult cuCtxGetCurrent(CUcontext* context) { return *context = stitch_host::context, CUDA_SUCCESS; }
inline CUresult cuCtxSetCurrent(CUcontext context) { return stitch_host::context = context, CUDA_SUCCESS; }

inline cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                    void*) {
  *function = !std::strcmp(name, "cuTensorMapEncodeTiled") ? reinterpret_cast<void*>(&cuTensorMapEncodeTiled)
              : !std::strcmp(name, "cuTensorMapEncodeIm2col") ? reinterpret_cast<void*>(&cuTensorMapEncodeIm2col)
              : !std::strcmp(name, "cuCtxGetCurrent")      ? reinterpret_cast<void*>(&cuCtxGetCurrent)
              : !std::strcmp(name, "cuCtxSetCurrent")      ? reinterpret_cast<void*>(&cuCtxSetCurrent)
                                                           : nullptr;
  return cudaSuccess;
}
