// Guesses a text's next tokens, for speculative decoding without a draft model.
//
// The guesses come from what followed the same last tokens in the text, and from what the model
// found likely there, also after guesses that proved wrong (Token Recycling, Luo et al., 2024).
#pragma once

#include "sampling/followers.h"
#include "sampling/pass_costs.h"

namespace qcompile::sampling {

class Drafts {
 public:
  // `lasting` outlives the call, so it is keyed by a single token, and learns nothing of a prompt.
  Drafts(const Scans& scans, FollowerTable& lasting, PassCosts& costs, std::vector<Token> text,
         std::vector<Token> end_tokens, Index most_guesses)
      : scans_(scans),
        lasting_(lasting),
        costs_(costs),
        text_(std::move(text)),
        end_tokens_(std::move(end_tokens)),
        most_guesses_(most_guesses) {
    for (std::size_t length = 1; length < text_.size(); ++length)
      learn_in_text(length, {{{std::int32_t(text_[length]), 1}}});
  }

  // The chain that gains the most tokens beyond those that its time would give without it.
  std::vector<Token> guess(Index room) {
    const std::size_t length = text_.size();
    const Index most = costs_.needs_plain_pass() ? 0 : std::min(room, most_guesses_);
    double odds = 1, expected = 0, best_gain = 0;
    Index best = 0;
    chain_.assign(1, likeliest());
    for (Index count = 1; count <= most && odds > 0.02; ++count) {
      const Follower next = chain_.back();
      // A pass over an end token would be of no use.
      if (std::count(end_tokens_.begin(), end_tokens_.end(), next.token)) break;
      expected += odds *= std::min(next.odds * hits_ / expected_hits_, 0.97);
      const double gain = expected - pace_ * (costs_.of(count) - 1);
      if (gain > best_gain) best_gain = gain, best = count;
      text_.push_back(next.token);
      chain_.push_back(likeliest());
    }
    const std::vector<Token> guesses(text_.begin() + length, text_.begin() + length + best);
    text_.resize(length);
    return guesses;
  }

  // After a pass over the last token and the guesses. `scores` has a row for each of those, and
  // `taken` are the tokens that the pass gave. An unusual pass has no `seconds`.
  void learn(float* scores, Index rows, Index vocabulary, const std::vector<Token>& taken,
             std::optional<double> seconds) {
    chain_.resize(std::max<Index>(chain_.size(), 1));
    if (Index(taken.size()) > rows || rows > Index(chain_.size()))
      throw std::invalid_argument("the pass is not that of the last guesses");
    const std::size_t length = text_.size();
    for (Index row = 0; row < rows; ++row) {
      const Followers followers = likeliest_of({scans_, scores + row * vocabulary, vocabulary});
      learn_in_text(text_.size(), followers);
      lasting_.learn(context(text_.size(), 1), followers, kLastingRate);
      text_.push_back(chain_[row].token);
    }
    text_.resize(length);
    // The last of these may have had a guess that was not worth a row, which tells as much.
    for (std::size_t i = 0; i < taken.size(); ++i) {
      hits_ += kForgetting * (kPriorHits - hits_) + (taken[i] == chain_[i].token);
      expected_hits_ += kForgetting * (kPriorHits - expected_hits_) + chain_[i].odds;
      text_.push_back(taken[i]);
    }
    if (seconds) costs_.observe(rows - 1, *seconds);
    pace_ = std::max(0.95 * pace_ + 0.05 * taken.size() / costs_.of(rows - 1), kLeastPace);
    chain_.clear();
  }

 private:
  // How far each length of context is trusted, of what the longer ones have left. These and the
  // rates were fitted to a small chat model's answers, where the gain is flat around them.
  struct Order {
    std::size_t length;
    float trust;
  };
  static constexpr Order kOrders[] = {{6, 0.45f}, {4, 0.4f}, {3, 0.5f}, {2, 0.45f}, {1, 0.25f}};
  static constexpr float kLastingTrust = 0.3f, kRate = 0.5f, kLastingRate = 0.25f;
  // Odds are scaled by how the latest guesses did, so a text that defies them soon gets none.
  static constexpr double kPriorHits = 3, kForgetting = 0.01;
  // Above 1, so that a guess must repay its cost with a margin for errors in both.
  static constexpr double kLeastPace = 1.25;

  static Followers likeliest_of(const Scores& scores) {
    Followers followers{};
    const Survey survey(scores);
    if (!survey.is_distribution()) return followers;
    std::vector<Candidate> leaders = survey.leaders(followers.size());
    const std::size_t count = std::min(leaders.size(), followers.size());
    float total = 0;
    for (std::size_t i = 0; i < count; ++i) {
      followers[i] = {std::int32_t(leaders[i].token), survey.weight(leaders[i].score)};
      total += followers[i].odds;
    }
    for (Follower& follower : followers) follower.odds /= total;
    return followers;
  }

  // Of the `count` tokens that end the text's first `length`.
  std::uint64_t context(std::size_t length, std::size_t count) const {
    return std::accumulate(&text_[length - count], text_.data() + length, std::uint64_t{0}, mix);
  }

  void learn_in_text(std::size_t length, const Followers& followers) {
    for (const Order& order : kOrders) {
      if (order.length <= length) own_.learn(context(length, order.length), followers, kRate);
    }
  }

  Follower likeliest() const {
    Mixture mixture;
    float left = 1;
    for (const Order& order : kOrders) {
      if (order.length > text_.size()) continue;
      if (const Followers* found = own_.find(context(text_.size(), order.length))) {
        mixture.add(*found, left * order.trust);
        left *= 1 - order.trust;
      }
    }
    if (const Followers* found = lasting_.find(context(text_.size(), 1)))
      mixture.add(*found, left * kLastingTrust);
    return mixture.likeliest()[0];
  }

  const Scans scans_;
  FollowerTable& lasting_;
  PassCosts& costs_;
  std::vector<Token> text_;
  const std::vector<Token> end_tokens_;
  const Index most_guesses_;
  FollowerTable own_{1 << 14};
  std::vector<Follower> chain_;  // The last guesses, and at least one more.
  double hits_ = kPriorHits;
  double expected_hits_ = kPriorHits;
  double pace_ = kLeastPace;  // Tokens in the time of a pass without guesses.
};

}  // namespace qcompile::sampling
