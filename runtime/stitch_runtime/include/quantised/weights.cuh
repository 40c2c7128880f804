// Quantised weights [N, K], read where they lie and decoded in registers: a format as gemv/formats.cuh has them.
//
//   weight[n][k] = (code[n][k] - zero_point[n][g]) * scale[n][g],  where g = k / kGroup
//               or  code[n][k] * scale[n][g] + offset[n][g]
#pragma once

#include "../gemv/formats.cuh"
#include "codes.cuh"

namespace stitch {

// A term of those formulas: one number for each group of each row.
template <class Number>
struct PerGroup {
  using Stored = Number;
  const Stored* data;
  int row_stride, group_stride;

  __device__ const Stored* at(int row, int group) const { return data + row * row_stride + group * group_stride; }

  // Its bits. As in `load_streaming`, the load is issued where it stands.
  __device__ __forceinline__ static uint32_t load(const Stored* from) {
    uint32_t bits = 0;
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Stored) == 1) asm volatile("ld.global.u8 %0, [%1];" : "=r"(bits) : "l"(from));
    if constexpr (sizeof(Stored) == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(from));
    if constexpr (sizeof(Stored) == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(bits) : "l"(from));
#else
    memcpy(&bits, from, sizeof(Stored));
#endif
    return bits;
  }

  __device__ __forceinline__ static float value(uint32_t bits) {
    Stored stored;
    memcpy(&stored, &bits, sizeof stored);
    return float(stored);
  }

  // Whether `pair<T>` is exact.
  template <class T> static constexpr bool kFits = sizeof(T) == 2 && (std::is_same_v<Stored, T> || sizeof(Stored) == 1);

  template <class T>
  __device__ __forceinline__ static uint32_t pair(uint32_t bits) {
    return std::is_same_v<Stored, T> ? pick_bytes(bits, 0, 0x1010) : pack_pair<T>(value(bits), value(bits));
  }
};

template <class Stored> struct Scales : PerGroup<Stored> { static constexpr bool kIsGiven = true; };
template <class Stored> struct ZeroPoints : PerGroup<Stored> { static constexpr bool kIsGiven = true, kIsOffset = false; };
template <class Stored> struct Offsets : PerGroup<Stored> { static constexpr bool kIsGiven = true, kIsOffset = true; };
struct Absent : PerGroup<uint8_t> { static constexpr bool kIsGiven = false, kIsOffset = false; };

// `Shift` is ZeroPoints or Offsets.
template <class T, class Codes, int kGroup = Codes::kChunk, class Scale = Absent, class Shift = Absent>
struct Quantised : MmaColumns {
  using Element = T;
  static constexpr int kChunk = Codes::kChunk, kPairs = kChunk / 8;
  static constexpr int kNumGroups = maximum(Codes::kSpan / kGroup, 1), kNumTerms = Scale::kIsGiven + Shift::kIsGiven;
  static_assert(kGroup % Codes::kSpan == 0 || (Codes::kSpan % kGroup == 0 && kGroup % 8 == 0), "groups must suit the lanes");
  static_assert(Scale::kIsGiven || !Shift::kIsGiven, "a shift goes with a scale");

  // Whether a lane's codes are all neighbours, and where its pair p is in a chunk.
  static constexpr bool kHasRuns = Codes::kSpan < kChunk;
  __device__ static int position(int p) { return Codes::position(p); }

  // A lane's share of a chunk of one row: the codes, and then the terms of each group.
  struct Row {
    uint32_t words[4 + kNumGroups * kNumTerms];
    __device__ Bytes16 codes() const { return {{words[0], words[1], words[2], words[3]}}; }
    __device__ uint32_t term(int p, int which) const { return words[4 + p * kNumGroups / kPairs * kNumTerms + which]; }
  };
  struct TwoRows { Row top, bottom; };

