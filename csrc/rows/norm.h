// LayerNorm and RMSNorm.
#pragma once

#include <cmath>

#include "rows/wanted.h"

namespace qcompile {
namespace {

// Gives `add` a sum and the place of each vector. Four running sums hide the latency of an
// addition.
template <class Add>
QCOMPILE_INLINE Floats sum_terms(Index size, Add add) {
  Floats sums[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    for (int j = 0; j < 4; ++j) sums[j] = add(sums[j], i + j * kLanes);
  }
  for (; i < size; i += kLanes)
    sums[0] = lane_numbers() < int(size - i) ? add(sums[0], i) : sums[0];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

QCOMPILE_INLINE Floats sum_of(const float* row, Index size) {
  return sum_terms(size, [row](Floats sum, Index i) { return sum + read<Floats>(row + i); });
}

// Each pass over a row ends in a slow sum across lanes, which the same pass over the next row
// hides.
constexpr Index kMostBatchRows = 8;

// How many rows of `size` floats go through each pass together. They must stay in the L1 cache.
constexpr Index batch_rows(Index size) { return std::clamp<Index>(3072 / size, 1, kMostBatchRows); }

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

  // Takes a batch of rows that are padded with zeros to whole vectors, and keeps the zeros.
  __attribute__((noinline)) void operator()(const float* const* from, float* const* to,
                                            Index count) const {
    const Index size = size_;
    float means[kMostBatchRows] = {}, scales[kMostBatchRows];
    Floats sums[kMostBatchRows];
    if (norm_.centered) {
      for (Index r = 0; r < count; ++r) sums[r] = sum_of(from[r], size);
      for (Index r = 0; r < count; ++r) means[r] = sum_lanes(sums[r]) / size;
    }
    for (Index r = 0; r < count; ++r) {
      const auto add = [row = from[r], mean = means[r]](Floats sum, Index i) {
        const Floats x = read<Floats>(row + i) - mean;
        return fma(x, x, sum);
      };
      sums[r] = sum_terms(size, add);
    }
    for (Index r = 0; r < count; ++r)
      scales[r] = 1.f / std::sqrt(sum_lanes(sums[r]) / size + norm_.epsilon);
    const float *weight = weight_, *bias = bias_;
    for (Index r = 0; r < count; ++r) {
      const float *const row = from[r], mean = means[r], scale = scales[r];
      float* const result = to[r];
#pragma GCC unroll 4
      for (Index i = 0; i < size; i += kLanes) {
        const Floats x = (read<Floats>(row + i) - mean) * scale;
        write(result + i, fma(x, read<Floats>(weight + i), read<Floats>(bias + i)));
      }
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
    normalize(&values, &values, 1);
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
