// The functions of arch/sm90.cuh, on the CPU.
//
// Asynchronous work completes as late as it may, so a missing wait gives a wrong answer. A TMA load fills its
// destination with NaN at once, and copies only when a thread waits for its mbarrier. A wgmma reads shared
// memory only when it is waited for.
#pragma once

#include <array>

#include "cuda.h"
#include "stitch_mma.h"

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

// One lane's share.
struct Wgmma {
  void (*multiply)(const Wgmma* lanes);
  float* accumulator;
  int columns;
  uint64_t a, b;  // descriptors: an address, and in the upper half the distance to the next box
  bool accumulates;
  const uint32_t* fragment;  // the registers that stand in for `a`; `b` is then transposed
  int age;                   // commits since it was issued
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

  std::vector<Wgmma>& own_wgmmas() { return wgmmas_[Scheduler::instance().thread()]; }

  std::vector<TmaLoad> loads;

 private:
  std::vector<std::vector<Wgmma>> wgmmas_{blockDim.x * blockDim.y * blockDim.z};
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

// A warp's 16 rows.
template <class T>
void multiply(const Wgmma* lanes) {
  constexpr int K = 32 / sizeof(T);
  const Wgmma& work = lanes[0];
  const char* shared = shared_at(0);
  const Widening<T> widen;
  const auto read = [&](uint32_t tile, unsigned row, unsigned k) {
    return widen(shared + swizzled(tile + 128 * row + k / (K / 2) * 16), k % (K / 2));
  };
  const auto total = [&](unsigned row, unsigned column) -> float& {
    return lanes[lane_of(row, column)].accumulator[register_of(row, column)];
  };
  for (int lane = 0; lane < 32 && !work.accumulates; ++lane)
    std::memset(lanes[lane].accumulator, 0, work.columns / 2 * sizeof(float));
  if (work.fragment) {
    const auto a = [&](int row, int k) { return widen(lanes[lane_of(row, k)].fragment + k / 8 * 2 + row / 8, k % 2); };
    const auto b = [&, tile = work.b](unsigned k, unsigned column) {
      return widen(shared + swizzled(uint32_t(tile) + column / 64 * uint32_t(tile >> 32) + column % 64 * 2 + 128 * k), 0);
    };
    multiply_rows<K>(work.columns, a, b, total);
  } else {
    const auto a = [&, first = threadIdx.x % 128 / 32 * 16](int row, int k) { return read(work.a, first + row, k); };
    multiply_rows<K>(work.columns, a, [&, tile = work.b](int k, int column) { return read(tile, column, k); }, total);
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
  stitch_host::once_for_warp(InFlight::get().own_wgmmas(), [](auto queue) {
    while (!queue(0).empty() && queue(0).front().age > kPending) {
      stitch_host::Wgmma lanes[32];
      for (int lane = 0; lane < 32; ++lane) {
        if (queue(lane).empty()) return __trap();
        lanes[lane] = queue(lane).front(), queue(lane).erase(queue(lane).begin());
      }
      lanes[0].multiply(lanes);
    }
  });
}

template <class T, int kCount>
void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulates) {
  InFlight::get().own_wgmmas().push_back({stitch_host::multiply<T>, d, 2 * kCount, a, b, accumulates});
}

template <class T, int kCount>
void wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
  InFlight::get().own_wgmmas().push_back({stitch_host::multiply<T>, d, 2 * kCount, 0, b, true, a});
}

}  // namespace stitch::sm90
