// A thin layer in float32, straight from the model's own weight.
#pragma once

#include "rows/strips.h"

namespace qcompile {
namespace {

// One vector of a row's results: a sum for each of kLanes rows of the weight.
template <class Element>
QCOMPILE_INLINE Floats float_products(Row input, const char* const* weights) {
  Floats sums[kLanes] = {};
  for (Index i = 0; i < input.size; i += kLanes) {
    const Floats x = input.at(i);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane)
      sums[lane] =
          fma(x, load<Element>(weights[lane] + i * Element::kSize, input.size - i), sums[lane]);
  }
  return sum_each(sums);
}

void run_step(const FloatLinear& step, const Frame& frame) {
  // These many rows of the input stay in the cache while the weight passes.
  constexpr Index kRows = 16;
  const View weight = step.product.weight;
  const Index rows = frame[step.input].shape[0], outputs = frame[weight].shape[0],
              vectors = ceil_div(outputs, kLanes);
  const Range tasks = share_of(frame, ceil_div(rows, kRows) * vectors,
                               std::min(rows, kRows) * frame[weight].shape[1]);
  with_float_element(frame[weight].type, [&](auto element) {
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index column = task % vectors * kLanes, first = task / vectors * kRows;
      const char* weights[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        weights[lane] = frame.row(weight, std::min(column + lane, outputs - 1)).data;
      const Floats bias =
          step.product.bias ? frame.vector(*step.product.bias).at(column) : Floats{};
      for (Index row = first; row < std::min(first + kRows, rows); ++row) {
        const Floats sums = float_products<decltype(element)>(frame.row(step.input, row), weights);
        frame.row(step.output, row).set(column, sums + bias);
      }
    }
  });
}

}  // namespace
}  // namespace qcompile
