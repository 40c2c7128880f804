// A ring of stages in shared memory between a producer and consumer warps, with two mbarriers a stage.
#pragma once

#include "sm90.cuh"

#ifdef STITCH_SM90
namespace stitch::sm90 {

// Each thread has a copy, which holds its own place in the ring.
template <int kNumStages, int kStageBytes>
class Ring {
 public:
  // `barriers` has 16 bytes for each stage.
  __device__ Ring(uint32_t stages, uint32_t barriers) : stages_(stages), barriers_(barriers) {}

  // The block's first warp calls it.
  __device__ void init(int consumer_warps, int producers = 1) const {
    static_assert(kNumStages <= 32, "a lane for each stage");
    if (threadIdx.x < kNumStages) {
      mbarrier_init(barriers_ + 16 * threadIdx.x, producers);
      mbarrier_init(barriers_ + 16 * threadIdx.x + 8, consumer_warps);
    }
  }

  __device__ uint32_t stage() const { return stages_ + index_ * kStageBytes; }
  __device__ uint32_t full_barrier() const { return barriers_ + 16 * index_; }
  __device__ uint32_t empty_barrier() const { return full_barrier() + 8; }
  __device__ void wait_full() const { mbarrier_wait(full_barrier(), phase_); }
  __device__ void wait_empty() const { mbarrier_wait(empty_barrier(), phase_ ^ 1); }

  // For the one thread that then fills the stage by TMA.
  __device__ void acquire(int bytes = kStageBytes) const {
    wait_empty();
    mbarrier_arrive_expect_tx(full_barrier(), bytes);
  }

  // For a whole warp, once all its lanes are done with the stage.
  __device__ void release() const {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty_barrier());
  }

  __device__ void advance() {
    if (++index_ == kNumStages) index_ = 0, phase_ ^= 1;
  }

  __device__ void advance(unsigned stages) {
    phase_ ^= (index_ + stages) / kNumStages % 2, index_ = (index_ + stages) % kNumStages;
  }

 private:
  uint32_t stages_, barriers_;
  int index_ = 0, phase_ = 0;
};

// Lets `kCount` warpgroups do something in turn, from the first on (ping-pong). It takes 8 bytes for each.
template <int kCount>
class Turns {
 public:
  __device__ Turns(uint32_t barriers, int warpgroup) : barriers_(barriers), warpgroup_(warpgroup), phase_(warpgroup == 0) {}

  // The block's first warp calls it.
  __device__ void init() const {
    if (threadIdx.x < kCount) mbarrier_init(barriers_ + 8 * threadIdx.x, 4);
  }

  __device__ void take() {
    if constexpr (kCount > 1) mbarrier_wait(barriers_ + 8 * warpgroup_, phase_), phase_ ^= 1;
  }

  __device__ void pass() const {
    if (kCount > 1 && threadIdx.x % 32 == 0) mbarrier_arrive(barriers_ + 8 * (warpgroup_ + 1 == kCount ? 0 : warpgroup_ + 1));
  }

 private:
  uint32_t barriers_;
  int warpgroup_, phase_;
};

}  // namespace stitch::sm90
#endif
