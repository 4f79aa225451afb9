// Vectors of the instruction set that this build is for, and arithmetic that gives each lane the same bits wherever
// the lane stands. This is the only file that knows one instruction set's vectors from another's.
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

struct Machine {
  int lanes;          // floats in a vector
  int panel_vectors;  // width of a panel of weights
  int sums;           // vector registers that a tile may fill with running sums
  bool dots_bf16;     // multiplies pairs of bfloat16; otherwise they are widened to float32
  int int8_offset;    // added to int8 weights, where the dot product wants one side unsigned
  bool narrow_sums;   // int8 products are added up in the two halves of a word: see `scale_for` in packing.h
  int paired_sums;    // int8 sums that leave a register each for their scaled totals; 0 where such a tile is too small
};

#if defined(PW_ISA_avx512_bf16)
constexpr Machine kMachine{16, 2, 24, true, 128, false, 14};
#elif defined(PW_ISA_avx512)
constexpr Machine kMachine{16, 2, 24, false, 128, true, 0};
#elif defined(PW_ISA_avx2)
constexpr Machine kMachine{8, 2, 12, false, 128, true, 0};
#elif defined(PW_ISA_neon_bf16)
constexpr Machine kMachine{4, 4, 24, true, 0, false, 0};
#elif defined(PW_ISA_neon)
constexpr Machine kMachine{4, 4, 24, false, 0, false, 0};
#else
constexpr Machine kMachine{4, 2, 12, false, 0, false, 0};
#endif

#if defined(PW_ISA_amx)
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

constexpr int kLanes = kMachine.lanes;
constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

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

// The word at `from` in every lane, read where it is asked for. GCC would read it early, and keep it in a register that
// a tile cannot spare.
PW_INLINE Words broadcast(const void* from) {
#if defined(PW_X86)
  Words word;
  asm volatile("vpbroadcastd %1, %0" : "=v"(word) : "m"(*static_cast<const Unaligned<uint32_t>*>(from)));
  return word;
#else
  return Words{} + load<uint32_t>(from);
#endif
}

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

// Each byte, which is under 16, becomes that entry of the table.
PW_INLINE Words look_up(const uint8_t (&table)[16], Words x) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)x);
#elif defined(PW_X86)
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(table)), (__m512i)x);
#elif defined(PW_ARM)
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)x);
#else
  uint8_t bytes[sizeof x];
  store(bytes, x);
  _Pragma("GCC unroll 1") for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
#endif
}

// The upper bfloat16 of each word, as a float32's bits.
PW_INLINE Words upper_halves(Words x) {
  static constexpr Words kMask = Words{} + 0xFFFF0000u;
#if defined(PW_X86) && defined(PW_ISA_avx2)
  asm("vpand %1, %0, %0" : "+x"(x) : "m"(kMask));  // from memory, since a tile has no register to spare
  return x;
#else
  return x & kMask;
#endif
}

// Rounds to nearest, ties to even. A NaN stays one.
PW_INLINE Halves to_bf16(Floats x) {
#if defined(PW_X86) && defined(PW_ISA_avx512_bf16)
  return (Halves)_mm512_cvtneps_pbh(x);
#else
  const Words bits = (Words)x;
  const Words rounded = x == x ? bits + 0x7FFFu + ((bits >> 16) & 1u) : bits | 0x400000u;
  return __builtin_convertvector(rounded >> 16, Halves);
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

// Each lane becomes the sum of the lanes that are a multiple of `Apart` away from it.
template <int Apart, class Vector>
PW_INLINE Vector sum_every(Vector x) {
  if constexpr (Apart < kLanes) return sum_every<2 * Apart>(x + swapped<Apart>(x));
  return x;
}

template <int Apart, class Vector>
PW_INLINE Vector largest_of_every(Vector x) {
  if constexpr (Apart < kLanes) return largest_of_every<2 * Apart>(larger(swapped<Apart>(x), x));
  return x;
}

PW_INLINE float lane_sum(Floats x) { return sum_every<1>(x)[0]; }
PW_INLINE float lane_max(Floats x) { return largest_of_every<1>(x)[0]; }

// Bit i says whether lane i of a comparison holds.
PW_INLINE uint32_t lane_bits(Ints holds) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  return _mm256_movemask_ps((__m256)holds);
#elif defined(PW_X86)
  return _mm512_movepi32_mask((__m512i)holds);
#else
  uint32_t bits = 0;
  PW_UNROLL for (int lane = 0; lane < kLanes; ++lane) bits |= holds[lane] & (1u << lane);
  return bits;
#endif
}

