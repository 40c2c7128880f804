// The functions of arch/sm90.cuh, on the CPU.
//
// Asynchronous work completes as late as it may, so a missing wait gives a wrong answer. A TMA load fills its
// destination with NaN at once, and copies only when a thread waits for its mbarrier. A wgmma reads shared
// memory only when it is waited for.
#pragma once

#include <array>

#include "cuda.h"

namespace stitch_host {

// The hardware's is as opaque, and as large.
struct Mbarrier {
  int32_t bytes;
  uint32_t arrivals : 15, missing : 15, phase : 1;
};

struct TmaLoad {
  Mbarrier* barrier;
  uint32_t to;
  CUtensorMap map;
  int at[5];  // innermost first
  int tap[2];  // in im2col mode

  // Where one row of the box starts.
  std::array<int64_t, 5> row(int index) const {
    std::array<int64_t, 5> place = {at[0], at[1], at[2], at[3], at[4]};
    if (!map.windows[0].step) {
      for (int d = 1; d < 5; index /= map.box[d++]) place[d] += index % map.box[d];
      return place;
    }
    for (int d = 0; d < 2; ++d) {
      const auto [first, last, step] = map.windows[d];
      const int count = (last - first) / step + 1, number = (at[1 + d] - first) / step + index;
      place[1 + d] = first + number % count * step + tap[d], index = number / count;
    }
    return place[3] += index, place;
  }
};

struct Wgmma {
  void (*multiply)(const Wgmma&);
  float* accumulator;
  uint64_t a, b;  // descriptors: an address, and in the upper half the distance to the next box
  bool accumulates;
  const uint32_t* fragments[4];  // in place of `a`, the registers of the four lanes of its rows; `b` is then transposed
  int age;                       // commits since it was issued
};

// What the running block has started and not yet waited for.
class InFlight {
 public:
  static InFlight& get() {
    static thread_local InFlight work;
    const uint64_t block = Scheduler::instance().blocks_started();
    if (work.block_ != block) work = {}, work.block_ = block;
    return work;
  }

  std::vector<Wgmma>& own_wgmmas() {
    const size_t thread = Scheduler::instance().thread();
    if (wgmmas_.size() <= thread) wgmmas_.resize(thread + 1);
    return wgmmas_[thread];
  }

  std::vector<TmaLoad> loads;

