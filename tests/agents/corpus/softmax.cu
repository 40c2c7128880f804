// Row-wise softmax, one block a row. `fault` switches on one mistake.
#include <math.h>

enum Fault { none, no_shift, bad_launch, wild_write, endless, overrun, race };

__device__ float combine(float value, bool largest, int fault) {
  __shared__ float partial[64];
  partial[threadIdx.x] = value;
  __syncthreads();
  value = partial[0];
  for (int i = 1; i < 64; ++i) value = largest ? fmaxf(value, partial[i]) : value + partial[i];
  if (fault != race) __syncthreads();
  return value;
}

__global__ void softmax(const float* x, float* out, long columns, int fault) {
  x += blockIdx.x * columns, out += blockIdx.x * columns;
  float top = -INFINITY, sum = 0;
  for (long i = threadIdx.x; i < columns; i += 64) top = fmaxf(top, x[i]);
  top = combine(fault == no_shift ? 0 : top, true, fault);
  for (long i = threadIdx.x; i < columns; i += 64) sum += expf(x[i] - top);
  sum = combine(sum, false, fault);
  for (long i = threadIdx.x; i < columns; i += 64) out[i] = expf(x[i] - top) / sum;
  if (fault == wild_write) out[columns << 28] = 0;
  if (fault == overrun && x[columns] == 12345.678f) out[0] = 0;
  for (volatile int stuck = fault; stuck == endless;) out[0] += 1;
}

extern "C" __attribute__((visibility("default"))) void launch(const float* x, float* out, long rows,
                                                              long columns, int fault) {
  softmax<<<rows, fault == bad_launch ? 2048 : 64>>>(x, out, columns, fault);
}