  // Where all four lanes of a quad have the same terms, each loads one of them, which saves loads and registers.
  static constexpr bool kSharesTerms = Scale::kIsGiven && kGroup % kChunk == 0 &&
                                       (!Shift::kIsGiven || std::is_same_v<typename Scale::Stored, typename Shift::Stored>);
  struct SharedTerms {
    uint32_t top[4], bottom[4], term;
  };
  using Fragment = std::conditional_t<kSharesTerms, SharedTerms, TwoRows>;

  // Decoding a round takes as long as loading one.
  static constexpr int kBytesInFlight = 288, kRoundsInFlight = 2;
  static constexpr bool kHasCodes = true;

  using Code = typename Codes::Stored;
  const Code* codes;
  int64_t stride;
  Scale scales;
  Shift shifts;

  Quantised() = default;
  __host__ __device__ Quantised(const Code* codes, int64_t stride) : codes(codes), stride(stride), scales{}, shifts{} {}
  __host__ __device__ Quantised(const Code* codes, const typename Scale::Stored* scales, int64_t stride, int row_stride,
                                int group_stride)
      : codes(codes), stride(stride), scales{{scales, row_stride, group_stride}}, shifts{} {}
  __host__ __device__ Quantised(const Code* codes, const typename Scale::Stored* scales, const typename Shift::Stored* shifts,
                                int64_t stride, int row_stride, int group_stride, int shift_row_stride, int shift_group_stride)
      : codes(codes), stride(stride), scales{{scales, row_stride, group_stride}},
        shifts{{shifts, shift_row_stride, shift_group_stride}} {}

  __device__ __forceinline__ Row load_row(int row, int k) const {
    const Bytes16 bytes = load_codes(row, k);
    Row loaded = {{bytes[0], bytes[1], bytes[2], bytes[3]}};
#pragma unroll
    for (int g = 0; g < kNumGroups; ++g) {
      const int group = unsigned(k + (kGroup % kChunk ? Codes::position(g * kPairs / kNumGroups) : 0)) / kGroup;
      if constexpr (Scale::kIsGiven) loaded.words[4 + g * kNumTerms] = Scale::load(scales.at(row, group));
      if constexpr (Shift::kIsGiven) loaded.words[5 + g * kNumTerms] = Shift::load(shifts.at(row, group));
    }
    return loaded;
  }

  __device__ __forceinline__ Fragment load(int first, int last, int k) const {
    const int top = minimum(first + column(0), last), bottom = minimum(first + column(1), last);
    if constexpr (kSharesTerms) {
      const int row = own_quad() < 2 ? top : bottom, group = unsigned(k) / kGroup;
      auto term = scales.at(row, group);
      if constexpr (Shift::kIsGiven) term = own_quad() % 2 ? shifts.at(row, group) : term;
      const Bytes16 a = load_codes(top, k), b = load_codes(bottom, k);
      return {{a[0], a[1], a[2], a[3]}, {b[0], b[1], b[2], b[3]}, Scale::load(term)};
    } else {
      return {load_row(top, k), load_row(bottom, k)};
    }
  }

  // The weights of pairs p and p + 1. Unless `kScales`, they have yet to be multiplied by the scale.
  template <bool kScales = true>
  __device__ __forceinline__ static QuadOf<T> decode(const Row& row, int p) {
    using Half = std::conditional_t<sizeof(T) == 2, T, bfloat16>;
    constexpr bool kHasScale = kScales && Scale::kIsGiven, kHasZeroPoint = Shift::kIsGiven && !Shift::kIsOffset;
    const uint32_t scale = kHasScale ? row.term(p, 0) : 0, shift = Shift::kIsGiven ? row.term(p, 1) : 0;
    QuadOf<Half> pairs = {{Codes::template pair<Half>(row.codes(), p), Codes::template pair<Half>(row.codes(), p + 1)}};
    if constexpr (Shift::template kFits<T> && (!kHasScale || Scale::template kFits<T>)) {
      const uint32_t shift_pair = Shift::kIsGiven ? Shift::template pair<T>(shift) : 0;
#pragma unroll
      for (uint32_t& pair : pairs.lanes) {
        if constexpr (kHasZeroPoint) pair = subtract_pairs<T>(pair, shift_pair);
        if constexpr (kHasScale) pair = fma_pairs<T>(pair, Scale::template pair<T>(scale), Shift::kIsOffset ? shift_pair : 0);
      }
      return pairs;
    } else {
      return pack_quad<T>(each(unpack_quad<Half>(pairs), [&](float value) {
        if constexpr (kHasZeroPoint) value -= Shift::value(shift);
        if constexpr (kHasScale) value *= Scale::value(scale);
        return Shift::kIsOffset ? value + Shift::value(shift) : value;
      }));
    }
  }

