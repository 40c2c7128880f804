// The arithmetic of matmuls on the CPU, in vectors. For an MMA instruction, one lane does its warp's work.
#pragma once

#include "cuda_bf16.h"

namespace stitch_host {

using Four = float __attribute__((vector_size(16)));

// Four of 16 values, for a sum that may take them in any order.
template <class T>
Four quarter(const T* values, int which) {
  const T* own = values + 4 * which;
  return Four{float(own[0]), float(own[1]), float(own[2]), float(own[3])};
}

inline Four quarter(const __nv_bfloat16* values, int which) {
  uint32_t __attribute__((vector_size(16))) pairs;
  std::memcpy(&pairs, values + which / 2 * 8, sizeof pairs);
  return Four(which % 2 ? pairs & 0xffff0000 : pairs << 16);
}

// When all lanes have come, the first to go on calls `work` with the `own` of each.
template <class Lane, class Work>
void once_for_warp(Lane& own, Work work) {
  Scheduler& scheduler = Scheduler::instance();
  const uint64_t* lanes = scheduler.exchange(~0u, reinterpret_cast<uint64_t>(&own));
  if (scheduler.leads_warp()) work([lanes](int lane) -> Lane& { return *reinterpret_cast<Lane*>(lanes[lane]); });
}

// total(row, column) += a(row, k) * b(k, column), for 16 rows and all k below K.
template <int K, class A, class B, class Total>
void multiply_rows(int columns, A a, B b, Total total) {
  Four left[K][4];
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < K; ++k) left[k][row / 4][row % 4] = a(row, k);
  for (int column = 0; column < columns; ++column) {
    Four sums[4] = {};
#pragma GCC unroll 16
    for (int k = 0; k < K; ++k) {
      const float right = b(k, column);
      sums[0] += left[k][0] * right, sums[1] += left[k][1] * right, sums[2] += left[k][2] * right, sums[3] += left[k][3] * right;
    }
#pragma GCC unroll 16
    for (int row = 0; row < 16; ++row) total(row, column) += sums[row / 4][row % 4];
  }
}

// Where an MMA's result lies: a lane has two rows that are 8 apart, and of every 8 columns two neighbours.
inline unsigned lane_of(unsigned row, unsigned column) { return row % 8 * 4 + column % 8 / 2; }
inline unsigned register_of(unsigned row, unsigned column) { return column / 8 * 4 + row / 8 * 2 + column % 2; }

// The float that the tensor cores take a T for.
template <class T>
class Widening {
  using Bits = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;

 public:
  Widening() {
    if constexpr (sizeof(T) < 4) {
      static const std::vector<float> values = [] {
        std::vector<float> all(1 << 8 * sizeof(T));
        for (size_t bits = 0; bits < all.size(); ++bits) all[bits] = bit_cast<T>(Bits(bits));
        return all;
      }();
      table_ = values.data();
    }
  }

  float operator()(const void* values, int i) const {
    if constexpr (sizeof(T) < 4) return table_[static_cast<const Bits*>(values)[i]];
    else return bit_cast<float>(static_cast<const uint32_t*>(values)[i] & ~0x1fff);
  }

 private:
  const float* table_;
};

}  // namespace stitch_host