// a × b + c: fused wherever the instruction set can, and never left to the compiler's choice.
PW_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(PW_X86)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(PW_ARM)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// `multiply_add` for a tile's running sum. The compiler would move the sum from register to register.
PW_INLINE Floats dot_float32(Words a, Words b, Floats sum) {
#if defined(PW_X86)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add((Floats)a, (Floats)b, sum);
#endif
}

// sum + the products of the two bfloat16 in each word.
PW_INLINE Floats dot_bf16(Words a, Words b, Floats sum) {
#if defined(PW_X86) && defined(PW_ISA_avx512_bf16)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif defined(PW_ARM) && defined(PW_ISA_neon_bf16)
  return (Floats)vbfdotq_f32((float32x4_t)sum, vreinterpretq_bf16_u32((uint32x4_t)a),
                             vreinterpretq_bf16_u32((uint32x4_t)b));
#else
  sum = multiply_add((Floats)upper_halves(a), (Floats)upper_halves(b), sum);
  return multiply_add((Floats)(a << 16), (Floats)(b << 16), sum);
#endif
}

// One byte of each word of weights, as `dot_int8` reads it.
PW_INLINE Ints weight_byte(Words weights, int byte) {
  const Words top = weights << (24 - 8 * byte);
  return kMachine.int8_offset ? (Ints)(top >> 24) : (Ints)top >> 24;
}

// sum + the products of the four bytes in each word. Inputs are signed; weights are unsigned if they have an offset.
PW_INLINE Ints dot_int8(Words inputs, Words weights, Ints sum) {
#if defined(PW_X86) && defined(PW_ISA_avx512_bf16)
  asm("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  return sum;
#elif defined(PW_X86)
  Words pairs;
  asm("vpmaddubsw %2, %3, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(inputs), "v"(weights));
  return sum;
#elif defined(PW_ARM)
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
#else
  PW_UNROLL for (int byte = 0; byte < 4; ++byte) {
    sum += weight_byte(weights, byte) * ((Ints)(inputs << (24 - 8 * byte)) >> 24);
  }
  return sum;
#endif
}

// `dot_int8` with nothing to add to.
PW_INLINE Ints first_dot_int8(Words inputs, Words weights) {
#if defined(PW_X86) && !defined(PW_ISA_avx512_bf16)
  Ints pairs;
  asm("vpmaddubsw %1, %2, %0" : "=v"(pairs) : "v"(inputs), "v"(weights));
  return pairs;
#else
  return dot_int8(inputs, weights, Ints{});
#endif
}

// `dot_int8` with sums of 32 bits on every machine.
PW_INLINE Ints wide_dot_int8(Words inputs, Words weights, Ints sum) {
#if defined(PW_X86) && !defined(PW_ISA_avx512_bf16)
  static constexpr Words kOnes = Words{} + 0x10001u;
  Words pairs;
  asm("vpmaddubsw %2, %3, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
      : "+v"(sum), "=&v"(pairs)
      : "v"(inputs), "v"(weights), "m"(kOnes));
  return sum;
#else
  return dot_int8(inputs, weights, sum);
#endif
}

// The value of each of `dot_int8`'s sums, times a whole number under 2¹⁵ that stands in both halves of `factor`.
PW_INLINE Floats int8_total(Ints sum, uint32_t factor = 0x10001) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  return to_floats((Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi32(factor)));
#elif defined(PW_X86) && defined(PW_ISA_avx512)
  return to_floats((Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi32(factor)));
#else
  return to_floats(sum * int(factor >> 16));
#endif
}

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
