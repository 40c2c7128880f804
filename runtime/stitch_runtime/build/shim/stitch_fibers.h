// Runs a grid on the CPU: blocks one after another, and each block's threads as fibers.
//
// The first thread that can run always does, until it ends or has to wait. So early threads get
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

// swapcontext makes two system calls, so where it can this uses it only to enter a new stack.
class Context {
 public:
  void start(char* stack, size_t bytes, void (*body)()) {
    getcontext(&whole_);
    whole_.uc_stack = {stack, 0, bytes};
    makecontext(&whole_, body, 0);
  }

#ifdef __x86_64__
  __attribute__((noinline)) void switch_to(Context& next) {
    is_saved_ = true;
    if (!__builtin_setjmp(saved_)) next.resume();
  }

 private:
  __attribute__((noinline)) void resume() {
    if (is_saved_) __builtin_longjmp(saved_, 1);
    setcontext(&whole_);
  }

  void* saved_[5];
  bool is_saved_ = false;
#else
  void switch_to(Context& next) { swapcontext(&whole_, &next.whole_); }

 private:
#endif
  ucontext_t whole_;
};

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
      ++blocks_started_;
      if (!run_block()) return false;
    }
    return true;
  }

  void* dynamic_shared() { return shared_.data(); }
  int thread() const { return current_; }
  int lane() const { return current_ % 32; }
  uint64_t blocks_started() const { return blocks_started_; }

  void block_barrier() {
    threads_[current_].state = State::in_block_barrier;
    ++in_block_barrier_;
    release_block();
    yield();
  }

  // Until another thread notifies `event`.
  void wait_for(const void* event) {
    threads_[current_].state = State::waiting, threads_[current_].event = event;
    yield();
  }

  // Those that it wakes run first, if they come earlier in the order.
  void notify(const void* event) {
    for (int t = 0; t < count_; ++t)
      if (threads_[t].state == State::waiting && threads_[t].event == event) wake(t);
    wake(current_);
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
  enum class State { fresh, ready, in_block_barrier, in_warp_barrier, waiting, done };
  struct alignas(128) Line { char bytes[128]; };

  static constexpr size_t stack_bytes = 256 << 10;
  struct Fiber {
    Context context;
    std::unique_ptr<char[]> stack{new char[stack_bytes]};
  };

  struct Thread {
    uint3 index;
    State state;
    Fiber* fiber;
    const void* event;
    unsigned mask;
    uint64_t offered, received[32];
  };

  int place(int thread) const { return reverse_ ? count_ - 1 - thread : thread; }  // its own inverse

  bool run_block() {
    for (Thread& thread : threads_) thread.state = State::fresh;
    alive_ = count_, in_block_barrier_ = in_warp_barrier_ = cursor_ = 0;
    size_t fibers_used = 0;
    while (cursor_ < count_) {
      Thread& thread = threads_[current_ = place(cursor_++)];
      if (thread.state == State::fresh) {
        if (fibers_used == fibers_.size()) {
          Fiber& added = *fibers_.emplace_back(std::make_unique<Fiber>());
          added.context.start(added.stack.get(), stack_bytes, [] { instance().serve(); });
        }
        thread.fiber = fibers_[fibers_used++].get();
      } else if (thread.state != State::ready) {
        continue;
      }
      threadIdx = thread.index;
      home_.switch_to(thread.fiber->context);
    }
    if (alive_ > 0) fibers_.clear();  // they are stuck inside the kernel
    return alive_ == 0;
  }

  // A fiber lasts, and is at home between blocks.
  void serve() {
    for (;;) work(), yield();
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
      if (cursor_ == count_ || threads_[place(cursor_)].state != State::fresh) return;
      Thread& next = threads_[current_ = place(cursor_++)];
      next.fiber = fiber;
      threadIdx = next.index;
    }
  }

  void yield() { threads_[current_].fiber->context.switch_to(home_); }

  void wake(int thread) {
    threads_[thread].state = State::ready;
    if (place(thread) < cursor_) cursor_ = place(thread);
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
    for (int i = 0; i < lanes; ++i) {
      const int lane = reverse_ ? i : lanes - 1 - i;  // the last to arrive first
      const State state = threads_[first + lane].state;
      if (mask >> lane & 1 && state != State::done && state != State::in_warp_barrier) return;
    }
    uint64_t values[32] = {};
    for (int lane = 0; lane < lanes; ++lane)
      if (mask >> lane & 1 && threads_[first + lane].state != State::done) values[lane] = threads_[first + lane].offered;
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
  uint64_t blocks_started_ = 0;
  Context home_;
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
