// Vectors of the instruction set that this build is for, and arithmetic that gives each lane the same bits wherever
// the lane stands. Only this file and simd_dots.h know one instruction set's vectors from another's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(PW_ISA_amx)
#define PW_ISA_avx512_bf16  // its vectors; the amx_*.h files add the tiles
#endif

// With PW_EMULATE, a build keeps its shapes but does its dot products in plain C++, so any machine can test them.
#if defined(PW_EMULATE)
#elif defined(PW_ISA_avx512_bf16) || defined(PW_ISA_avx512) || defined(PW_ISA_avx2)
#define PW_X86
#include <immintrin.h>
#elif defined(PW_ISA_neon) || defined(PW_ISA_neon_bf16)
#define PW_ARM
#include <arm_neon.h>
#endif

#define PW_INLINE inline __attribute__((always_inline))
#define PW_LAMBDA __attribute__((always_inline))
#define PW_UNROLL _Pragma("GCC unroll 32")

namespace PW_ISA {

#if defined(PW_ISA_amx)
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

// Floats in a vector.
#if defined(PW_ISA_avx512_bf16) || defined(PW_ISA_avx512)
constexpr int kLanes = 16;
#elif defined(PW_ISA_avx2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity(), kNan = std::numeric_limits<float>::quiet_NaN();

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

template <class T>
constexpr T ceil_div(T x, int64_t by) {
  return (x + by - 1) / by;
}

template <class T>
constexpr T round_up(T x, int64_t to) {
  return ceil_div(x, to) * to;
}

template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class T = Floats>
PW_INLINE T load(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->value;
}

template <class T>
PW_INLINE void store(void* to, T value) {
  static_cast<Unaligned<T>*>(to)->value = value;
}

PW_INLINE Floats splat(float x) { return x - Floats{}; }  // subtracting keeps the sign of a zero

PW_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFFu); }
PW_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

template <class Vector>
PW_INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

// first, first + 1, ...
PW_INLINE Ints counting_from(int first) {
  static constexpr int32_t kCount[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kCount) + first;
}

// The vector at row[at], with `fill` from `end` on. Rows are padded, so a tail is read whole and then masked.
PW_INLINE Floats load_before(const float* row, int at, int end, float fill = 0) {
  const Floats x = load(row + at);
  return at + kLanes <= end ? x : counting_from(at) < end ? x : splat(fill);
}

// For a run inside a row, which has no padding of its own: these two touch nothing from `end` on.
PW_INLINE Floats load_only(const float* run, int at, int end) {
  if (__builtin_expect(at + kLanes <= end, true)) return load(run + at);
  float lanes[kLanes] = {};
  if (at < end) std::memcpy(lanes, run + at, 4 * (end - at));
  return load(lanes);
}

PW_INLINE void store_only(float* run, int at, int end, Floats x) {
  if (__builtin_expect(at + kLanes <= end, true)) return store(run + at, x);
  const Floats lanes = x;
  if (at < end) std::memcpy(run + at, &lanes, 4 * (end - at));
}

PW_INLINE Floats from_bf16(Halves x) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)x) << 16);  // GCC would convert each half on its own
#elif defined(PW_X86)
  return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)x) << 16);
#else
  return (Floats)(__builtin_convertvector(x, Words) << 16);
#endif
}

// Exact, for subnormal numbers too.
PW_INLINE Floats from_f16(Halves x) {
#if defined(PW_X86)
  Floats widened;
  asm("vcvtph2ps %1, %0" : "=v"(widened) : "vm"(x));  // every processor with AVX2 has it
  return widened;
#elif defined(PW_ARM)
  return (Floats)vcvt_f32_f16((float16x4_t)x);
#else
  const Ints bits = __builtin_convertvector(x, Ints), size = bits & 0x7FFF;
  const Ints normal = (size << 13) + (size < 0x7C00 ? Ints{} + (112 << 23) : Ints{} + (224 << 23));
  return (Floats)((Words)(size < 0x400 ? (Ints)(to_floats(size) * 0x1p-24f) : normal) | (Words)(bits - size) << 16);
#endif
}

// One half of 2 × kLanes E4M3 numbers, over 256, which is what their bits mean in a float16. Their NaN is not seen.
// The work before the last step is the same for both halves, so it is done once.
PW_INLINE Floats from_fp8(const uint8_t* codes, int half) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  const __m256i both = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(codes)), 7) & _mm256_set1_epi16(~0x4000);
  return from_f16((Halves)(half ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both)));
