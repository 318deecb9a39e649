// AVX2 without VNNI.
#pragma once

#include "avx.h"

namespace qcompile {
namespace {

// 4 x 2 accumulators leave 8 of 16 registers for the operands, their magnitudes and a product.
constexpr int kTileRows = 4;
constexpr int kTilePanels = 1;
constexpr bool kUnsignedLeft = false;

// Bytes are multiplied into 16-bit lanes, a pair to each, and widening those takes a second
// multiply. linear/short_sums.h saves most of them.
#define QCOMPILE_HAS_SHORT_SUMS

// Saturates at the limits of int16.
QCOMPILE_INLINE Shorts dot_pairs(Ints unsigned_bytes, Ints signed_bytes) {
  return Shorts(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

// Adds the two halves of each word, read as int16, each times its factor.
QCOMPILE_INLINE Ints widen(Shorts x, Shorts factors = Shorts{} + 1) {
  return Ints(_mm256_madd_epi16(__m256i(x), __m256i(factors)));
}

QCOMPILE_INLINE Shorts add_saturating(Shorts a, Shorts b) {
  return Shorts(_mm256_adds_epu16(__m256i(a), __m256i(b)));
}
QCOMPILE_INLINE bool none_above(Shorts x, std::uint16_t limit) {
  const __m256i excess = _mm256_subs_epu16(__m256i(x), _mm256_set1_epi16(limit));
  return _mm256_testz_si256(excess, excess);
}
QCOMPILE_INLINE Ints abs_bytes(Ints x) { return Ints(_mm256_abs_epi8(__m256i(x))); }
QCOMPILE_INLINE Ints positive_bytes(Ints x) { return Ints(_mm256_max_epi8(__m256i(x), __m256i{})); }
QCOMPILE_INLINE unsigned sign_bits(Ints x) { return _mm256_movemask_ps(__m256(x)); }

// Keeps the compiler from regrouping a chain of additions into a tree, which runs slower.
QCOMPILE_INLINE Ints in_order(Ints sum) {
  asm("" : "+x"(sum));
  return sum;
}

QCOMPILE_INLINE Ints dot_shorts(Ints sum, Ints left, Ints right) {
  return in_order(sum + widen(Shorts(left), Shorts(right)));
}

// Moving the sign of one operand to the other keeps both within 127, and two such products fit.
QCOMPILE_INLINE Ints dot_bytes(Ints sum, Ints left, Ints right) {
  const Ints signed_left = Ints(_mm256_sign_epi8(__m256i(left), __m256i(right)));
  return in_order(sum + widen(dot_pairs(abs_bytes(right), signed_left)));
}

}  // namespace
}  // namespace qcompile
