// The driver's functions, found through the runtime, so that a program links and loads without it.
#pragma once

#include <cuda.h>

#include "../base.cuh"

namespace stitch {

inline void* driver_function(const char* name) {
  void* function = nullptr;
#if defined(CUDART_VERSION) && CUDART_VERSION < 12050
  STITCH_CHECK(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#else
  STITCH_CHECK(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr));
#endif
  if (!function) fail("the driver lacks ", name);
  return function;
}

#define STITCH_DRIVER(name) reinterpret_cast<decltype(&name)>(::stitch::driver_function(#name))

// Makes a device current, and afterwards restores the thread's context, which may be none.
// Restoring with cudaSetDevice(0) would make a context on GPU 0, which takes hundreds of megabytes.
class DeviceGuard {
 public:
  // `own` keeps the device's context between calls. While that is current, there is nothing to do.
  DeviceGuard(int device, CUcontext& own) : own_(own) {
    static const auto get_context = STITCH_DRIVER(cuCtxGetCurrent);
    static const auto set_context = STITCH_DRIVER(cuCtxSetCurrent);
    restore_ = set_context;
    if (get_context(&before_) != CUDA_SUCCESS) before_ = nullptr;
    if (before_ && before_ == own) return;
    STITCH_CHECK(cudaSetDevice(device));
    get_context(&own);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (before_ != own_) restore_(before_);
  }

 private:
  CUcontext before_;
  const CUcontext& own_;
  decltype(&cuCtxSetCurrent) restore_;
};

}  // namespace stitch