#elif defined(PW_X86)
  const __m512i both = _mm512_slli_epi16(_mm512_cvtepi8_epi16(load<__m256i>(codes)), 7) & _mm512_set1_epi16(~0x4000);
  return from_f16((Halves)(half ? _mm512_maskz_extracti64x4_epi64(15, both, 1) : load<__m256i>(&both)));
#elif defined(PW_ARM)
  const uint16x8_t both = (uint16x8_t)vshll_n_s8(load<int8x8_t>(codes), 7) & 0xBFFF;
  return from_f16((Halves)(half ? vget_high_u16(both) : vget_low_u16(both)));
#else
  const Halves code = __builtin_convertvector(load<Bytes>(codes + half * kLanes), Halves);
  return from_f16((code & 0x7F) << 7 | (code & 0x80) << 8);
#endif
}

// A byte for each lane.
PW_INLINE Ints load_bytes(const uint8_t* from) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
#elif defined(PW_X86)
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(from));
#else
  return __builtin_convertvector(__builtin_convertvector(load<Bytes>(from), Halves), Ints);
#endif
}

// Rounds to nearest, ties to even. A NaN stays one, and a denormal becomes zero.
PW_INLINE Halves to_bf16(Floats x) {
#if defined(PW_X86) && defined(PW_ISA_avx512_bf16)
  return (Halves)_mm512_cvtneps_pbh(x);
#else
  const Words bits = (Words)x;
  const Words rounded = x == x ? bits + 0x7FFFu + ((bits >> 16) & 1u) : bits | 0x400000u;
  return __builtin_convertvector((bits & 0x7F800000u ? rounded : bits & 0x80000000u) >> 16, Halves);
#endif
}

// In one conversion, GCC would move each lane on its own.
PW_INLINE Bytes low_bytes(Ints x) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  const __m256i fours = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
  return (Bytes)_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
#elif defined(PW_X86)
  return (Bytes)_mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)x);
#else
  return __builtin_convertvector(__builtin_convertvector(x, Halves), Bytes);
#endif
}

template <int Distance, class Vector, int... Lane>
PW_INLINE Vector swapped(Vector x, std::integer_sequence<int, Lane...>) {
  return Vector{x[Lane ^ Distance]...};
}

// Each lane changes places with the one at `Distance`, a power of two.
template <int Distance, class Vector>
PW_INLINE Vector swapped(Vector x) {
  return swapped<Distance>(x, std::make_integer_sequence<int, kLanes>{});
}

template <int First, int... Lane>
PW_INLINE Ints every_other(Ints a, Ints b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * Lane + First)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * Lane + First)...});
#endif
}

// The even lanes of a and then of b, or the odd ones.
template <int First>
PW_INLINE Ints every_other(Ints a, Ints b) {
  return every_other<First>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Each lane becomes the largest of the lanes that are a multiple of `Apart` away from it.
template <int Apart, class Vector>
PW_INLINE Vector largest_of_every(Vector x) {
  if constexpr (Apart < kLanes) return largest_of_every<2 * Apart>(larger(swapped<Apart>(x), x));
  return x;
}

// No lane may be NaN, or the answer would depend on where it stands.
PW_INLINE float lane_max(Floats x) { return largest_of_every<1>(x)[0]; }

// Adds the upper half of the lanes to the lower, until one is left.
template <int Half = kLanes / 2>
PW_INLINE float folded(Floats x) {
  if constexpr (Half > 0) return folded<Half / 2>(x + swapped<Half>(x));
  return x[0];
}

// A sum of floats along a row has sixteen running sums on every machine, so that a vector's width changes no bit.
// Element k goes to sum k % 16. Narrow machines hold them in several vectors.
constexpr int kSumLanes = 16, kSumVectors = kSumLanes / kLanes;

struct LaneSums {
  Floats parts[kSumVectors] = {};

  // The sums that the vector at element `at` goes to. They stay in registers if at % 16 is known when compiling.
  PW_INLINE Floats& of(int at) { return parts[unsigned(at) / kLanes % kSumVectors]; }

  PW_INLINE float total() const {
    LaneSums sums = *this;
    PW_UNROLL for (int half = kSumVectors / 2; half > 0; half /= 2) {
      PW_UNROLL for (int v = 0; v < half; ++v) sums.parts[v] += sums.parts[v + half];
    }
    return folded(sums.parts[0]);
  }
};

// The total after sum = add(at, sum) for each vector of a row. `at` runs on to a multiple of 16, and `add` masks the
// tail.
template <class Add>
PW_INLINE float sum_along(int end, const Add& add) {
  LaneSums sums;
  for (int at = 0; at < end; at += kSumLanes) {
    PW_UNROLL for (int v = 0; v < kSumVectors; ++v) sums.parts[v] = add(at + v * kLanes, sums.parts[v]);
  }
  return sums.total();
}

// Bit i says whether lane i of a comparison holds.
PW_INLINE uint32_t lane_bits(Ints holds) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  return _mm256_movemask_ps((__m256)holds);
#elif defined(PW_X86)
  return _mm512_movepi32_mask((__m512i)holds);
#elif defined(__SSE2__) && !defined(PW_EMULATE)
  return __builtin_ia32_movmskps((Floats)holds);
#else
  uint32_t bits = 0;
  PW_UNROLL for (int lane = 0; lane < kLanes; ++lane) bits |= holds[lane] & (1u << lane);
  return bits;
#endif
}

