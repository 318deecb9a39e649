// A table of fixed size: which tokens are likely to follow the last few.
#pragma once

#include <array>

#include "sampling/scores.h"

namespace qcompile::sampling {

struct Follower {
  std::int32_t token;
  float odds;
};

// Places that are not in use have odds of zero.
using Followers = std::array<Follower, 4>;

// A weighted sum of lists of followers.
class Mixture {
 public:
  void add(const Followers& followers, float weight) {
    for (const Follower& follower : followers) {
      const auto is_same = [&](const Follower& other) { return other.token == follower.token; };
      const auto found = std::find_if(sum_.begin(), sum_.begin() + count_, is_same);
      if (found == sum_.begin() + count_) sum_.at(count_++) = {follower.token, 0};
      found->odds += weight * follower.odds;
    }
  }

  // The likeliest comes first.
  Followers likeliest() const {
    Followers best{};
    std::partial_sort_copy(sum_.begin(), sum_.begin() + count_, best.begin(), best.end(),
                           [](const Follower& a, const Follower& b) { return a.odds > b.odds; });
    return best;
  }

 private:
  std::array<Follower, 32> sum_;
  std::size_t count_ = 0;
};

// Contexts are told apart by their hashes alone. A mix-up costs no more than a wrong guess.
class FollowerTable {
 public:
  explicit FollowerTable(std::size_t size) : slots_(size) {}

  const Followers* find(std::uint64_t context) const {
    const Slot& slot = slots_[place_of(context)];
    return slot.context == context ? &slot.followers : nullptr;
  }

  // `rate` is the weight of the news against what the table had.
  void learn(std::uint64_t context, const Followers& followers, float rate) {
    Slot& slot = slots_[place_of(context)];
    if (slot.context != context) return void(slot = {context, followers});
    Mixture mixture;
    mixture.add(slot.followers, 1 - rate);
    mixture.add(followers, rate);
    slot.followers = mixture.likeliest();
  }

 private:
  struct Slot {
    std::uint64_t context;
    Followers followers;
  };

  // The context's own slot, or else an empty one nearby, or else one to take over.
  std::size_t place_of(std::uint64_t context) const {
    for (std::size_t step = 0; step < 4; ++step) {
      const std::size_t place = (context + step) % slots_.size();
      if (slots_[place].context == context || slots_[place].context == 0) return place;
    }
    return context % slots_.size();
  }

  std::vector<Slot> slots_;
};

}  // namespace qcompile::sampling
