// scans.h, for one instruction set.
#pragma once

#include "sampling/scans.h"
#include "simd/simd.h"

namespace qcompile {
namespace {

template <class Summarize>
QCOMPILE_INLINE void each_block(const float* scores, Index count, float* to, Summarize summarize) {
  for (; count >= kScoreBlock; count -= kScoreBlock, scores += kScoreBlock)
    *to++ = summarize(scores);
  if (count == 0) return;
  float padded[kScoreBlock];
  std::fill(std::copy_n(scores, count, padded), padded + kScoreBlock, -kInfinity);
  *to = summarize(padded);
}

void block_peaks(const float* scores, Index count, float* to) {
  each_block(scores, count, to, [](const float* block) {
    Floats peak = splat(-kInfinity);
    Ints is_nan = {};
    for (Index i = 0; i < kScoreBlock; i += kLanes) {
      const Floats x = read<Floats>(block + i);
      peak = max(x, peak);
      is_nan |= x != x;
    }
    return any(is_nan) ? std::numeric_limits<float>::quiet_NaN() : max_lanes(peak);
  });
}

void block_weights(const float* scores, Index count, float peak, float* to) {
  each_block(scores, count, to, [peak](const float* block) {
    Floats sum = {};
    for (Index i = 0; i < kScoreBlock; i += 4 * kLanes) {
      const auto powers = exp2<true>(Batch<4>::of(
          [&](int part) { return (read<Floats>(block + i + part * kLanes) - peak) * kLog2E; }));
      sum += (powers[0] + powers[1]) + (powers[2] + powers[3]);
    }
    return sum_lanes(sum);
  });
}

void divide_scores(float* scores, Index count, float divisor) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) write(scores + i, read<Floats>(scores + i) / divisor);
  for (; i < count; ++i) scores[i] /= divisor;
}

constexpr Scans kScans{block_peaks, block_weights, divide_scores};

}  // namespace
}  // namespace qcompile