// a × b + c for a processor that cannot fuse them. Inlined, it would double the build's size for a sixth of its time.
__attribute__((noinline)) inline Floats multiply_add_in_float64(Floats a, Floats b, Floats c) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes)));
  typedef uint64_t Longs __attribute__((vector_size(8 * kLanes)));
  const Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);  // exact
  const Doubles addend = __builtin_convertvector(c, Doubles);
  Doubles sum = product + addend;
  // Rounding a second time goes wrong only from midway between two floats. An inexact sum is moved off that tie.
  const Ints midway = __builtin_convertvector((Longs)sum, Words) << 3 == 0x80000000u;
  if (__builtin_expect(lane_bits(midway), 0)) {
    const Doubles added = sum - product, lost = (product - (sum - added)) + (addend - added);  // exact
    const Longs outward = (Longs)(lost * sum > 0) & 1, inward = (Longs)(lost * sum < 0) & 1;
    sum = (Doubles)((Longs)sum + ((outward - inward) & __builtin_convertvector(midway, Longs)));
  }
  return __builtin_convertvector(sum, Floats);
}

// a × b + c, rounded once on every machine.
PW_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(PW_X86)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(PW_ARM)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#elif defined(__FP_FAST_FMAF)
  PW_UNROLL for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return multiply_add_in_float64(a, b, c);
#endif
}

// For x ≤ 0: x − ⌊x⌋, and y × 2^⌊x⌋ for y under 2. Below −126, −∞ included, the first means nothing, and the second is
// zero even where y was made from the first.
#if defined(PW_X86) && !defined(PW_ISA_avx2)
PW_INLINE Floats fraction(Floats x) { return x - _mm512_maskz_roundscale_ps(0xFFFF, x, 9); }
PW_INLINE Floats times_power_of_two(Floats y, Floats x) { return _mm512_maskz_scalef_ps(0xFFFF, y, x); }
#else
// The larger of x and −127, and its floor. NaN stays NaN.
PW_INLINE std::pair<Floats, Floats> bounded_floor(Floats x) {
#if defined(PW_X86)
  x = _mm256_max_ps(splat(-127), x);
  return {x, _mm256_floor_ps(x)};
#elif defined(PW_ARM)
  x = (Floats)vmaxq_f32(vdupq_n_f32(-127), (float32x4_t)x);
  return {x, (Floats)vrndmq_f32((float32x4_t)x)};
#else
  x = larger(splat(-127), x);
  const Floats nearest = (x + 0x1.8p23f) - 0x1.8p23f;
  return {x, nearest > x ? nearest - 1.f : nearest};
#endif
}

PW_INLINE Floats fraction(Floats x) { return bounded_floor(x).first - bounded_floor(x).second; }
PW_INLINE Floats times_power_of_two(Floats y, Floats x) {
  return y * (Floats)((Words)(bounded_floor(x).second + (0x1.8p23f + 127)) << 23);
}
#endif

// Fetches the line at this address as its owner, which GCC's builtin does only with a flag.
PW_INLINE void prefetch_to_write(const void* address) {
#if defined(PW_X86)
  asm volatile("prefetchw (%0)" : : "r"(address));  // the first processors with AVX2 pass over it
#else
  __builtin_prefetch(address, 1);
#endif
}

// Keeps a value in a register and in program order. A tile uses every register, and any reordering makes it spill.
template <class Vector>
PW_INLINE void pin([[maybe_unused]] Vector& x) {
#if defined(PW_X86)
  asm volatile("" : "+v"(x));
#elif defined(PW_ARM)
  asm volatile("" : "+w"(x));
#endif
}

// The same address, of which the compiler knows nothing: it reads it again instead of holding the value.
template <class T>
PW_INLINE T* afresh(T* address) {
  asm volatile("" : "+r"(address));
  return address;
}

}  // namespace PW_ISA
