// Learns, from the passes that run anyway, what one more token in a pass costs on this CPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "runtime/steps.h"

namespace qcompile::sampling {

// The time of a pass with some guesses, over that of one with none: a line, plus an offset for each
// count, since kernels work in tiles.
class PassCosts {
 public:
  explicit PassCosts(Index most_guesses) : offsets_(most_guesses + 1) {}

  double of(Index guesses) const {
    return 1 + std::max(slope_ * guesses + offsets_.at(guesses), kLeastSlope * guesses);
  }

  // Only a pass without guesses tells a slow machine from costly guesses.
  bool needs_plain_pass() const { return chains_in_a_row_ >= kMostChainsInARow; }

  void observe(Index guesses, double seconds) {
    // What fades is tried again, so a spell of noise cannot end the guessing for good.
    for (double& offset : offsets_) offset *= 0.998;
    slope_ += 0.002 * (kFirstSlope - slope_);
    if (plain_ <= 0) plain_ = seconds / of(guesses);
    const double miss = seconds / (plain_ * of(guesses)) - 1;
    guesses == 0 ? observe_plain(miss) : observe_chain(guesses, miss);
  }

 private:
  static constexpr double kFirstSlope = 0.08, kLeastSlope = 0.015, kMostSlope = 1, kNoise = 0.2;
  static constexpr Index kMostChainsInARow = 48;

  // Another process can hold one pass up for any time, but two misses alike are no accident.
  static bool are_alike(double miss, double last) {
    return miss * last > 0 && std::min(std::abs(miss), std::abs(last)) > kNoise;
  }
  static double smaller(double a, double b) { return std::abs(a) < std::abs(b) ? a : b; }

  void observe_plain(double miss) {
    const double last = std::exchange(last_plain_miss_, miss);
    plain_ *= 1 + (are_alike(miss, last) ? smaller(miss, last) : 0.5 * std::min(miss, kNoise));
    chains_in_a_row_ = 0;
  }

  void observe_chain(Index guesses, double miss) {
    const double last = std::exchange(last_chain_miss_, miss), cost = of(guesses);
    const bool is_plain_known = ++chains_in_a_row_ <= 2 && std::abs(last_plain_miss_) < kNoise;
    double correction = 0;
    if (!are_alike(miss, last)) {
      const double step = 0.1 * std::clamp(miss, -kNoise, kNoise);
      plain_ *= 1 + step;
      offsets_[guesses] += correction = step * cost;
    } else if (is_plain_known) {
      correction = 0.7 * smaller(miss, last) * cost;
    } else {
      chains_in_a_row_ = kMostChainsInARow;
    }
    slope_ = std::clamp(slope_ + correction / guesses, kLeastSlope, kMostSlope);
  }

  double plain_ = 0;  // The seconds of a pass without guesses.
  double slope_ = kFirstSlope;
  std::vector<double> offsets_;
  double last_plain_miss_ = 0;
  double last_chain_miss_ = 0;
  Index chains_in_a_row_ = kMostChainsInARow;
};

}  // namespace qcompile::sampling
