// As a textbook has it: a block for each row, three passes, and tree reductions in shared memory.
#include <math.h>

constexpr int THREADS = 256;

__global__ void softmax(const float* logits, float* out, long columns) {
  __shared__ float partial[THREADS];
  const float* row = logits + blockIdx.x * columns;

  float largest = -INFINITY;
  for (long i = threadIdx.x; i < columns; i += THREADS) largest = fmaxf(largest, row[i] / 0.7f);
  partial[threadIdx.x] = largest;
  __syncthreads();
  for (int half = THREADS / 2; half > 0; half /= 2) {
    if (threadIdx.x < half)
      partial[threadIdx.x] = fmaxf(partial[threadIdx.x], partial[threadIdx.x + half]);
    __syncthreads();
  }
  largest = partial[0];
  __syncthreads();

  float sum = 0;
  for (long i = threadIdx.x; i < columns; i += THREADS) sum += expf(row[i] / 0.7f - largest);
  partial[threadIdx.x] = sum;
  __syncthreads();
  for (int half = THREADS / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
    __syncthreads();
  }

  for (long i = threadIdx.x; i < columns; i += THREADS)
    out[blockIdx.x * columns + i] = expf(row[i] / 0.7f - largest) / partial[0];
}

extern "C" __attribute__((visibility("default"))) void launch(const float* logits, float* out,
                                                              long rows, long columns) {
  softmax<<<rows, THREADS>>>(logits, out, columns);
}
