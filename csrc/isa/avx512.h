// AVX-512 with VNNI, and with BF16 where the target enables it.
#pragma once

#include <immintrin.h>

#include <array>

#define QCOMPILE_LANES 16
#include "simd/vectors.h"

namespace qcompile {
namespace {

constexpr int kRegisters = 32;

// 6 x 4 accumulators leave 8 of 32 registers for loads.
constexpr int kTileRows = 6;
constexpr int kTilePanels = 4;

// VNNI multiplies unsigned by signed, so the left operand is stored plus 128.
constexpr bool kUnsignedLeft = true;

QCOMPILE_INLINE Ints dot_bytes(Ints sum, Ints left, Ints right) {
  // GCC copies the accumulator around the intrinsic, which spills a full tile.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  return sum;
}

#define QCOMPILE_HAS_SHORT_DOT
QCOMPILE_INLINE Ints dot_shorts(Ints sum, Ints left, Ints right) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  return sum;
}

QCOMPILE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
QCOMPILE_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
QCOMPILE_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }

// The larger of two magnitudes, in one instruction. It passes over a NaN.
#define QCOMPILE_HAS_LARGER_MAGNITUDE
QCOMPILE_INLINE Floats larger_magnitude(Floats a, Floats b) { return _mm512_range_ps(a, b, 11); }

// Looks the low five bits of each lane up in a table of two vectors.
#define QCOMPILE_HAS_WIDE_LOOKUP
QCOMPILE_INLINE Floats look_up(const Floats (&table)[2], Ints indices) {
  return _mm512_permutex2var_ps(table[0], __m512i(indices), table[1]);
}

QCOMPILE_INLINE Ints round_to_ints(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }

QCOMPILE_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm512_cvtepi8_epi32(read<__m128i>(from)));
}
QCOMPILE_INLINE Shorts load_bytes_as_shorts(const void* from) {
  return Shorts(_mm512_cvtepi8_epi16(read<__m256i>(from)));
}
QCOMPILE_INLINE Words load_shorts(const void* from) {
  return Words(_mm512_cvtepu16_epi32(read<__m256i>(from)));
}
QCOMPILE_INLINE void store_bytes(void* to, Ints x) { write(to, _mm512_cvtepi32_epi8(__m512i(x))); }

#define QCOMPILE_HAS_FOUR_WAY_NARROWING
QCOMPILE_INLINE Ints narrow_to_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32(__m512i(a), __m512i(b)),
                                           _mm512_packs_epi32(__m512i(c), __m512i(d)));
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Ints(_mm512_permutexvar_epi32(__m512i(order), bytes));
}

QCOMPILE_INLINE void store_shorts(void* to, Words x) {
  write(to, _mm512_cvtepi32_epi16(__m512i(x)));
}

// Touches only the first `count` bytes, fewer than 64, and gives zeros for the others.
#define QCOMPILE_HAS_MASKED_BYTES
QCOMPILE_INLINE Ints read_first_bytes(const void* from, Index count) {
  return Ints(_mm512_maskz_loadu_epi8((std::uint64_t{1} << count) - 1, from));
}

#define QCOMPILE_HAS_FLOAT16
QCOMPILE_INLINE Floats load_float16(const void* from) {
  return _mm512_cvtph_ps(read<__m256i>(from));
}
QCOMPILE_INLINE void store_float16(void* to, Floats x) {
  write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#ifdef __AVX512BF16__
#define QCOMPILE_HAS_BFLOAT16
QCOMPILE_INLINE Floats dot_bfloat16(Floats sum, Ints left, Ints right) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
  return sum;
}

QCOMPILE_INLINE void store_bfloat16(void* to, Floats x) { write(to, _mm512_cvtneps_pbh(x)); }

// Lane i holds even[i] in its low half and odd[i] in its high half.
QCOMPILE_INLINE Ints pair_bfloat16(Floats even, Floats odd) {
  const Ints order =
      Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
  return Ints(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(odd, even))));
}

// 2^(x / 128 - 127) as bfloat16, first for `low` and then for `high`. x is from 0 to 127 * 128, or
// NaN. Its integer part already has the bits of a line through each two powers of two, and a table
// bends that line. The deviation is 0.23%, where exact rounding to bfloat16 has 0.17%.
QCOMPILE_INLINE Ints exp2_bfloat16(Floats low, Floats high) {
  static constexpr auto kBends = [] {
    std::array<std::uint16_t, 64> bends{};
    // Each entry serves two mantissas. The factors are 2^(1 / 256) and 2^(1 / 64).
    double power = 128 * 1.0027112750502025;
    for (int i = 0; i < 64; ++i, power *= 1.0108892860517005) bends[i] = 128 + 2 * i + 1 - power;
    return bends;
  }();
  const Ints evens = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x20000;
  // The unsigned conversion makes all bits of a NaN ones, which is a NaN still.
  const __m512i line =
      _mm512_permutex2var_epi16(_mm512_cvtps_epu32(low), __m512i(evens), _mm512_cvtps_epu32(high));
  const __m512i bend = _mm512_permutex2var_epi16(
      read<__m512i>(&kBends[0]), _mm512_srli_epi16(line, 1), read<__m512i>(&kBends[32]));
  return Ints(Shorts(line) - Shorts(bend));
}

QCOMPILE_INLINE void store_halves(void* low, void* high, Floats x) {
  write(low, _mm512_castps512_ps256(x));
  write(high, _mm512_extractf32x8_ps(x, 1));
}

// Widens the even or the odd bytes, which are finite e4m3 codes, and divides by kFp8Unit. That
// makes the exponent's bias a multiple of 16, which needs no addition.
constexpr float kFp8Unit = 256;
QCOMPILE_INLINE Ints fp8_to_bfloat16(Ints codes, bool odd, bool branches) {
  const __m512i high = odd ? __m512i(codes) : _mm512_slli_epi16(__m512i(codes), 8);
  const Words normal = (Words(_mm512_srai_epi16(high, 4)) & 0x87f087f0) | (112 << 7) * 0x10001;
  const __mmask32 is_subnormal = _mm512_testn_epi16_mask(high, _mm512_set1_epi16(0x7800));
  // About one weight in 10,000 is that small. A large tile has no registers to spare for a branch.
  if (branches && __builtin_expect(_kortestz_mask32_u8(is_subnormal, is_subnormal), 1))
    return Ints(normal);
  const Ints subnormals = {0x37000000, 0x37c03780, 0x38203800, 0x38603840};
  const __m512i magnitude = _mm512_mask_permutexvar_epi16(
      __m512i(normal), is_subnormal, _mm512_srli_epi16(high, 8), __m512i(subnormals));
  return Ints(Words(magnitude) | (Words(high) & 0x80008000));
}
#endif

}  // namespace
}  // namespace qcompile
