// The dot products of the instruction set that this build is for, and the shape of the tiles that suit its registers.
#pragma once

#include "simd.h"

namespace PW_ISA {

struct Machine {
  int panel_vectors;  // width of a panel of weights
  int sums;           // vector registers that a tile may fill with running sums
  bool dots_bf16;     // multiplies pairs of bfloat16; otherwise they are widened to float32
  int int8_offset;    // added to int8 weights, where the dot product wants one side unsigned
  bool narrow_sums;   // int8 products are added up in the two halves of a word: see `scale_for` in rotation.h
  int paired_sums;    // sums that leave a register each for their scaled totals; 0 where such a tile is too small
};

#if defined(PW_ISA_avx512_bf16)
constexpr Machine kMachine{2, 24, true, 128, false, 14};
#elif defined(PW_ISA_avx512)
constexpr Machine kMachine{2, 24, false, 128, true, 0};
#elif defined(PW_ISA_avx2)
constexpr Machine kMachine{2, 12, false, 128, true, 0};
#elif defined(PW_ISA_neon_bf16)
constexpr Machine kMachine{4, 24, true, 0, false, 0};
#elif defined(PW_ISA_neon)
constexpr Machine kMachine{4, 24, false, 0, false, 0};
#else
constexpr Machine kMachine{2, 12, false, 0, false, 0};
#endif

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

// The upper four bits of each byte, moved down.
PW_INLINE Words upper_nibbles(Words x) {
#if defined(PW_ARM)
  return (Words)vshrq_n_u8((uint8x16_t)x, 4);
#else
  return x >> 4 & 0x0F0F0F0Fu;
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

// `multiply_add` for a tile's running sum. The compiler would move the sum from register to register.
PW_INLINE Floats dot_float32(Words a, Words b, Floats sum) {
#if defined(PW_X86)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add((Floats)a, (Floats)b, sum);
#endif
}

// `to_bf16`, as floats again.
PW_INLINE Floats rounded_to_bf16(Floats x) {
  const Words bits = (Words)x;
  const Words rounded = x == x ? bits + 0x7FFFu + (bits >> 16 & 1u) : bits | 0x400000u;
  return (Floats)((x == 0 ? bits & 0x80000000u : rounded) & 0xFFFF0000u);  // a denormal compares as zero
}

// `dot_float32` for floats that were bfloat16. Their product is exact unless it is out of range, so a machine that
// cannot fuse need take the slow way only then.
PW_INLINE Floats dot_widened(Words a, Words b, Floats sum) {
#if !defined(PW_X86) && !defined(PW_ARM) && !defined(__FP_FAST_FMAF)
  const Floats product = (Floats)a * (Floats)b;
  const Ints vanished = (product == 0) & ((Floats)a != 0) & ((Floats)b != 0);
  if (__builtin_expect(!lane_bits(vanished | (magnitude(product) == kInfinity)), true)) return product + sum;
#endif
  return dot_float32(a, b, sum);
}

// sum + the products of the two bfloat16 in each word: first the upper ones, then the lower, rounding after each.
// Arm's `bfdot` rounds in another way.
PW_INLINE Floats dot_bf16(Words a, Words b, Floats sum) {
#if defined(PW_X86) && defined(PW_ISA_avx512_bf16)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif defined(PW_ARM) && defined(PW_ISA_neon_bf16)
  const bfloat16x8_t x = vreinterpretq_bf16_u32((uint32x4_t)a), y = vreinterpretq_bf16_u32((uint32x4_t)b);
  return (Floats)vbfmlalbq_f32(vbfmlaltq_f32((float32x4_t)sum, x, y), x, y);
#else
  return dot_widened(a << 16, b << 16, dot_widened(upper_halves(a), upper_halves(b), sum));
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

// `dot_int8` with one of the first four words of `inputs` in every lane. Arm needs no broadcast for that.
PW_INLINE Ints dot_int8_by_lane(Words inputs, int lane, Words weights, Ints sum) {
#if defined(PW_ARM)
  const int8x16_t x = (int8x16_t)inputs, w = (int8x16_t)weights;
  if (lane < 2)
    return (Ints)(lane ? vdotq_laneq_s32((int32x4_t)sum, w, x, 1) : vdotq_laneq_s32((int32x4_t)sum, w, x, 0));
  return (Ints)(lane == 2 ? vdotq_laneq_s32((int32x4_t)sum, w, x, 2) : vdotq_laneq_s32((int32x4_t)sum, w, x, 3));
#else
  return dot_int8(Words{} + inputs[lane], weights, sum);
#endif
}

// `dot_int8` for the first terms of a sum. A narrow one starts from zero, whatever `start` is.
PW_INLINE Ints first_dot_int8(Words inputs, Words weights, [[maybe_unused]] Ints start) {
#if defined(PW_X86) && !defined(PW_ISA_avx512_bf16)
  Ints pairs;
  asm("vpmaddubsw %1, %2, %0" : "=v"(pairs) : "v"(inputs), "v"(weights));
  return pairs;
#else
  return dot_int8(inputs, weights, start);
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

// Narrow sums as 32-bit ones, times a whole number under 2¹⁵ that stands in both halves of `factor`.
PW_INLINE Ints widened(Ints sum, uint32_t factor = 0x10001) {
#if defined(PW_X86) && defined(PW_ISA_avx2)
  return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi32(factor));
#elif defined(PW_X86)
  return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi32(factor));
#else
  return ((Ints)((Words)sum << 16) >> 16) * int(factor & 0xFFFF) + (sum >> 16) * int(factor >> 16);
#endif
}

}  // namespace PW_ISA
