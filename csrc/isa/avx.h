// What the 256-bit targets share: AVX2 with FMA and F16C, less the product of bytes.
#pragma once

#include <immintrin.h>

#define QCOMPILE_LANES 8
#include "simd/vectors.h"

namespace qcompile {
namespace {

constexpr int kRegisters = 16;

QCOMPILE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
QCOMPILE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
QCOMPILE_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
QCOMPILE_INLINE Ints round_to_ints(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }

QCOMPILE_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<std::int64_t>(from))));
}
QCOMPILE_INLINE Words load_shorts(const void* from) {
  return Words(_mm256_cvtepu16_epi32(read<__m128i>(from)));
}

// Each target adds `dot_shorts`, the product of pairs of int16.
#define QCOMPILE_HAS_SHORT_DOT
QCOMPILE_INLINE Shorts load_bytes_as_shorts(const void* from) {
  return Shorts(_mm256_cvtepi8_epi16(read<__m128i>(from)));
}

QCOMPILE_INLINE __m128i narrow(__m256i x) {
  return _mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
}
QCOMPILE_INLINE void store_bytes(void* to, Ints x) {
  const __m128i shorts = narrow(__m256i(x & 0xff));
  write(to, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
}

// Narrowing four vectors at once takes as many instructions as one. The values must fit in int8.
#define QCOMPILE_HAS_FOUR_WAY_NARROWING
QCOMPILE_INLINE Ints narrow_to_bytes(Ints a, Ints b, Ints c, Ints d) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(a), __m256i(b)),
                                           _mm256_packs_epi32(__m256i(c), __m256i(d)));
  return Ints(_mm256_permutevar8x32_epi32(bytes, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

QCOMPILE_INLINE void store_shorts(void* to, Words x) { write(to, narrow(__m256i(x))); }

#define QCOMPILE_HAS_FLOAT16
QCOMPILE_INLINE Floats load_float16(const void* from) {
  return _mm256_cvtph_ps(read<__m128i>(from));
}
QCOMPILE_INLINE void store_float16(void* to, Floats x) {
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace qcompile
