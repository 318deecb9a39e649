// Vector arithmetic that is the same on every instruction set.
//
// `max` and `min` return their second operand when either is NaN.
#pragma once

#include <algorithm>
#include <cmath>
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
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}

template <int kDistance, class Vector, int... kLane>
QCOMPILE_INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(x, x);
}

// Leaves the result in every lane.
template <int kDistance = kLanes / 2, class Vector, class Combine>
QCOMPILE_INLINE Vector reduce(Vector x, Combine combine) {
  x = combine(x, swap_lanes<kDistance>(x, EachLane{}));
  if constexpr (kDistance == 1) {
    return x;
  } else {
    return reduce<kDistance / 2>(x, combine);
  }
}

QCOMPILE_INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }

struct Sum {
  template <class Vector>
  QCOMPILE_INLINE Vector operator()(Vector a, Vector b) const {
    return a + b;
  }
};

struct Larger {
  template <class Vector>
  QCOMPILE_INLINE Vector operator()(Vector a, Vector b) const {
    return max(a, b);
  }
};

template <class Vector>
QCOMPILE_INLINE auto sum_lanes(Vector x) {
  return reduce(x, Sum{})[0];
}

template <class Vector>
QCOMPILE_INLINE auto max_lanes(Vector x) {
  return reduce(x, Larger{})[0];
}

QCOMPILE_INLINE bool any(Ints mask) { return sum_lanes(mask) != 0; }

// Takes every other run of kRun lanes, first from `a` and then from `b`. Runs of one lane stay
// within their 128 bits, which makes that shuffle a single instruction.
template <int kRun, int kFirst>
constexpr int alternate_lane(int lane) {
  constexpr int kBlock = kRun == 1 ? 4 : kLanes, kHalf = kBlock / 2;
  const int place = lane % kHalf;
  return lane % kBlock / kHalf * kLanes + lane / kBlock * kBlock +
         (place / kRun * 2 + kFirst) * kRun + place % kRun;
}

template <int kRun, int kFirst, int... kLane>
QCOMPILE_INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<alternate_lane<kRun, kFirst>(kLane)...>(a, b);
}

// Lane i of the result is vectors[i] reduced, for a third of the cost of separate reductions. Every
// lane combines in the same order.
template <int kCount = kLanes, class Vector, class Combine>
QCOMPILE_INLINE Vector reduce_each(const Vector* vectors, Combine combine) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kRun = kCount <= 4 ? 1 : 4;
    // Only the shuffle of floats takes two sources.
    const Floats a = Floats(reduce_each<kCount / 2>(vectors, combine)),
                 b = Floats(reduce_each<kCount / 2>(vectors + kCount / 2, combine));
    return combine(Vector(alternate<kRun, 0>(a, b, EachLane{})),
                   Vector(alternate<kRun, 1>(a, b, EachLane{})));
  }
}

template <class Vector>
QCOMPILE_INLINE Vector sum_each(const Vector* vectors) {
  return reduce_each(vectors, Sum{});
}

QCOMPILE_INLINE Floats sqrt(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

// Magnitudes as integers keep their order, and put NaN above infinity, so a maximum keeps it.
QCOMPILE_INLINE Ints magnitude_bits(Floats x) { return Ints(x) & 0x7fffffff; }

#ifndef QCOMPILE_HAS_LARGER_MAGNITUDE
// `peak` is a magnitude already.
QCOMPILE_INLINE Floats larger_magnitude(Floats x, Floats peak) {
  return max(Floats(magnitude_bits(x)), peak);
}
#endif

// Vectors that go through each step of a formula together. One alone would wait on its own chain
// of dependent instructions.
template <int kCount>
struct Batch {
  Floats parts[kCount];

  template <class Part>
  static QCOMPILE_INLINE Batch of(Part part) {
    Batch batch;
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) batch.parts[i] = part(i);
    return batch;
  }

  QCOMPILE_INLINE Floats operator[](int i) const { return parts[i]; }

  template <class Body>
  QCOMPILE_INLINE void for_each(Body body) const {
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) body(i, parts[i]);
  }
};

// A batch that hides the latency of its instructions, and leaves each vector room for two more.
constexpr int kBatchVectors = kRegisters / 4;

