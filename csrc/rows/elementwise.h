// Steps that make each element from the same element of their operands.
#pragma once

#include <cmath>
#include <numeric>

#include "rows/transposing.h"

namespace qcompile {
namespace {

// The sine of `x` plus some quarter turns. Rotary angles reach millions, so the whole turns come
// off in double precision, which holds to float32's last place up to 2^26.
QCOMPILE_INLINE Floats sine(Floats x, int quarters) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  if (any(magnitude_bits(x) >= bit_cast<std::int32_t>(0x1p26f))) {
    for (int i = 0; i < kLanes; ++i) x[i] = quarters ? std::cos(x[i]) : std::sin(x[i]);
    return x;
  }
  const Doubles turns = __builtin_convertvector(x, Doubles) * 0.63661977236758134;
  const Doubles whole = turns + 0x1.8p52 - 0x1.8p52;
  const Floats rest = __builtin_convertvector((turns - whole) * 1.5707963267948966, Floats);
  const Ints quadrant = __builtin_convertvector(whole, Ints) + quarters;
  const Batch<1> square{{rest * rest}};
  const Floats even = polynomial(square, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320)[0];
  const Floats odd =
      rest * polynomial(square, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880)[0];
  const Floats value = (quadrant & 1) != 0 ? even : odd;
  return (quadrant & 2) != 0 ? -value : value;
}

void apply_function(Operation operation, const float* a, float* to, Index count) {
  const auto each = [&](auto function) {
    const Row from = Row::of(const_cast<float*>(a), count), result = Row::of(to, count);
    for (Index i = 0; i < count; i += kLanes) result.set(i, function(from.at(i)));
  };
  switch (operation) {
    case Operation::exp: return each([](Floats x) { return exp(x); });
    case Operation::tanh: return each([](Floats x) { return tanh(x); });
    case Operation::sigmoid: return each([](Floats x) { return 1.f / (exp(-x) + 1.f); });
    case Operation::cos: return each([](Floats x) { return sine(x, 1); });
    case Operation::sin: return each([](Floats x) { return sine(x, 0); });
    default:
      const auto activation =
          Activation(int(operation) - int(Operation::relu) + int(Activation::relu));
      each([&](Floats x) { return activate<true>(activation, Batch<1>{{x}})[0]; });
  }
}

// Integers wrap, and a NaN on either side of `maximum` or `minimum` stays, as in torch.
template <class Number>
void apply(Operation operation, const Number* const* operands, Number* __restrict to, Index count) {
  using Wrapping = std::conditional_t<std::is_integral_v<Number>, std::uint64_t, float>;
  const Number *a = operands[0], *b = operands[1], *c = operands[2];
  const auto each = [&](auto function) {
    for (Index i = 0; i < count; ++i) to[i] = function(i);
  };
  switch (operation) {
    case Operation::copy: return each([=](Index i) { return a[i]; });
    case Operation::abs:
      return each([=](Index i) { return a[i] <= 0 ? 0 - Wrapping(a[i]) : Wrapping(a[i]); });
    case Operation::add: return each([=](Index i) { return Wrapping(a[i]) + Wrapping(b[i]); });
    case Operation::sub: return each([=](Index i) { return Wrapping(a[i]) - Wrapping(b[i]); });
    case Operation::mul: return each([=](Index i) { return Wrapping(a[i]) * Wrapping(b[i]); });
    case Operation::eq: return each([=](Index i) { return a[i] == b[i]; });
    case Operation::ne: return each([=](Index i) { return a[i] != b[i]; });
    case Operation::lt: return each([=](Index i) { return a[i] < b[i]; });
    case Operation::le: return each([=](Index i) { return a[i] <= b[i]; });
    case Operation::maximum:
      return each([=](Index i) {
        const Number x = a[i], y = b[i];
        return ((x > y) | (x != x)) ? x : y;
      });
    case Operation::minimum:
      return each([=](Index i) {
        const Number x = a[i], y = b[i];
        return ((x < y) | (x != x)) ? x : y;
      });
    case Operation::where:
      return each([=](Index i) {
        const Number x = b[i], y = c[i];
        return a[i] != 0 ? x : y;
      });
    default: break;
  }
  if constexpr (std::is_integral_v<Number>) {
    each([=](Index i) { return a[i] / b[i] - (a[i] % b[i] < 0); });
  } else if (operation == Operation::div) {
    each([=](Index i) { return a[i] / b[i]; });
  } else if (operation == Operation::sqrt) {
    each([=](Index i) { return std::sqrt(a[i]); });
  } else if (operation == Operation::rsqrt) {
    each([=](Index i) { return 1 / std::sqrt(a[i]); });
  } else {
    apply_function(operation, a, to, count);
  }
}

template <class Number>
void run_elementwise(const Elementwise& step, const Frame& frame) {
  const Geometry& shape = frame[step.output];
  Number buffers[4][kStrip];
  const Number* operands[3] = {};
  for (std::size_t i = 0; i < step.operands.size(); ++i) {
    const auto fill = [&](auto value) {
      std::fill_n(buffers[i], std::min(shape.shape[shape.rank - 1], kStrip),
                  converted<Number>(value));
      operands[i] = buffers[i];
    };
    if (const auto* real = std::get_if<Real>(&step.operands[i])) fill(real->value);
    if (const auto* integer = std::get_if<Integer>(&step.operands[i]))
      fill(frame.number(integer->value));
  }
  for_each_strip(frame, shape, 1, [&](const Index* position, Index count) {
    for (std::size_t i = 0; i < step.operands.size(); ++i) {
      if (const auto* view = std::get_if<View>(&step.operands[i]))
        operands[i] = strip_at(frame, *view, position).load(count, buffers[i]);
    }
    const Strip output = strip_at(frame, step.output, position);
    const bool is_direct = output.holds<Number>();
    apply(step.operation, operands, is_direct ? reinterpret_cast<Number*>(output.data) : buffers[3],
          count);
    if (!is_direct) output.store(count, buffers[3]);
  });
}

void run_step(const Elementwise& step, const Frame& frame) {
  if (run_transposing(step, frame)) return;
  step.in_float ? run_elementwise<float>(step, frame) : run_elementwise<Index>(step, frame);
}

void run_step(const Positions& step, const Frame& frame) {
  for_each_strip(frame, frame[step.output], 1, [&](const Index* position, Index count) {
    Index values[kStrip];
    std::iota(values, values + count, frame.number(step.start) + position[0]);
    strip_at(frame, step.output, position).store(count, values);
  });
}

}  // namespace
}  // namespace qcompile
