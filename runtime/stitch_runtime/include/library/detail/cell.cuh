// What a recurrent layer computes for one unit at one time step. Part of recurrent.cu.
#pragma once

#include "../../kernel.cuh"
#include "../recurrent.cuh"
#include "../../detail/definition.cuh"

namespace stitch {

__host__ __device__ constexpr int gates(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }

// The tensors that recurrent.cuh describes.
struct Sequence {
  const float *inputs, *weight, *bias, *first_h, *first_c;
  float *out, *last_c, *work;
  int64_t time, batch, directions, hidden;

  static Sequence of(const View* v) {
    const auto at = [v](int i) { return static_cast<float*>(v[i].data); };
    if (v[5].rank != 4) throw Error("the output must be [time, batch, directions, hidden]");
    return {at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7),
            v[5].size(0), v[5].size(1), v[5].size(2), v[5].size(3)};
  }

  // Which [time, batch, directions] a direction is at in this iteration. The second runs backwards.
  __host__ __device__ int64_t position(int64_t iteration, int64_t row, int direction) const {
    return ((direction ? time - 1 - iteration : iteration) * batch + row) * directions + direction;
  }
};

// Within a few units in the last place, without a full division's latency.
__device__ inline float gate(float x) { return __fdividef(1, 1 + __expf(-x)); }

template <Cell C>
__device__ void update(const float* from_input, const float* from_state, float& h, float& c) {
  const auto sum = [&](int g) { return from_input[g] + from_state[g]; };
  if constexpr (C == Cell::lstm) {
    c = gate(sum(1)) * c + gate(sum(0)) * tanhf(sum(2));
    h = gate(sum(3)) * tanhf(c);
  } else if constexpr (C == Cell::gru) {
    const float fresh = tanhf(from_input[2] + gate(sum(0)) * from_state[2]);
    h = fresh + gate(sum(1)) * (h - fresh);
  } else {
    h = C == Cell::tanh ? tanhf(sum(0)) : relu(sum(0));
  }
}

}  // namespace stitch
