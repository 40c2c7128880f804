// What the stages of TmaGemm's epilogue read. Its loads start ahead of the main loop, so that none is waited for.
#pragma once

#include "tiles.cuh"

namespace stitch {

// A load of 16 bytes that the compiler leaves where it is written.
template <class T>
__device__ __forceinline__ Vec<uint32_t, 4> load_ahead(const T* from) {
#ifdef __CUDA_ARCH__
  Vec<uint32_t, 4> words;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from) : "memory");
  return words;
#else
  return *reinterpret_cast<const Vec<uint32_t, 4>*>(from);
#endif
}

// A thread's share of a tensor with a value for each column: in registers for a narrow tile, and else in the warp's
// shared memory while that lasts. The little L1 that is left would lose it to the tile's own stores.
template <class Fragment, class T>
class HeldColumns {
  using Tile = typename Fragment::Tiling;
  static constexpr int kWidth = Fragment::kWidth, kPiece = minimum(16 / int(sizeof(T)), kWidth);
  using Words = Vec<uint32_t, kWidth * sizeof(T) / 4>;

 public:
  __device__ __forceinline__ HeldColumns(Fragment& fragment, const T* data) : fragment_(fragment), data_(data) {
    if constexpr (Tile::kIsNarrow) {
      fragment.for_vectors([&](int v) { held_[v] = *reinterpret_cast<const Words*>(data + fragment.column(v)); });
    } else if (fragment.has_scratch(Tile::BLOCK_N * sizeof(T))) {
      shared_ = reinterpret_cast<T*>(fragment.take_scratch(Tile::BLOCK_N * sizeof(T))), is_shared_ = true;
#pragma unroll
      for (int first = 0; first < Tile::BLOCK_N; first += 32 * kPiece) {
        const int at = first + threadIdx.x % 32 * kPiece;
        if (at < Tile::BLOCK_N && fragment.has_column(at)) copy_async(shared_ + at, data + fragment.column_at(at));
      }
    }
  }

  // After the main loop.
  __device__ __forceinline__ void wait() const {
#if __CUDA_ARCH__ >= 800
    if (is_shared_) asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    if (is_shared_) __syncwarp();
  }

  __device__ __forceinline__ Vec<float, kWidth> operator()(int v) const {
    if (!fragment_.has_vector(v)) return splat<kWidth>(0.0f);
    if constexpr (Tile::kIsNarrow) return load_floats<kWidth>(reinterpret_cast<const T*>(&held_[v]));
    if (is_shared_) return load_floats<kWidth>(shared_ + (4 * v + threadIdx.x % 4) * kWidth);
    return load_floats<kWidth>(data_ + fragment_.column(v));
  }

 private:
  __device__ __forceinline__ static void copy_async(T* to, const T* from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                 ::"r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from), "n"(kPiece * sizeof(T)) : "memory");
#else
    memcpy(to, from, kPiece * sizeof(T));
#endif
  }

  const Fragment& fragment_;
  const T* data_;
  T* shared_ = nullptr;
  bool is_shared_ = false;
  Words held_[Tile::kIsNarrow ? Fragment::kVectors : 1];
};

// A thread's share of a matrix of the result's shape. As many vectors as the spare registers hold are read ahead,
// and the others from L2, as the epilogue frees registers for them.
template <class Fragment, class T>
class HeldMatrix {
  static_assert(sizeof(T) * Fragment::kWidth == 16, "it has the size of the result's type");
  static constexpr int kAhead = Fragment::Tiling::kSpareRegisters / (4 * Fragment::kRows);

 public:
  __device__ __forceinline__ HeldMatrix(const Fragment& fragment, const T* data) : fragment_(fragment), data_(data) {
    read_up_to(kAhead);
    fragment.for_vectors([&](int v) {
#pragma unroll
      for (int r = 0; r < Fragment::kRows; ++r)
        if (v >= kAhead) prefetch(address(r, v));
    });
  }

  __device__ __forceinline__ typename Fragment::Values operator()(int v) {
    read_up_to(maximum(kAhead + 2 * v, v + 1));
    typename Fragment::Values values;
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) values[r] = load_floats<Fragment::kWidth>(reinterpret_cast<const T*>(&held_[r][v]));
    return values;
  }

 private:
  __device__ __forceinline__ void read_up_to(int end) {
#pragma unroll
    for (int i = 0; i < Fragment::kVectors * Fragment::kRows; ++i) {
      const int v = i / Fragment::kRows, r = i % Fragment::kRows;
      if (v >= count_ && v < end) held_[r][v] = fragment_.has_vector(v) ? load_ahead(address(r, v)) : Vec<uint32_t, 4>{};
    }
    count_ = maximum(count_, end);
  }

  __device__ const T* address(int r, int v) const {
    return data_ + fragment_.readable_row(r) * Fragment::kResults + fragment_.column(0) + 4 * Fragment::kWidth * v;
  }

  const Fragment& fragment_;
  const T* data_;
  int count_ = 0;
  Vec<uint32_t, 4> held_[Fragment::kRows][Fragment::kVectors];
};

}  // namespace stitch
