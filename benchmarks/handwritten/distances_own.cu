// As a textbook has a matmul: a thread for each result, and square tiles in shared memory.
#include <math.h>

constexpr int TILE = 16;

__global__ void distances(const float* queries, const float* keys, float* out, long query_count,
                          long key_count, long width) {
  __shared__ float query_tile[TILE][TILE + 1], key_tile[TILE][TILE + 1];
  const long query = blockIdx.y * TILE + threadIdx.y, first_key = blockIdx.x * TILE;
  float sum = 0;
  for (long start = 0; start < width; start += TILE) {
    const long column = start + threadIdx.x, key = first_key + threadIdx.y;
    query_tile[threadIdx.y][threadIdx.x] =
        query < query_count && column < width ? queries[query * width + column] : 0;
    key_tile[threadIdx.y][threadIdx.x] =
        key < key_count && column < width ? keys[key * width + column] : 0;
    __syncthreads();
    for (int i = 0; i < TILE; ++i)
      sum += fabsf(query_tile[threadIdx.y][i] - key_tile[threadIdx.x][i]);
    __syncthreads();
  }
  if (query < query_count && first_key + threadIdx.x < key_count)
    out[query * key_count + first_key + threadIdx.x] = sum;
}

extern "C" __attribute__((visibility("default"))) void launch(const float* queries,
                                                              const float* keys, float* out,
                                                              long query_count, long key_count,
                                                              long width) {
  const dim3 grid((key_count + TILE - 1) / TILE, (query_count + TILE - 1) / TILE);
  distances<<<grid, dim3(TILE, TILE)>>>(queries, keys, out, query_count, key_count, width);
}
