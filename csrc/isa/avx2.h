// AVX2 without VNNI.
#pragma once

#include "avx.h"

namespace qcompile {
namespace {

// 4 x 2 accumulators leave 8 of 16 registers for the operands, their magnitudes and a product.
constexpr int kTileRows = 4;
constexpr int kTilePanels = 1;
constexpr bool kUnsignedLeft = false;

// vpmaddubsw saturates at 16 bits. Moving the sign of one operand to the other keeps both within
// 127, and two such products fit.
QCOMPILE_INLINE Ints dot_bytes(Ints sum, Ints left, Ints right) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(right)),
                                             _mm256_sign_epi8(__m256i(left), __m256i(right)));
  return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

}  // namespace
}  // namespace qcompile
