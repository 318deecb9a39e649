// GELU from a table of parabolas, in half the instructions of its formula.
#pragma once

#include "simd/simd.h"

namespace qcompile {
namespace {

#ifdef QCOMPILE_HAS_WIDE_LOOKUP

// Both forms of GELU are relu(x) - |x| tail(|x|), where the tail falls from a half to nothing. The
// table has it within 1e-5.
class GeluTable {
 public:
  // Null for another activation.
  static const GeluTable* of(Activation activation) {
    static const GeluTable exact([](double x) { return std::erfc(x / std::sqrt(2.)) / 2; });
    static const GeluTable with_tanh(
        [](double x) { return 1 / (1 + std::exp(1.5957691216 * (x + 0.044715 * x * x * x))); });
    return activation == Activation::gelu        ? &exact
           : activation == Activation::gelu_tanh ? &with_tanh
                                                 : nullptr;
  }

  template <class Values>
  QCOMPILE_INLINE Values operator()(const Values& x) const {
    const Values size = Values::of(
        [&](int i) { return min(Floats(magnitude_bits(x[i])), splat(kLast / kPerUnit)); });
    // Adding this leaves the nearest integer in the low bits.
    const Values piece =
        Values::of([&](int i) { return fma(size[i], splat(kPerUnit), splat(0x1.8p23f)); });
    const auto times_size_plus = [&](const Values& higher, int power) {
      return Values::of(
          [&](int i) { return fma(higher[i], size[i], look_up(terms_[power], Ints(piece[i]))); });
    };
    const Values squared = Values::of([&](int i) { return look_up(terms_[2], Ints(piece[i])); });
    const Values tail = times_size_plus(times_size_plus(squared, 1), 0);
    return Values::of([&](int i) { return fma(-size[i], tail[i], max(Floats{}, x[i])); });
  }

 private:
  // The last piece is zero, and starts where the result is within 1e-6 of that.
  static constexpr int kLast = 2 * kLanes - 1;
  static constexpr float kPerUnit = 6;

  // Each parabola goes through the three Chebyshev nodes of its piece.
  explicit GeluTable(double (*tail)(double)) {
    const double reach = std::sqrt(0.75) / (2 * kPerUnit);
    for (int piece = 0; piece < kLast; ++piece) {
      const double centre = piece / double(kPerUnit), value = tail(centre),
                   before = tail(centre - reach), after = tail(centre + reach);
      const double slope = (after - before) / (2 * reach),
                   curve = (after + before - 2 * value) / (2 * reach * reach);
      const double terms[] = {value - (slope - curve * centre) * centre, slope - 2 * curve * centre,
                              curve};
      for (int power = 0; power < 3; ++power)
        terms_[power][piece / kLanes][piece % kLanes] = terms[power];
    }
  }

  Floats terms_[3][2] = {};
};

#endif

}  // namespace
}  // namespace qcompile
