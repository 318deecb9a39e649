// LayerNorm and RMSNorm.
#pragma once

#include <cmath>

#include "rows/wanted.h"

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
  Normalizer(const Normalization& norm, Index size, const Frame& frame, Workspace& workspace)
      : norm_(norm),
        size_(size),
        weight_(workspace.take<float>(2 * round_up(size, kLanes))),
        bias_(weight_ + round_up(size, kLanes)) {
    for (Index i = 0; i < size; i += kLanes) {
      const Floats weight =
          norm.weight ? frame.vector(*norm.weight).at(i) + norm.weight_offset : splat(1.f);
      write(weight_ + i, lane_numbers() < int(size - i) ? weight : Floats{});
      write(bias_ + i, norm.bias ? frame.vector(*norm.bias).at(i) : Floats{});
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
  const Normalization& norm_;
  Index size_;
  float* weight_;
  float* bias_;
};

void run_step(const Norm& step, const Frame& frame) {
  const Index groups = frame[step.input].shape[1], size = frame[step.input].shape[2];
  const Range runs = frame.team.share(WantedRows::count(step.wanted, step.input, frame) * groups);
  if (runs.size() == 0) return;
  Workspace workspace;
  const WantedRows wanted(step.wanted, frame, workspace);
  const Index padded = round_up(size, kLanes);
  const Normalizer normalize(step.norm, size, frame, workspace);
  float* values = workspace.take<float>(padded);
  const HeadRows input = frame.heads(step.input), output = frame.heads(step.output),
                 residual = frame.heads(step.residual.value_or(step.input));
  for (Index run = runs.begin; run < runs.end; ++run) {
    const auto row = [&](const HeadRows& rows) {
      return rows.row(wanted[run / groups], run % groups, 0, size);
    };
    row(input).copy_to(values, padded);
    normalize(values);
    if (step.residual) {
      const Row added = row(residual);
      for (Index i = 0; i < size; i += kLanes)
        write(values + i, read<Floats>(values + i) + added.at(i));
    }
    row(output).copy_from(values);
  }
}

}  // namespace
}  // namespace qcompile
