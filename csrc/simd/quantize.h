// Rotating a row and rounding it to int8. qcompile/formats/int8.py is the reference.
#pragma once

#include <array>
#include <cmath>

#include "simd/elements.h"

namespace qcompile {
namespace {

// The largest power of two, up to 128, that divides `size`.
constexpr Index rotation_block(Index size) { return std::min<Index>(size & -size, 128); }

template <int kDistance = 1>
QCOMPILE_INLINE Floats rotate_lanes(Floats x) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    const Floats signs = (lane_numbers() & kDistance) != 0 ? splat(-1.f) : splat(1.f);
    return rotate_lanes<2 * kDistance>(fma(x, signs, swap_lanes<kDistance>(x, EachLane{})));
  }
}

struct Spread {
  float peak;
  float mean_square;
};

// The Rudin-Shapiro sequence, whose transform is flat. Without it a mean, as after ReLU, would
// gather in one channel.
constexpr std::array<float, 128> kSigns = [] {
  std::array<float, 128> signs{};
  for (unsigned i = 0; i < signs.size(); ++i) signs[i] = __builtin_parity(i & i >> 1) ? -1 : 1;
  return signs;
}();

template <int kVectors, bool kSigned>
QCOMPILE_INLINE Spread rotate_blocks(const float* from, float* to, Index size) {
  Ints peak = {};
  Floats squares = {};
  for (Index first = 0; first < size; first += kVectors * kLanes) {
    Floats x[kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) {
      x[i] = read<Floats>(from + first + i * kLanes);
      x[i] = rotate_lanes(kSigned ? x[i] * read<Floats>(&kSigns[i * kLanes]) : x[i]);
    }
#pragma GCC unroll 8
    for (int distance = 1; distance < kVectors; distance *= 2) {
#pragma GCC unroll 32
      for (int i = 0; i < kVectors; ++i) {
        if (i & distance) continue;
        const Floats a = x[i], b = x[i + distance];
        x[i] = a + b;
        x[i + distance] = a - b;
      }
    }
    Floats block_squares = {};
#pragma GCC unroll 32
    for (int i = 0; i < kVectors; ++i) {
      write(to + first + i * kLanes, x[i]);
      peak = max(peak, magnitude_bits(x[i]));
      block_squares = fma(x[i], x[i], block_squares);
    }
    squares += block_squares;
  }
  return {bit_cast<float>(max_lanes(peak)), sum_lanes(squares) / size};
}

// Multiplies each block by the Hadamard matrix of ones and minus ones. Rotating both sides of a
// product multiplies it by the block's size. `size` is a multiple of 16.
template <bool kSigned = false>
QCOMPILE_INLINE Spread hadamard(const float* from, float* to, Index size) {
  switch (rotation_block(size)) {
    case 16: return rotate_blocks<16 / kLanes, kSigned>(from, to, size);
    case 32: return rotate_blocks<32 / kLanes, kSigned>(from, to, size);
    case 64: return rotate_blocks<64 / kLanes, kSigned>(from, to, size);
    default: return rotate_blocks<128 / kLanes, kSigned>(from, to, size);
  }
}

// What a linear layer does to both of its operands.
QCOMPILE_INLINE Spread rotate(const float* from, float* to, Index size) {
  return hadamard<true>(from, to, size);
}

// The step between codes. Its floor keeps the reciprocal finite; NaN passes through.
QCOMPILE_INLINE float step_for(float peak, float largest_code) {
  return std::max(peak / largest_code, std::numeric_limits<float>::min());
}

QCOMPILE_INLINE void store_left(char* to, Ints codes) {
  store_bytes(to, kUnsignedLeft ? codes + 128 : codes);
}

// Rounds the left operand of a product.
QCOMPILE_INLINE void round_left(const float* from, Index size, float step, char* codes) {
  const float inverse = 1.f / step;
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

QCOMPILE_INLINE void round_remainder(const float* from, Index size, float step, char* codes) {
  const float inverse = 1.f / step;
  for (Index i = 0; i < size; i += kLanes)
    store_left(codes + i, round_to_ints(remainder_of(read<Floats>(from + i) * inverse)));
}

}  // namespace
}  // namespace qcompile
