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

  __device__ void init(int consumer_warps, int producers = 1) const {
    for (int stage = 0; stage < kNumStages; ++stage) {
      mbarrier_init(barriers_ + 16 * stage, producers);
      mbarrier_init(barriers_ + 16 * stage + 8, consumer_warps);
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

 private:
  uint32_t stages_, barriers_;
  int index_ = 0, phase_ = 0;
};

}  // namespace stitch::sm90
#endif