 private:
  std::vector<std::vector<Wgmma>> wgmmas_;
  uint64_t block_ = 0;
};

// A shared address is an offset into the block's dynamic shared memory.
inline char* shared_at(uint32_t address) { return static_cast<char*>(Scheduler::instance().dynamic_shared()) + address; }

inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

inline uint32_t rounded_to_tf32(uint32_t bits) {
  return std::isnan(bit_cast<float>(bits)) ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fff;
}

inline void update(Mbarrier& barrier, int arrivals, int bytes) {
  barrier.missing -= arrivals, barrier.bytes += bytes;
  if (barrier.missing > 0) return;
  if (barrier.bytes == 0) barrier.missing = barrier.arrivals, barrier.phase ^= 1;
  Scheduler::instance().notify(&barrier);
}

// Completes one of the loads that count at `barrier`, if there is any.
inline bool complete_load(Mbarrier& barrier) {
  std::vector<TmaLoad>& loads = InFlight::get().loads;
  for (size_t i = 0; i < loads.size(); ++i) {
    if (loads[i].barrier != &barrier) continue;
    const TmaLoad load = loads[i];
    loads.erase(loads.begin() + i);
    const int size = int(load.map.byte_strides[0]);
    for (int piece = 0; piece < load.map.box_rows() * 8; ++piece) {
      const char* from = load.map.data;
      bool is_inside = true;
      std::array<int64_t, 5> at = load.row(piece / 8);
      at[0] += piece % 8 * 16 / size;
      for (int d = 0; d < 5; ++d) from += at[d] * load.map.byte_strides[d], is_inside &= at[d] >= 0 && at[d] < load.map.sizes[d];
      uint32_t words[4] = {};
      if (is_inside) std::memcpy(words, from, min(size * (load.map.sizes[0] - load.at[0]) - piece % 8 * 16, 16));
      for (uint32_t& word : words) word = size == 4 ? rounded_to_tf32(word) : word;
      std::memcpy(shared_at(swizzled(load.to + 16 * piece)), words, 16);
    }
    update(barrier, 0, -load.map.box_rows() * 128);
    return true;
  }
  return false;
}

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

// One thread's share: of every 8 columns two neighbours, in two rows that are 8 apart.
template <class T, int kCount>
void multiply(const Wgmma& work) {
  constexpr int K = 32 / sizeof(T);
  const char* shared = shared_at(0);
  const Widening<T> widen;
  const auto read = [&](float (&values)[K], uint32_t tile, int row) {
    for (int half = 0; half < 2; ++half) {
      const char* piece = shared + swizzled(tile + 128 * row + 16 * half);
#pragma GCC unroll 8
      for (int k = 0; k < K / 2; ++k) values[K / 2 * half + k] = widen(piece, k);
    }
  };
  const auto read_transposed = [&](float (&values)[K], uint64_t tile, int column) {
    const uint32_t first = uint32_t(tile) + column / 64 * uint32_t(tile >> 32) + column % 64 * 2;
    for (int k = 0; k < K; ++k) values[k] = widen(shared + swizzled(first + 128 * k), 0);
  };
  const int thread = threadIdx.x % 128;
  float a[2][K], b[K];
  for (int row = 0; row < 2; ++row) {
    if (!work.fragments[0]) read(a[row], work.a, thread / 32 * 16 + thread % 32 / 4 + 8 * row);
    else for (int k = 0; k < K; ++k) a[row][k] = widen(work.fragments[k / 2 % 4] + k / 8 * 2 + row, k % 2);
  }
  for (int i = 0; i < kCount / 2; ++i) {
    const int column = i / 2 * 8 + thread % 4 * 2 + i % 2;
    if (work.fragments[0]) read_transposed(b, work.b, column);
    else read(b, work.b, column);
    for (int row = 0; row < 2; ++row) {
      float &total = work.accumulator[i / 2 * 4 + 2 * row + i % 2], sums[4] = {};
#pragma GCC unroll 16
      for (int k = 0; k < K; ++k) sums[k % 4] += a[row][k] * b[k];
      total = (work.accumulates ? total : 0) + ((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
  }
}

}  // namespace stitch_host

namespace stitch::sm90 {

using stitch_host::InFlight, stitch_host::Mbarrier, stitch_host::Scheduler, stitch_host::shared_at;

inline uint32_t shared_base() { return 0; }
inline const void* shared_pointer(uint32_t address) { return shared_at(address); }

template <int kWords>
void store_shared(uint32_t address, const uint32_t (&words)[kWords]) { std::memcpy(shared_at(address), words, sizeof words); }
inline void async_proxy_fence() {}

inline Mbarrier& mbarrier_at(uint32_t address) { return *reinterpret_cast<Mbarrier*>(shared_at(address)); }
inline void mbarrier_init(uint32_t barrier, uint32_t arrivals) { mbarrier_at(barrier) = {0, arrivals, arrivals, 0}; }
inline void mbarrier_init_fence() {}
inline void mbarrier_arrive(uint32_t barrier) { update(mbarrier_at(barrier), 1, 0); }
inline void mbarrier_arrive_expect_tx(uint32_t barrier, int bytes) { update(mbarrier_at(barrier), 1, bytes); }

inline void mbarrier_wait(uint32_t address, int parity) {
  Mbarrier& barrier = mbarrier_at(address);
  while (barrier.phase == parity)
    if (barrier.missing > 0 || !complete_load(barrier)) Scheduler::instance().wait_for(&barrier);
}

inline void tma_prefetch(const CUtensorMap&) {}
inline void tma_prefetch(const CUtensorMap&, const int (&)[4]) {}

template <int kRank>
void tma_load(uint32_t to, const CUtensorMap& map, const int (&at)[kRank], uint32_t barrier, const int (&tap)[2] = {}) {
  std::memset(shared_at(to), 0xff, map.box_rows() * 128);
  InFlight::get().loads.push_back({&mbarrier_at(barrier), to, map, {}, {tap[0], tap[1]}});
  std::memcpy(InFlight::get().loads.back().at, at, sizeof at);
  Scheduler::instance().notify(&mbarrier_at(barrier));
}

inline void tma_load_im2col(uint32_t to, const CUtensorMap& map, const int (&at)[4], const int (&tap)[2], uint32_t barrier) {
  tma_load(to, map, at, barrier, tap);
}

template <int> void release_registers() {}
template <int> void claim_registers() {}

template <class Registers> void pin(Registers&) {}
inline uint64_t describe(uint32_t address, uint32_t box_bytes = 16) { return address | uint64_t(box_bytes) << 32; }
inline uint64_t advanced(uint64_t descriptor, uint32_t bytes) { return descriptor + bytes; }
inline void wgmma_fence() { __syncwarp(); }

inline void wgmma_commit() {
  for (stitch_host::Wgmma& work : InFlight::get().own_wgmmas()) ++work.age;
}

template <int kPending>
void wgmma_wait() {
  std::vector<stitch_host::Wgmma>& queue = InFlight::get().own_wgmmas();
  for (; !queue.empty() && queue.front().age > kPending; queue.erase(queue.begin())) queue.front().multiply(queue.front());
  __syncwarp();
}

template <class T, int kCount>
void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulates) {
  InFlight::get().own_wgmmas().push_back({stitch_host::multiply<T, kCount>, d, a, b, accumulates});
}

template <class T, int kCount>
void wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
  stitch_host::Wgmma work{stitch_host::multiply<T, kCount>, d, 0, b, true};
  const uint64_t* lanes = Scheduler::instance().exchange(~0u, reinterpret_cast<uint64_t>(a));
  for (int i = 0; i < 4; ++i) work.fragments[i] = reinterpret_cast<const uint32_t*>(lanes[stitch_host::lane() / 4 * 4 + i]);
  InFlight::get().own_wgmmas().push_back(work);
}

}  // namespace stitch::sm90