// Lane j of vector i becomes lane i of vector j. Each round exchanges one bit of the two.
template <int kDistance = 1>
QCOMPILE_INLINE Batch<kLanes> transpose(const Batch<kLanes>& x) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    constexpr int kRun = kDistance < 4 ? 1 : 4;
    return transpose<2 * kDistance>(Batch<kLanes>::of([&](int i) {
      return i & kDistance ? alternate<kRun, 1>(x[i & ~kDistance], x[i], EachLane{})
                           : alternate<kRun, 0>(x[i], x[i | kDistance], EachLane{});
    }));
  }
}

template <class Values, class... Higher>
QCOMPILE_INLINE Values polynomial(const Values& x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return Values::of([&](int) { return splat(lowest); });
  } else {
    const Values rest = polynomial(x, higher...);
    return Values::of([&](int i) { return fma(rest[i], x[i], splat(lowest)); });
  }
}

// 2^x for x up to 128, and exactly 0 from -127 down. The minimax fits are within 1e-7 if
// `kPrecise` and else 1e-4, which is 20 times finer than bfloat16.
template <bool kPrecise, class Values>
QCOMPILE_INLINE Values exp2(const Values& exponents) {
  // Adding this leaves the nearest integer, plus the exponent's bias, in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Values x = Values::of([&](int i) { return max(splat(-127.f), exponents[i]); });
  const Values rounded = Values::of([&](int i) { return x[i] + kRounder; });
  const Values rest = Values::of([&](int i) { return x[i] - (rounded[i] - kRounder); });
  const Values fraction = kPrecise
                              ? polynomial(rest, 1.f, 0.693146978f, 0.24022242f, 0.0555073386f,
                                           0.00967151654f, 0.00132646925f)
                              : polynomial(rest, 1.f, 0.693282948f, 0.242210516f, 0.0550082855f);
  return Values::of([&](int i) { return fraction[i] * Floats(Words(rounded[i]) << 23); });
}

QCOMPILE_INLINE Floats exp(Floats x) {
  return exp2<true>(Batch<1>{{min(splat(128.f), x * kLog2E)}})[0];
}

// Keeps its relative precision near zero, where 1 - 2 / (e^2x + 1) cancels.
QCOMPILE_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats series =
      polynomial(Batch<1>{{square}}, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835)[0];
  return square < 0.09f ? x * series : 1.f - 2.f / (exp(x + x) + 1.f);
}

// x * sigmoid(x * P(x^2)), given P's coefficients.
template <bool kPrecise, class Values, class... Coefficients>
QCOMPILE_INLINE Values sigmoid_weighted(const Values& x, Coefficients... coefficients) {
  const Values slope =
      polynomial(Values::of([&](int i) { return x[i] * x[i]; }), -kLog2E * coefficients...);
  const Values power =
      exp2<kPrecise>(Values::of([&](int i) { return min(splat(128.f), x[i] * slope[i]); }));
  return Values::of([&](int i) { return x[i] / (power[i] + 1.f); });
}

QCOMPILE_INLINE Floats relu6(Floats x) { return min(splat(6.f), max(Floats{}, x)); }
QCOMPILE_INLINE Floats hardsigmoid(Floats x) { return relu6(x + 3.f) * (1.f / 6); }

template <bool kPrecise = false, class Values>
QCOMPILE_INLINE Values activate(Activation activation, const Values& x) {
  switch (activation) {
    case Activation::relu: return Values::of([&](int i) { return max(Floats{}, x[i]); });
    // A minimax fit of the normal distribution's logit, within 3e-6 of GELU.
    case Activation::gelu:
      return sigmoid_weighted<kPrecise>(x, 1.59565627f, 0.0729375747f, -2.49718114e-4f,
                                        -6.1163097e-5f, 2.23822994e-6f);
    case Activation::gelu_tanh:
      return sigmoid_weighted<kPrecise>(x, 1.59576912f, 1.59576912f * 0.044715f);
    case Activation::silu: return sigmoid_weighted<kPrecise>(x, 1.f);
    case Activation::quick_gelu: return sigmoid_weighted<kPrecise>(x, 1.702f);
    case Activation::relu6: return Values::of([&](int i) { return relu6(x[i]); });
    case Activation::hardsigmoid: return Values::of([&](int i) { return hardsigmoid(x[i]); });
    case Activation::hardswish: return Values::of([&](int i) { return x[i] * hardsigmoid(x[i]); });
    default: return x;
  }
}

}  // namespace
}  // namespace qcompile
