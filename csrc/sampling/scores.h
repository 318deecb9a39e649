// One position's scores over the vocabulary: finding the best of them, and drawing a token.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "sampling/scans.h"

namespace qcompile::sampling {

using Token = std::int64_t;

constexpr float kExcluded = -std::numeric_limits<float>::infinity();

// The tokens so far, of the sequence in one row of the caller's batch.
struct Text {
  const Token* tokens;
  Index length;
  Index row;
};

struct Candidate {
  Token token;
  float score;

  // A strict order, so that which of equal scores are kept does not depend on the algorithm.
  bool operator>(const Candidate& other) const {
    return score != other.score ? score > other.score : token < other.token;
  }
};

struct Scores {
  const Scans& scans;
  float* data;
  Index size;

  bool has(Token token) const { return 0 <= token && token < size; }

  void keep_only(const std::vector<Candidate>& kept) const {
    std::fill_n(data, size, kExcluded);
    for (const Candidate& candidate : kept) data[candidate.token] = candidate.score;
  }
};

// What one scan tells of the scores. It holds until they change.
class Survey {
 public:
  explicit Survey(const Scores& scores)
      : scores_(scores), peaks_((scores.size + kScoreBlock - 1) / kScoreBlock) {
    scores.scans.peaks(scores.data, scores.size, peaks_.data());
    best_block_ = first_best(peaks_.data(), peaks_.size());
  }

  float peak() const { return peaks_[best_block_]; }

  // Otherwise softmax gives NaN, and only `best` may be asked for.
  bool is_distribution() const { return std::isfinite(peak()); }

  Token best() const {
    const Index first = best_block_ * kScoreBlock;
    return first + first_best(scores_.data + first, end_of(best_block_) - first);
  }

  float weight(float score) const { return std::exp(score - peak()); }

  double total_weight() const { return sum(block_weights()); }

  // In the order of the vocabulary, and without excluded tokens.
  std::vector<Candidate> at_least(float floor) const {
    floor = std::max(floor, std::numeric_limits<float>::lowest());
    std::vector<Candidate> found;
    for (std::size_t block = 0; block < peaks_.size(); ++block) {
      if (peaks_[block] < floor) continue;
      for (Token token = block * kScoreBlock, end = end_of(block); token < end; ++token) {
        if (scores_.data[token] >= floor) found.push_back({token, scores_.data[token]});
      }
    }
    return found;
  }

  // The best `count` and any that tie with the last of them, in no order.
  std::vector<Candidate> leaders(std::size_t count) const {
    // That many blocks each have a score that reaches this.
    float floor = kExcluded;
    if (count <= peaks_.size()) {
      std::vector<float> peaks = peaks_;
      std::nth_element(peaks.begin(), peaks.begin() + count - 1, peaks.end(), std::greater<>());
      floor = peaks[count - 1];
    }
    std::vector<Candidate> found = at_least(floor);
    if (found.size() <= count) return found;
    const auto last = found.begin() + count - 1;
    std::nth_element(found.begin(), last, found.end(), std::greater<>());
    const auto is_below = [&](const Candidate& other) { return other.score < last->score; };
    found.erase(std::remove_if(last + 1, found.end(), is_below), found.end());
    return found;
  }

  // The token at a quantile of the softmax, from 0 up to 1, in the order of the vocabulary.
  Token draw(double quantile) const {
    if (!is_distribution())
      throw std::runtime_error("cannot sample: the scores have `nan` or `inf`, or are all `-inf`");
    const Index block = pick(block_weights(), quantile), first = block * kScoreBlock;
    std::vector<float> weights(scores_.data + first, scores_.data + end_of(block));
    for (float& score : weights) score = weight(score);
    return first + pick(weights, quantile);
  }

 private:
  // As torch's argmax, which ranks NaN highest.
  static Index first_best(const float* values, Index count) {
    Index best = 0;
    for (Index i = 1; i < count && !std::isnan(values[best]); ++i) {
      if (!(values[i] <= values[best])) best = i;
    }
    return best;
  }

  static double sum(const std::vector<float>& weights) {
    return std::accumulate(weights.begin(), weights.end(), 0.0);
  }

  // Never picks a weight of zero. Leaves in `quantile` where it fell within the one picked.
  static Index pick(const std::vector<float>& weights, double& quantile) {
    double left = quantile * sum(weights);
    Index picked = 0;
    for (std::size_t i = 0; i < weights.size() && left >= 0; ++i) {
      if (weights[i] == 0) continue;
      picked = i;
      quantile = left / weights[i];
      left -= weights[i];
    }
    return picked;
  }

  std::vector<float> block_weights() const {
    std::vector<float> weights(peaks_.size());
    scores_.scans.weights(scores_.data, scores_.size, peak(), weights.data());
    return weights;
  }

  Index end_of(Index block) const { return std::min((block + 1) * kScoreBlock, scores_.size); }

  const Scores& scores_;
  std::vector<float> peaks_;
  Index best_block_;
};

// SplitMix64's finalizer (Steele et al., 2014).
inline std::uint64_t mix(std::uint64_t state, std::uint64_t value) {
  std::uint64_t x = state + (value + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Depends on the place alone, so neither guesses nor dropped rows shift the random numbers.
inline double quantile_at(const Text& text, std::uint64_t seed) {
  return (mix(mix(seed, text.row), text.length) >> 11) * 0x1p-53;
}

}  // namespace qcompile::sampling
