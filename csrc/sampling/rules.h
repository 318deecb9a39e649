// transformers' logits processors, in place. qcompile/serving/decoding/rules.py says which is
// which.
#pragma once

#include "sampling/scores.h"

namespace qcompile::sampling {

// Excludes tokens while the text's length is from `begin` up to `end`.
struct Ban {
  std::vector<Token> tokens;
  Index begin;
  Index end;
  QCOMPILE_FIELDS(Ban, tokens, begin, end)

  void apply(const Scores& scores, const Text& text) const {
    if (text.length < begin || text.length >= end) return;
    for (const Token token : tokens) {
      if (scores.has(token)) scores.data[token] = kExcluded;
    }
  }
};

struct Force {
  std::vector<Token> tokens;
  Index length;
  QCOMPILE_FIELDS(Force, tokens, length)

  void apply(const Scores& scores, const Text& text) const {
    if (text.length != length) return;
    std::vector<Candidate> kept;
    for (const Token token : tokens) {
      if (!scores.has(token)) throw std::out_of_range("a forced token is not in the vocabulary");
      kept.push_back({token, 0});
    }
    scores.keep_only(kept);
  }
};

struct RepetitionPenalty {
  float penalty;
  std::vector<Index> ignored;  // How many first tokens do not count: for each row, or for all.
  QCOMPILE_FIELDS(RepetitionPenalty, penalty, ignored)

  void apply(const Scores& scores, const Text& text) const {
    std::vector<bool> is_done(scores.size);
    const Index first = ignored.at(ignored.size() == 1 ? 0 : text.row);
    for (Index i = std::max<Index>(first, 0); i < text.length; ++i) {
      const Token token = text.tokens[i];
      if (!scores.has(token) || is_done[token]) continue;
      is_done[token] = true;
      float& score = scores.data[token];
      score = score < 0 ? score * penalty : score / penalty;
    }
  }
};

struct NoRepeatedNgram {
  Index size;
  QCOMPILE_FIELDS(NoRepeatedNgram, size)

  void apply(const Scores& scores, const Text& text) const {
    const Token* const end = text.tokens + text.length;
    for (Index i = 0; i + size <= text.length; ++i) {
      const Token last = text.tokens[i + size - 1];
      if (scores.has(last) && std::equal(end - (size - 1), end, text.tokens + i))
        scores.data[last] = kExcluded;
    }
  }
};

struct Temperature {
  float temperature;
  QCOMPILE_FIELDS(Temperature, temperature)

  void apply(const Scores& scores, const Text&) const {
    scores.scans.divide(scores.data, scores.size, temperature);
  }
};

struct TopK {
  Index count;
  QCOMPILE_FIELDS(TopK, count)

  void apply(const Scores& scores, const Text&) const {
    const Survey survey(scores);
    if (!std::isnan(survey.peak())) scores.keep_only(survey.leaders(count));
  }
};

// Keeps each token whose betters have less than `share` of the weight, and always the best.
struct TopP {
  double share;
  QCOMPILE_FIELDS(TopP, share)

  void apply(const Scores& scores, const Text&) const {
    const Survey survey(scores);
    if (!survey.is_distribution()) return;
    const double wanted = share * survey.total_weight();
    const auto weight_of = [&](auto begin, auto end) {
      double sum = 0;
      for (; begin != end; ++begin) sum += survey.weight(begin->score);
      return sum;
    };
    // The nucleus is seldom more than a few dozen tokens, so look near the peak first.
    std::vector<Candidate> found;
    for (const float depth : {3.f, 5.f, 7.f, 10.f, 14.f, -kExcluded}) {
      found = survey.at_least(survey.peak() - depth);
      if (weight_of(found.begin(), found.end()) >= wanted) break;
    }
    // Quickselect by weight: those before `low` are kept, and those from `high` on are not.
    auto low = found.begin(), high = found.end();
    for (double left = wanted; low < high;) {
      const auto middle = low + (high - low) / 2;
      std::nth_element(low, middle, high, std::greater<>());
      if (const double betters = weight_of(low, middle); betters < left) {
        left -= betters + survey.weight(middle->score);
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    found.erase(std::max(low, found.begin() + 1), found.end());
    scores.keep_only(found);
  }
};

struct MinP {
  float share;
  QCOMPILE_FIELDS(MinP, share)

  void apply(const Scores& scores, const Text&) const {
    const Survey survey(scores);
    if (survey.is_distribution())
      scores.keep_only(survey.at_least(survey.peak() + std::min(std::log(share), 0.f)));
  }
};

using Rule =
    std::variant<Ban, Force, RepetitionPenalty, NoRepeatedNgram, Temperature, TopK, TopP, MinP>;

}  // namespace qcompile::sampling
