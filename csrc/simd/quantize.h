// Rounding a row to int8. qcompile/formats/int8.py is the reference.
#pragma once

#include "simd/rotation.h"

namespace qcompile {
namespace {

// The step between codes. Its floor keeps the reciprocal finite; NaN passes through.
QCOMPILE_INLINE float step_for(float peak, float largest_code) {
  return std::max(peak / largest_code, std::numeric_limits<float>::min());
}

QCOMPILE_INLINE Floats step_for(Floats peaks, float largest_code) {
  return max(splat(std::numeric_limits<float>::min()), peaks / largest_code);
}

QCOMPILE_INLINE void store_left(char* to, Ints codes) {
  store_bytes(to, kUnsignedLeft ? codes + 128 : codes);
}

// Rounds the left operand of a product. `inverse` is one over the step.
QCOMPILE_INLINE void round_left(const float* from, Index size, float inverse, char* codes) {
  const auto rounded = [&](Index i) { return round_to_ints(read<Floats>(from + i) * inverse); };
  Index i = 0;
#ifdef QCOMPILE_HAS_FOUR_WAY_NARROWING
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    const Ints bytes = narrow_to_bytes(rounded(i), rounded(i + kLanes), rounded(i + 2 * kLanes),
                                       rounded(i + 3 * kLanes));
    write(codes + i, kUnsignedLeft ? Words(bytes) ^ 0x80808080 : Words(bytes));
  }
#endif
  for (; i < size; i += kLanes) store_left(codes + i, rounded(i));
}

// What rounding leaves is at most half a step, so it fills a second row in steps this much finer.
constexpr float kRemainderSteps = 254;

QCOMPILE_INLINE Floats remainder_of(Floats exact) {
  return (exact - to_floats(round_to_ints(exact))) * kRemainderSteps;
}

QCOMPILE_INLINE void round_remainder(const float* from, Index size, float inverse, char* codes) {
  for (Index i = 0; i < size; i += kLanes)
    store_left(codes + i, round_to_ints(remainder_of(read<Floats>(from + i) * inverse)));
}

}  // namespace
}  // namespace qcompile
