// The least program that needs what generated ones need. A toolkit and a host compiler are chosen by
// whether they compile it, and `stitch doctor` runs it.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 1
#error st.async needs CUDA 12.1 or later
#endif

__device__ float answer;

__global__ void probe_kernel(float x) { answer = __half2float(__float2half(rsqrtf(x))); }

// Null if the kernel ran and was right, or else what went wrong.
extern "C" [[gnu::visibility("default")]] const char* stitch_probe(int device) {
  float found = 0;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    probe_kernel<<<1, 1>>>(4);
    status = cudaGetLastError();
  }
  if (status == cudaSuccess) status = cudaMemcpyFromSymbol(&found, answer, sizeof found);
  return status != cudaSuccess ? cudaGetErrorName(status) : found == 0.5f ? nullptr : "a wrong result";
}
