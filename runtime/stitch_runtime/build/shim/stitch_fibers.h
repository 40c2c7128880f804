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

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

struct uint3 { unsigned x, y, z; };

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline thread_local uint3 threadIdx, blockIdx;
inline thread_local dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace stitch_host {

#ifdef __x86_64__
// A suspended stack. swapcontext would make two system calls for each switch.
class Context {
 public:
  void start(char* stack, size_t bytes, void (*body)()) {
    top_ = reinterpret_cast<void**>(stack + bytes) - saved_registers - 2;
    top_[saved_registers] = reinterpret_cast<void*>(body);
    top_[saved_registers + 1] = nullptr;  // where `body` would return to
  }

  void switch_to(Context& next) { swap(&top_, next.top_); }

 private:
  static constexpr int saved_registers = 6;

  __attribute__((naked, noinline, no_stack_protector)) static void swap(void***, void**) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
  }

  void** top_;
};
#else
class Context {
 public:
  void start(char* stack, size_t bytes, void (*body)()) {
    getcontext(&whole_);
    whole_.uc_stack = {stack, 0, bytes};
    makecontext(&whole_, body, 0);
  }

  void switch_to(Context& next) { swapcontext(&whole_, &next.whole_); }

 private:
  ucontext_t whole_;
};
#endif

class Scheduler {
 public:
  // Returns false if some threads wait for a barrier that the others can never reach.
  bool run(dim3 grid, dim3 block, size_t shared_bytes, void (*body)(void*), void* closure) {
    const char* order = std::getenv("STITCH_HOST_ORDER");
    reverse_ = order && std::strcmp(order, "reverse") == 0;
    gridDim = grid, blockDim = block, body_ = body, closure_ = closure;
    count_ = int(block.x * block.y * block.z);
    threads_.resize(count_);
    warps_.resize((count_ + 31) / 32);
    for (int t = 0; t < count_; ++t)
      threads_[t].index = {t % block.x, t / block.x % block.y, t / block.x / block.y};
    allot_shared(shared_bytes);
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
  bool leads_warp() const { return lane() == (reverse_ ? 31 : 0); }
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

  // Waits for the lanes in `mask`, and returns the value that each lane of the warp offered, until the next call.
  const uint64_t* exchange(unsigned mask, uint64_t value) {
    Thread& self = threads_[current_];
    Warp& warp = warps_[current_ / 32];
    self.state = State::in_warp_barrier, self.mask = mask | 1u << lane();
    warp.offered[lane()] = value, warp.running &= ~(1u << lane());
    if (!(self.mask & warp.running)) release_warp(current_);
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
    const uint64_t* received;
  };

  struct Warp {
    unsigned alive, running;  // a bit for each lane. One that is `running` is alive, and at no barrier of the warp.
    uint64_t offered[32], received[32], received_apart[32][32];
  };

  int place(int thread) const { return reverse_ ? count_ - 1 - thread : thread; }  // its own inverse

  // AddressSanitizer sees it end at the launch's last byte.
  void allot_shared(size_t bytes) {
    const size_t lines = bytes / sizeof(Line) + 1;
#ifdef __SANITIZE_ADDRESS__
    shared_ = std::vector<Line>(lines);
    ASAN_POISON_MEMORY_REGION(reinterpret_cast<char*>(shared_.data()) + bytes, lines * sizeof(Line) - bytes);
#else
    shared_.resize(lines);
#endif
  }

  bool run_block() {
    for (Thread& thread : threads_) thread.state = State::fresh;
    for (int first = 0; first < count_; first += 32) {
      Warp& warp = warps_[first / 32];
      warp.alive = warp.running = count_ - first < 32 ? (1u << (count_ - first)) - 1 : ~0u;
    }
    alive_ = count_, in_block_barrier_ = cursor_ = fibers_used_ = 0;
    home_.switch_to(next_to_run());
    if (alive_ > 0) fibers_.clear();  // they are stuck inside the kernel
    return alive_ == 0;
  }

  // Makes the first thread that can run the current one. With none, the block is over.
  Context& next_to_run() {
    while (cursor_ < count_) {
      Thread& thread = threads_[current_ = place(cursor_++)];
      if (thread.state == State::fresh) thread.fiber = unused_fiber();
      else if (thread.state != State::ready) continue;
      threadIdx = thread.index;
      return thread.fiber->context;
    }
    return home_;
  }

  __attribute__((noinline)) Fiber* unused_fiber() {
    if (fibers_used_ == fibers_.size()) {
      Fiber& added = *fibers_.emplace_back(std::make_unique<Fiber>());
      const size_t skew = fibers_used_ % 32 * 384;  // or the tops of all stacks would share a few sets of the cache
      added.context.start(added.stack.get(), stack_bytes - skew, [] { instance().serve(); });
    }
    return fibers_[fibers_used_++].get();
  }

  // A fiber lasts, and is suspended here between blocks.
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
      leave_warp();
      if (cursor_ == count_ || threads_[place(cursor_)].state != State::fresh) return;
      Thread& next = threads_[current_ = place(cursor_++)];
      next.fiber = fiber;
      threadIdx = next.index;
    }
  }

  void yield() {
    Context &own = threads_[current_].fiber->context, &next = next_to_run();
    if (&next != &own) own.switch_to(next);
  }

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

  // The others of its warp no longer wait for a thread that has ended.
  void leave_warp() {
    Warp& warp = warps_[current_ / 32];
    warp.alive &= ~(1u << lane()), warp.running &= warp.alive;
    for (int t = current_ / 32 * 32, end = t + 32; warp.running != warp.alive && t < end && t < count_; ++t)
      if (threads_[t].state == State::in_warp_barrier && !(threads_[t].mask & warp.running)) release_warp(t);
  }

  // Lanes share what they receive if the whole warp has met, since none is then still to read the last values.
  void release_warp(int waiter) {
    Warp& warp = warps_[waiter / 32];
    const unsigned met = threads_[waiter].mask & warp.alive;
    const int first = waiter / 32 * 32;
    const auto receive = [&](uint64_t* values) {
      if (met == ~0u) std::memcpy(values, warp.offered, sizeof warp.offered);
      else for (int lane = 0; lane < 32; ++lane) values[lane] = met >> lane & 1 ? warp.offered[lane] : 0;
      return values;
    };
    const uint64_t* shared = met == warp.alive ? receive(warp.received) : nullptr;
    for (unsigned left = met; left; left &= left - 1) {
      const int thread = first + __builtin_ctz(left);
      threads_[thread].received = shared ? shared : receive(warp.received_apart[thread % 32]);
      wake(thread);
    }
    warp.running |= met;
  }

  void (*body_)(void*);
  void* closure_;
  bool reverse_;
  int count_, alive_, cursor_, current_, in_block_barrier_;
  size_t fibers_used_;
  uint64_t blocks_started_ = 0;
  Context home_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Line> shared_;

 public:
  static Scheduler& instance() {
    static thread_local Scheduler scheduler;
    return scheduler;
  }
};

}  // namespace stitch_host
