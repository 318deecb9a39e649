// Vector arithmetic that is the same on every instruction set.
//
// `max` and `min` return their second operand when either is NaN.
#pragma once

#include <algorithm>
#include <limits>
#include <utility>

#include QCOMPILE_ISA_HEADER

namespace qcompile {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504f;

using EachLane = std::make_integer_sequence<int, kLanes>;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index step) { return ceil_div(value, step) * step; }

template <int... kLane>
QCOMPILE_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
QCOMPILE_INLINE Ints lane_numbers() { return lane_numbers(EachLane{}); }

// Picks lanes from the concatenation of `a` and `b`.
template <int... kLane, class Vector>
QCOMPILE_INLINE Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, Ints{kLane...});
#endif
}

template <int kDistance, class Vector, int... kLane>
QCOMPILE_INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(x, x);
}

template <int kDistance = kLanes / 2, class Vector, class Combine>
QCOMPILE_INLINE auto reduce(Vector x, Combine combine) {
  x = combine(x, swap_lanes<kDistance>(x, EachLane{}));
  if constexpr (kDistance == 1) {
    return x[0];
  } else {
    return reduce<kDistance / 2>(x, combine);
  }
}

QCOMPILE_INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }

template <class Vector>
QCOMPILE_INLINE auto sum_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
QCOMPILE_INLINE auto max_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return max(a, b); });
}

QCOMPILE_INLINE bool any(Ints mask) { return sum_lanes(mask) != 0; }

template <int... kLane>
QCOMPILE_INLINE Floats add_neighbours(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(2 * kLane)...>(a, b) + shuffle<(2 * kLane + 1)...>(a, b);
}

// Lane i of the result is the sum of vectors[i], for a third of the cost of separate sums.
template <int kCount = kLanes>
QCOMPILE_INLINE Floats sum_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    return add_neighbours(sum_each<kCount / 2>(vectors), sum_each<kCount / 2>(vectors + kCount / 2),
                          EachLane{});
  }
}

// Magnitudes as integers keep their order, and put NaN above infinity, so a maximum keeps it.
QCOMPILE_INLINE Ints magnitude_bits(Floats x) { return Ints(x) & 0x7fffffff; }

template <class... Higher>
QCOMPILE_INLINE Floats polynomial(Floats x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(lowest);
  } else {
    return fma(polynomial(x, higher...), x, splat(lowest));
  }
}

// 2^x for x up to 127, and exactly 0 from -127 down. The minimax fits are within 1e-7 if
// `kPrecise` and else 1e-4, which is 20 times finer than bfloat16.
template <bool kPrecise>
QCOMPILE_INLINE Floats exp2(Floats x) {
  // Adding this leaves the nearest integer, plus the exponent's bias, in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = max(splat(-127.f), x);
  const Floats rounded = x + kRounder;
  const Floats rest = x - (rounded - kRounder);
  const Floats power = Floats(Words(rounded) << 23);
  if constexpr (kPrecise) {
    return power * polynomial(rest, 1.f, 0.693146978f, 0.24022242f, 0.0555073386f, 0.00967151654f,
                              0.00132646925f);
  } else {
    return power * polynomial(rest, 1.f, 0.693282948f, 0.242210516f, 0.0550082855f);
  }
}

// Keeps its relative precision near zero, where 1 - 2 / (e^2x + 1) cancels.
QCOMPILE_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats small = x * polynomial(square, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  const Floats large = 1.f - 2.f / (exp2<true>(min(splat(127.f), x * (2 * kLog2E))) + 1.f);
  return square < 0.09f ? small : large;
}

// x * sigmoid(x * slope), with the slope given times -log2(e).
QCOMPILE_INLINE Floats sigmoid_weighted(Floats x, Floats slope) {
  return x / (exp2<false>(min(splat(128.f), x * slope)) + 1.f);
}

template <Activation kActivation>
QCOMPILE_INLINE Floats activate(Floats x) {
  constexpr float k = -kLog2E;
  if constexpr (kActivation == Activation::relu) {
    return max(Floats{}, x);
  } else if constexpr (kActivation == Activation::gelu) {
    // A minimax fit of the normal distribution's logit, within 3e-6 of GELU.
    return sigmoid_weighted(
        x, polynomial(x * x, k * 1.59565627f, k * 0.0729375747f, k * -2.49718114e-4f,
                      k * -6.1163097e-5f, k * 2.23822994e-6f));
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    return sigmoid_weighted(x, polynomial(x * x, k * 1.59576912f, k * 1.59576912f * 0.044715f));
  } else if constexpr (kActivation == Activation::silu) {
    return sigmoid_weighted(x, splat(k));
  } else if constexpr (kActivation == Activation::quick_gelu) {
    return sigmoid_weighted(x, splat(k * 1.702f));
  } else {
    return x;
  }
}

}  // namespace
}  // namespace qcompile
