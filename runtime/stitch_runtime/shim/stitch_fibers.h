// Runs a grid on the host: blocks one after another, and each block's threads as fibers.
//
// The first thread that can run always does, until it ends or meets a barrier. So early threads get
// as far ahead of late ones as the barriers allow, and a lost barrier gives a wrong answer in one of
// the two orders. STITCH_HOST_ORDER=reverse picks the other.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

struct uint3 { unsigned x, y, z; };

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline thread_local uint3 threadIdx, blockIdx;
inline thread_local dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace stitch_host {

class Scheduler {
 public:
  // Returns false if some threads wait for a barrier that the others can never reach.
  bool run(dim3 grid, dim3 block, size_t shared_bytes, void (*body)(void*), void* closure) {
    const char* order = std::getenv("STITCH_HOST_ORDER");
    reverse_ = order && std::strcmp(order, "reverse") == 0;
    gridDim = grid, blockDim = block, body_ = body, closure_ = closure;
    count_ = int(block.x * block.y * block.z);
    threads_.resize(count_);
    for (int t = 0; t < count_; ++t)
      threads_[t].index = {t % block.x, t / block.x % block.y, t / block.x / block.y};
    shared_.resize(shared_bytes / sizeof(Line) + 1);
    const uint64_t blocks = uint64_t(grid.x) * grid.y * grid.z;
    for (uint64_t i = 0; i < blocks; ++i) {
      const uint64_t b = reverse_ ? blocks - 1 - i : i;
      blockIdx = {unsigned(b % grid.x), unsigned(b / grid.x % grid.y), unsigned(b / grid.x / grid.y)};
      std::memset(shared_.data(), 0xff, shared_bytes);
      if (!run_block()) return false;
    }
    return true;
  }

  void* dynamic_shared() { return shared_.data(); }
  int lane() const { return current_ % 32; }

  void block_barrier() {
    threads_[current_].state = State::in_block_barrier;
    ++in_block_barrier_;
    release_block();
    yield();
  }

  // Waits for the lanes in `mask`, and returns the value that each lane of the warp offered.
  const uint64_t* exchange(unsigned mask, uint64_t value) {
    Thread& self = threads_[current_];
    self.state = State::in_warp_barrier, self.mask = mask, self.offered = value;
    ++in_warp_barrier_;
    release_warp(current_);
    yield();
    return self.received;
  }

 private:
  enum class State { fresh, ready, in_block_barrier, in_warp_barrier, done };
  struct alignas(128) Line { char bytes[128]; };

  static constexpr size_t stack_bytes = 256 << 10;
  struct Fiber {
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[stack_bytes]};
  };

  struct Thread {
    uint3 index;
    State state;
    Fiber* fiber;
    unsigned mask;
    uint64_t offered, received[32];
  };

  int turn(int thread) const { return reverse_ ? count_ - 1 - thread : thread; }  // its own inverse

  bool run_block() {
    for (Thread& thread : threads_) thread.state = State::fresh;
    alive_ = count_, in_block_barrier_ = in_warp_barrier_ = cursor_ = 0;
    size_t fibers_used = 0;
    while (cursor_ < count_) {
      Thread& thread = threads_[current_ = turn(cursor_++)];
      if (thread.state == State::fresh) {
        if (fibers_used == fibers_.size()) fibers_.push_back(std::make_unique<Fiber>());
        thread.fiber = fibers_[fibers_used++].get();
        ucontext_t& context = thread.fiber->context;
        getcontext(&context);
        context.uc_stack = {thread.fiber->stack.get(), 0, stack_bytes};
        context.uc_link = &home_;
        makecontext(&context, [] { instance().work(); }, 0);
      } else if (thread.state != State::ready) {
        continue;
      }
      threadIdx = thread.index;
      swapcontext(&home_, &thread.fiber->context);
    }
    return alive_ == 0;
  }

  // A fiber takes on thread after thread, so a kernel without barriers needs only one.
  void work() {
    for (Fiber* const fiber = threads_[current_].fiber;;) {
      body_(closure_);
      threads_[current_].state = State::done;
      --alive_;
      release_block();
      for (int t = current_ / 32 * 32, end = t + 32; in_warp_barrier_ && t < end && t < count_; ++t)
        release_warp(t);
      if (cursor_ == count_ || threads_[turn(cursor_)].state != State::fresh) return;
      Thread& next = threads_[current_ = turn(cursor_++)];
      next.fiber = fiber;
      threadIdx = next.index;
    }
  }

  void yield() { swapcontext(&threads_[current_].fiber->context, &home_); }

  void wake(int thread) {
    threads_[thread].state = State::ready;
    if (turn(thread) < cursor_) cursor_ = turn(thread);
  }

  void release_block() {
    if (in_block_barrier_ == 0 || in_block_barrier_ < alive_) return;
    in_block_barrier_ = 0;
    for (int t = 0; t < count_; ++t)
      if (threads_[t].state == State::in_block_barrier) wake(t);
  }

  void release_warp(int waiter) {
    if (threads_[waiter].state != State::in_warp_barrier) return;
    const unsigned mask = threads_[waiter].mask | 1u << waiter % 32;
    const int first = waiter / 32 * 32, lanes = count_ - first < 32 ? count_ - first : 32;
    uint64_t values[32] = {};
    for (int lane = 0; lane < lanes; ++lane) {
      const Thread& other = threads_[first + lane];
      if (!(mask >> lane & 1) || other.state == State::done) continue;
      if (other.state != State::in_warp_barrier) return;
      values[lane] = other.offered;
    }
    for (int lane = 0; lane < lanes; ++lane) {
      if (!(mask >> lane & 1) || threads_[first + lane].state == State::done) continue;
      std::memcpy(threads_[first + lane].received, values, sizeof values);
      --in_warp_barrier_;
      wake(first + lane);
    }
  }

  void (*body_)(void*);
  void* closure_;
  bool reverse_;
  int count_, alive_, cursor_, current_, in_block_barrier_, in_warp_barrier_;
  ucontext_t home_;
  std::vector<Thread> threads_;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Line> shared_;

 public:
  static Scheduler& instance() {
    static thread_local Scheduler scheduler;
    return scheduler;
  }
};

}  // namespace stitch_host
