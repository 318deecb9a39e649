// Looking up 4-bit indices in a table of 16 entries that stays in registers.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "simd/simd.h"

namespace qcompile {
namespace {

// Each byte of `indices` is below 16.
QCOMPILE_INLINE Ints look_up_bytes(const std::uint8_t (&table)[16], Ints indices) {
#if defined(__AVX512BW__)
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(indices)));
#elif defined(__AVX2__) && QCOMPILE_LANES == 8
  const __m256i entries = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return Ints(_mm256_shuffle_epi8(entries, __m256i(indices)));
#elif defined(__aarch64__)
  return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
#else
  std::uint8_t bytes[sizeof indices];
  write(bytes, indices);
  for (std::uint8_t& byte : bytes) byte = table[byte];
  return read<Ints>(bytes);
#endif
}

// Only the low four bits of each lane count.
QCOMPILE_INLINE Floats look_up_floats(const float (&table)[16], Ints indices) {
#if defined(__AVX512BW__)
  return _mm512_permutexvar_ps(__m512i(indices), read<Floats>(table));
#elif defined(__AVX2__) && QCOMPILE_LANES == 8
  const Floats low = _mm256_permutevar8x32_ps(read<Floats>(table), __m256i(indices)),
               high = _mm256_permutevar8x32_ps(read<Floats>(table + 8), __m256i(indices));
  return _mm256_blendv_ps(low, high, __m256(Words(indices) << 28));
#else
  Floats values = {};
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = table[indices[lane] & 15];
  return values;
#endif
}

}  // namespace
}  // namespace qcompile
