// AVX-512 with VNNI, and with BF16 where the target enables it.
#pragma once

#include <immintrin.h>

#define QCOMPILE_LANES 16
#include "simd/vectors.h"

namespace qcompile {
namespace {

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
QCOMPILE_INLINE void store_shorts(void* to, Words x) {
  write(to, _mm512_cvtepi32_epi16(__m512i(x)));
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