  // Where a chunk has one scale, that is applied to the sum, which is cheaper and rounds no weight. An offset is
  // then multiplied by the sum of x, which a second MMA gives, and also takes away the bias of a nibble.
  __device__ __forceinline__ static void multiply(Quad& acc, const Fragment& loaded, const T* x) {
    constexpr bool kSumsX = Shift::kIsOffset && kGroup % kChunk == 0 && Codes::kHasNibbles && sizeof(T) == 2;
    constexpr bool kScalesSum = kSumsX || (Scale::kIsGiven && !Shift::kIsOffset && kGroup % kChunk == 0);
    const TwoRows weights = rows_of(loaded);
    const auto decoded = [](const Row& row, int p) -> QuadOf<T> {
      if constexpr (kSumsX) return {{Codes::template biased<T>(row.codes(), p), Codes::template biased<T>(row.codes(), p + 1)}};
      else return decode<!kScalesSum>(row, p);
    };
    Quad sum = kScalesSum ? Quad{} : acc, sum_x = {};
#pragma unroll
    for (int first = 0; first < kPairs; first += kPairsPerLoad) {
      const Bytes16 own = load_x(x, first);
#pragma unroll
      for (int p = first; p < first + kPairsPerLoad; p += 2) {
        mma_quads<T>(sum, decoded(weights.top, p), decoded(weights.bottom, p), quad<T>(own, (p - first) / 2));
        if constexpr (kSumsX) mma_quads<T>(sum_x, ones(), ones(), quad<T>(own, (p - first) / 2));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Row& row = i < 2 ? weights.top : weights.bottom;
      if constexpr (kSumsX) sum[i] -= Codes::template kBias<T> * sum_x[i], acc[i] += sum_x[i] * Shift::value(row.term(0, 1));
      if constexpr (kScalesSum) acc[i] += sum[i] * Scale::value(row.term(0, 0));
      else acc[i] = sum[i];
    }
  }

 private:
  static constexpr int kPairsPerLoad = 8 / sizeof(T);

  __device__ static QuadOf<T> ones() { return {{in_both_halves(kOne<T>), in_both_halves(kOne<T>)}}; }
  __device__ __forceinline__ Bytes16 load_codes(int row, int k) const { return load_streaming(codes + Codes::offset(row, k, stride)); }

  __device__ __forceinline__ static TwoRows rows_of(const TwoRows& rows) { return rows; }
  __device__ __forceinline__ static TwoRows rows_of(const SharedTerms& loaded) {
    TwoRows rows;
#pragma unroll
    for (int i = 0; i < 4; ++i) rows.top.words[i] = loaded.top[i], rows.bottom.words[i] = loaded.bottom[i];
#pragma unroll
    for (int i = 0; i < kNumTerms; ++i)
      rows.top.words[4 + i] = __shfl_sync(~0u, loaded.term, i, 4), rows.bottom.words[4 + i] = __shfl_sync(~0u, loaded.term, 2 + i, 4);
    return rows;
  }

  // The 16 bytes of x that go with the pairs from `first`.
  __device__ __forceinline__ static Bytes16 load_x(const T* x, int first) {
    if constexpr (kHasRuns) return load_bytes(x + Codes::position(first));
    Bytes16 own;
#pragma unroll
    for (int i = 0; i < kPairsPerLoad; ++i)
      memcpy(&own[i * sizeof(T) / 2], __builtin_assume_aligned(x + Codes::position(first + i), 2 * sizeof(T)), 2 * sizeof(T));
    return own;
  }
};

}  // namespace stitch
