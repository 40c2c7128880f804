// How the codes of a quantised matrix [N, K] lie in memory, and how a lane turns its 16 bytes of a row into
// pairs of 16-bit floats, exactly. The four lanes of a quad share a chunk of the row. A layout has:
//
//   Stored                  the tensor's element type
//   kChunk                  the codes in a chunk
//   kSpan                   the length of the aligned part of a chunk that one lane's codes lie in
//   offset(row, k, stride)  where this lane's bytes of the chunk at k are
//   position(p)             where in the chunk this lane's pair p of neighbouring codes is
//   pair<T>(bytes, p)       their values
//
// An integer becomes a float with no conversion instruction, of which an SM does only 16 a cycle: it is put into
// the mantissa of a power of two whose last place is 1, and that power is subtracted again.
#pragma once

#include "../arch/pairs.cuh"
#include "../arch/quads.cuh"

namespace stitch {

// 128 in bfloat16, and 1024 in float16.
template <class T>
constexpr uint32_t kUnitInLastPlace = std::is_same_v<T, bfloat16> ? 0x4300 : 0x6400;

// What the bits of an integer code stand for.
enum class Sign {
  none,    // from 0 up
  twos,    // two's complement
  excess,  // from 0 up, less half their range: a nibble minus 8, or a byte minus 128
};

// For a layout whose halves(bytes, p) has a code in the lowest nibble of each half.
template <class Layout, Sign kSign>
struct Nibbles {
  static constexpr bool kHasNibbles = true;
  static constexpr uint32_t kZero = kSign == Sign::none ? 0 : 8;
  template <class T> static constexpr float kBias = (std::is_same_v<T, bfloat16> ? 128 : 1024) + kZero;

  // The values plus `kBias`.
  template <class T>
  __device__ __forceinline__ static uint32_t biased(const Bytes16& bytes, int p) {
    constexpr uint32_t flips = kUnitInLastPlace<T> | (kSign == Sign::twos ? 8 : 0);
    return mask_and_flip(Layout::halves(bytes, p), in_both_halves(0xf), in_both_halves(flips));
  }

  template <class T>
  __device__ __forceinline__ static uint32_t pair(const Bytes16& bytes, int p) {
    return subtract_pairs<T>(biased<T>(bytes, p), in_both_halves(kUnitInLastPlace<T> | kZero));
  }
};

// The low byte of each half. bfloat16 has room for seven bits, so the eighth chooses what is subtracted.
template <class T, Sign kSign>
__device__ __forceinline__ uint32_t decode_bytes(uint32_t halves) {
  constexpr uint32_t unit = in_both_halves(kUnitInLastPlace<T>), top = in_both_halves(0x80);
  const uint32_t low = mask_and_flip(halves, in_both_halves(0x7f), unit);
  const uint32_t value = subtract_pairs<T>(low, mask_and_flip(halves, top, kSign == Sign::twos ? unit : unit | top));
  return kSign == Sign::none ? subtract_pairs<T>(value, pack_pair<T>(-128, -128)) : value;
}

// Row by row, with `kPerByte` codes in each byte. Rows start on multiples of 16 bytes.
template <class Element, int kPerByte>
struct RowMajorCodes {
  using Stored = Element;
  static constexpr int kSpan = 16 * kPerByte, kChunk = 4 * kSpan;

  __device__ static int64_t offset(int row, int k, int64_t stride) {
    return row * stride + 16 / int(sizeof(Stored)) * own_quad() + k / int(kPerByte * sizeof(Stored));
  }
  __device__ static int position(int p) { return kSpan * own_quad() + 2 * p; }
};

template <class Stored, Sign kSign = std::is_signed_v<Stored> ? Sign::twos : Sign::none>
struct Int8Codes : RowMajorCodes<Stored, 1> {
  static constexpr bool kHasNibbles = false;

  template <class T>
  __device__ __forceinline__ static uint32_t pair(const Bytes16& bytes, int p) {
    return decode_bytes<T, kSign>(pick_bytes(bytes[p / 2], 0, p % 2 ? 0x3322 : 0x1100));
  }
};

template <class Stored>
struct Float8Codes : RowMajorCodes<Stored, 1> {
  static constexpr bool kHasNibbles = false;

  template <class T>
  __device__ __forceinline__ static uint32_t pair(const Bytes16& bytes, int p) {
    uint32_t halves = pick_bytes(bytes[p / 2], 0, p % 2 ? 0x3424 : 0x1404);  // E5M2 is the high byte of a float16
    if constexpr (Stored::kIsE4M3) {
#if __CUDA_ARCH__ >= 890
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(bytes[p / 2] >> p % 2 * 16)));
#else
      const Stored* codes = reinterpret_cast<const Stored*>(&halves);
      halves = pack_pair<float16>(codes[1], codes[3]);
#endif
    }
    if constexpr (std::is_same_v<T, float16>) return halves;
    const Vec<float, 2> values = unpack_pairs<float16, 1>({{halves}});
    return pack_pair<T>(values[0], values[1]);
  }
};

// Which nibble of a byte has the earlier of its two codes.
enum class First { low, high };

template <class Stored, Sign kSign, First kFirst>
struct Int4Codes : RowMajorCodes<Stored, 2>, Nibbles<Int4Codes<Stored, kSign, kFirst>, kSign> {
  __device__ __forceinline__ static uint32_t halves(const Bytes16& bytes, int p) {
    const uint32_t word = bytes[p / 4], choice = (kFirst == First::low ? 0x4400 : 0x0044) + p % 4 * 0x1111;
    return pick_bytes(word, word >> 4, choice);
  }
};

// [N / 8, K / 128, 32, 4], as PyTorch's _convert_weight_to_int4pack leaves them: in the order of the MMA's lanes.
struct TiledInt4Codes : Nibbles<TiledInt4Codes, Sign::excess> {
  using Stored = int32_t;
  static constexpr int kSpan = 128, kChunk = 128;

  __device__ static int64_t offset(int row, int k, int64_t stride) {
    return (row >> 3) * stride + (row & 7) * 16 + 4 * own_quad() + k;
  }
  __device__ static int position(int p) { return 8 * p + 2 * own_quad(); }

  __device__ __forceinline__ static uint32_t halves(const Bytes16& bytes, int p) { return bytes[p / 4] >> p % 4 * 4; }
};

}  // namespace stitch
