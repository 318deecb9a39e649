// The loops over a whole vocabulary. All else in this folder looks at a few blocks of it.
#pragma once

#include "runtime/steps.h"

namespace qcompile {

// Scores are summarized in blocks of this many. The last may be shorter.
constexpr Index kScoreBlock = 128;

struct Scans {
  // Each block's largest score, or NaN if it has one.
  void (*peaks)(const float* scores, Index count, float* to);
  // Each block's sum of exp(score - peak).
  void (*weights)(const float* scores, Index count, float peak, float* to);
  void (*divide)(float* scores, Index count, float divisor);
};

}  // namespace qcompile
