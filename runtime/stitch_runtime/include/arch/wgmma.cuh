// Hopper's warpgroup MMA, with its operands in shared memory as TMA leaves them. Include sm90.cuh for it.
#pragma once

#include "../base.cuh"

namespace stitch::sm90 {

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until all but the last `kPending` committed groups are done.
template <int kPending>
__device__ void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory"); }

// Keeps the compiler from moving work on a wgmma's registers across this point: goes before a fence, and after a wait.
template <class Register, int kCount>
__device__ __forceinline__ void pin(Register (&registers)[kCount]) {
#pragma unroll
  for (Register& value : registers) {
    if constexpr (std::is_same_v<Register, float>) asm volatile("" : "+f"(value)::"memory");
    else asm volatile("" : "+r"(value)::"memory");
  }
}

// A wgmma operand that lies in shared memory as TMA leaves it: in boxes with rows of 128 bytes, swizzled.
// `box_bytes` is the distance to its next 64 columns, which only a transposed operand reaches.
__device__ inline uint64_t describe(uint32_t address, uint32_t box_bytes = 16) {
  constexpr uint64_t eight_rows = 1024 / 16, swizzle_128 = 1;
  return ((address & 0x3FFFF) / 16 | box_bytes / 16 << 16) | eight_rows << 32 | swizzle_128 << 62;
}

__device__ inline uint64_t advanced(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & ~0ull << 32) | (uint32_t(descriptor) + bytes / 16);
}

#define STITCH_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define STITCH_D16(i) STITCH_D4(i), STITCH_D4(i + 4), STITCH_D4(i + 8), STITCH_D4(i + 12)
#define STITCH_D_N32 STITCH_D16(0)
#define STITCH_D_N64 STITCH_D_N32, STITCH_D16(16)
#define STITCH_D_N96 STITCH_D_N64, STITCH_D16(32)
#define STITCH_D_N128 STITCH_D_N96, STITCH_D16(48)
#define STITCH_D_N160 STITCH_D_N128, STITCH_D16(64)
#define STITCH_D_N192 STITCH_D_N160, STITCH_D16(80)
#define STITCH_D_N224 STITCH_D_N192, STITCH_D16(96)
#define STITCH_D_N256 STITCH_D_N224, STITCH_D16(112)
#define STITCH_LIST_N32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define STITCH_LIST_N64 STITCH_LIST_N32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define STITCH_LIST_N96 STITCH_LIST_N64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define STITCH_LIST_N128 STITCH_LIST_N96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define STITCH_LIST_N160 STITCH_LIST_N128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define STITCH_LIST_N192 STITCH_LIST_N160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define STITCH_LIST_N224 STITCH_LIST_N192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define STITCH_LIST_N256 STITCH_LIST_N224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define STITCH_WGMMA_OF(Type, kind, transposes, n, operands, flag, ...)                                   \
  if constexpr (std::is_same_v<T, Type> && 2 * kCount == n)                                               \
    asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n kind " {" \
                 STITCH_LIST_N##n "}, " operands ", p, 1, 1" transposes ";}" : STITCH_D_N##n : __VA_ARGS__);
#define STITCH_WGMMA_16_BIT(...) \
  STITCH_WGMMA_OF(bfloat16, "k16.f32.bf16.bf16", __VA_ARGS__) STITCH_WGMMA_OF(float16, "k16.f32.f16.f16", __VA_ARGS__)
#define STITCH_WGMMA_EACH_TYPE(...) \
  STITCH_WGMMA_16_BIT(", 0, 0", __VA_ARGS__) STITCH_WGMMA_OF(float, "k8.f32.tf32.tf32", "", __VA_ARGS__) \
  STITCH_WGMMA_OF(float8_e4m3fn, "k32.f32.e4m3.e4m3", "", __VA_ARGS__)
#define STITCH_WGMMA_SS(...) STITCH_WGMMA_EACH_TYPE(__VA_ARGS__, "l"(a), "l"(b), "r"(int(accumulates)))
#define STITCH_WGMMA_RS(...) STITCH_WGMMA_16_BIT(", 1", __VA_ARGS__, "1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// Starts d = a b' (or d += a b') for a warpgroup, where a has 64 rows of 32 bytes and b has 2 * kCount.
// Floats are multiplied as TF32.
template <class T, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulates) {
  static_assert(kCount % 16 == 0 && kCount <= 128, "N is a multiple of 32, up to 256");
  STITCH_WGMMA_SS(32, "%16, %17", "%18")
  STITCH_WGMMA_SS(64, "%32, %33", "%34")
  STITCH_WGMMA_SS(96, "%48, %49", "%50")
  STITCH_WGMMA_SS(128, "%64, %65", "%66")
  STITCH_WGMMA_SS(160, "%80, %81", "%82")
  STITCH_WGMMA_SS(192, "%96, %97", "%98")
  STITCH_WGMMA_SS(224, "%112, %113", "%114")
  STITCH_WGMMA_SS(256, "%128, %129", "%130")
}

// Starts d += a b in 16 bits, with a in registers, and b transposed: [16, 2 * kCount].
template <class T, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kCount % 32 == 0 && kCount <= 128, "N is a multiple of 64, up to 256");
  STITCH_WGMMA_RS(64, "{%32,%33,%34,%35}, %36")
  STITCH_WGMMA_RS(128, "{%64,%65,%66,%67}, %68")
  STITCH_WGMMA_RS(192, "{%96,%97,%98,%99}, %100")
  STITCH_WGMMA_RS(256, "{%128,%129,%130,%131}, %132")
}

}  // namespace stitch::sm90
