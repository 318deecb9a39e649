// LayerNorm and RMSNorm.
#pragma once

#include <cmath>

#include "runtime/frame.h"

namespace qcompile {
namespace {

// Four running sums hide the latency of an addition.
template <class Term>
QCOMPILE_INLINE float sum_terms(Index size, Term term) {
  Floats sums[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    for (int j = 0; j < 4; ++j) sums[j] += term(i + j * kLanes);
  }
  for (; i < size; i += kLanes) sums[0] += lane_numbers() < int(size - i) ? term(i) : Floats{};
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

class Normalizer {
 public:
  Normalizer(const Norm& norm, Index size, const Frame& frame, Workspace& workspace)
      : norm_(norm),
        size_(size),
        weight_(workspace.take<float>(2 * round_up(size, kLanes))),
        bias_(weight_ + round_up(size, kLanes)) {
    for (Index i = 0; i < size; i += kLanes) {
      const Floats weight =
          norm.weight ? frame.parameter(*norm.weight).at(i) + norm.weight_offset : splat(1.f);
      write(weight_ + i, lane_numbers() < int(size - i) ? weight : Floats{});
      write(bias_ + i, norm.bias ? frame.parameter(*norm.bias).at(i) : Floats{});
    }
  }

  // Works in place on a row that is padded with zeros, and keeps them.
  void operator()(float* row) const {
    const Index size = size_;
    const float *weight = weight_, *bias = bias_;
    const auto value = [=](Index i) { return read<Floats>(row + i); };
    const float mean = norm_.centered ? sum_terms(size, value) / size : 0.f;
    const auto square = [=](Index i) { return (value(i) - mean) * (value(i) - mean); };
    const float scale = 1.f / std::sqrt(sum_terms(size, square) / size + norm_.epsilon);
    for (Index i = 0; i < size; i += kLanes) {
      write(row + i,
            fma((value(i) - mean) * scale, read<Floats>(weight + i), read<Floats>(bias + i)));
    }
  }

 private:
  const Norm& norm_;
  Index size_;
  float* weight_;
  float* bias_;
};

void run_step(const NormStep& step, const Frame& frame) {
  Workspace workspace;
  const Index padded = round_up(step.size, kLanes);
  const Normalizer normalize(step.norm, step.size, frame, workspace);
  float* values = workspace.take<float>(padded);
  const Row input = frame.row(step.input, 0), output = frame.row(step.output, 0);
  const Range runs = frame.team.share(frame.tokens() * (step.input.width / step.size));
  for (Index run = runs.begin; run < runs.end; ++run) {
    input.slice(run * step.size, step.size).copy_to(values, padded);
    normalize(values);
    output.slice(run * step.size, step.size).copy_from(values);
  }
}

}  // namespace
}  // namespace qcompile
