// Which keys a query sees, and what is added to their scores.
#pragma once

#include "runtime/frame.h"

namespace qcompile {
namespace {

// A score lowered by this much has no weight beside one that was not.
constexpr float kNegligible = -1e8f;
// Older models mask with -10000, which is too little to skip a key but does mark padding.
constexpr float kMasked = -1e3f;

struct MaskRow {
  Row bias;  // Null data for none, as is `keep`.
  const char* keep;
  float fill;
  Index end;     // Keys from here on are in the future or do not exist.
  Range window;  // The keys outside this get `fill` too.

  QCOMPILE_INLINE Floats apply(Floats scores, Index key) const {
    if (bias.data) scores += bias.at(key);
    if (keep) scores = load<Int8>(keep + key, end - key) != 0.f ? scores : splat(fill);
    if (key < window.begin || key + kLanes > window.end) {
      const Ints keys = lane_numbers() + int(key);
      scores = ((keys >= int(window.begin)) & (keys < int(window.end))) ? scores : splat(fill);
    }
    if (key + kLanes > end) scores = lane_numbers() < int(end - key) ? scores : splat(-kInfinity);
    return scores;
  }

  void end_at(Index key) {
    end = key;
    window = {std::min(window.begin, key), std::min(window.end, key)};
  }

  // The whole vectors of some keys that lie inside the window, which ends no later than `end`.
  QCOMPILE_INLINE Range interior(Range keys) const {
    const Index first = std::clamp(round_up(window.begin, kLanes), keys.begin, keys.end);
    return {first, std::clamp(window.end / kLanes * kLanes, first, keys.end)};
  }

  // The first whole vectors of a span, for as long as the mask leaves their scores as they are.
  QCOMPILE_INLINE Range open_part(Range span) const {
    const Range keys = interior({round_up(span.begin, kLanes), round_up(span.end, kLanes)});
    if (!bias.data && !keep) return keys;
    Index key = keys.begin;
    while (key < keys.end && !any((bias.data ? bias.at(key) != 0 : Ints{}) |
                                  (keep ? load_bytes(keep + key) == 0 : Ints{})))
      key += kLanes;
    return {keys.begin, key};
  }

  // Gives `body` an `apply` for the interior, with no branch for the usual masks.
  template <class Body>
  QCOMPILE_INLINE void specialize(Body body) const {
    if (!bias.data && !keep) return body([](Floats scores, Index) { return scores; });
    if (!bias.data)
      return body([&](Floats scores, Index key) {
        return load_bytes(keep + key) != 0 ? scores : splat(fill);
      });
    body([&](Floats scores, Index key) { return apply(scores, key); });
  }

  QCOMPILE_INLINE Ints above(float floor, Index key) const {
    return !(apply(Floats{}, key) <= floor);
  }

  // Whether whole vectors of keys have no weight beside a key that is not hidden.
  QCOMPILE_INLINE bool hides(Range keys) const {
    Ints seen = {};
    for (Index key = keys.begin; key < keys.end; key += kLanes) seen |= above(kNegligible, key);
    return !any(seen);
  }

  // From the first key that can have weight to the last.
  QCOMPILE_INLINE Range span() const {
    const Range all{0, end}, allowed = fill <= kNegligible ? window : all;
    if (!bias.data && !keep && window.size() > 0) return allowed;
    Range span = allowed.aligned(kLanes);
    while (span.size() > 0 && !any(above(kNegligible, span.end - kLanes))) span.end -= kLanes;
    // With every key lowered, but not infinitely, softmax weighs them against each other.
    if (span.size() == 0) return !bias.data && fill == -kInfinity ? Range{0, 0} : all;
    while (!any(above(kNegligible, span.begin))) span.begin += kLanes;
    return {
        span.begin + kLanes - max_lanes(above(kNegligible, span.begin) & (kLanes - lane_numbers())),
        span.end - kLanes +
            max_lanes(above(kNegligible, span.end - kLanes) & (lane_numbers() + 1))};
  }
};

class Mask {
 public:
  // `lengths`, if not null, has each sequence's own count of keys.
  Mask(const Masking& masking, Index key_length, const std::int32_t* lengths, Index queries,
       const Frame& frame)
      : masking_(masking),
        key_length_(key_length),
        lengths_(lengths),
        queries_(queries),
        first_(masking.window && masking.window->first ? frame.number(*masking.window->first)
                                                       : -queries),
        last_(masking.window && masking.window->last ? frame.number(*masking.window->last)
                                                     : key_length),
        bias_(masking.bias ? frame.heads(*masking.bias) : HeadRows{}),
        keep_(masking.keep ? frame.heads(*masking.keep) : HeadRows{}) {}

  QCOMPILE_INLINE Index length(Index sequence) const {
    return lengths_ ? std::min<Index>(lengths_[sequence], key_length_) : key_length_;
  }

  QCOMPILE_INLINE MaskRow row(Index sequence, Index head, Index token) const {
    Index end = length(sequence);
    if (masking_.causal == Causal::from_start) end = std::min(token + 1, end);
    if (masking_.causal == Causal::from_end) end -= queries_ - 1 - token;
    const Index first = std::clamp<Index>(token + first_, 0, end);
    return {bias_.row(sequence, head, token, key_length_),
            keep_.row(sequence, head, token, 0).data,
            masking_.fill,
            end,
            {first, std::clamp(token + last_ + 1, first, end)}};
  }

  bool same_for_all_heads() const { return bias_.head_stride == 0 && keep_.head_stride == 0; }

  bool same_for_all_queries() const {
    return masking_.causal == Causal::no && !masking_.window && bias_.token_stride == 0 &&
           keep_.token_stride == 0;
  }

  // Only a tensor can hide keys between those that a query sees.
  bool can_have_gaps() const { return masking_.bias || masking_.keep; }

  // Sets `shared` to -1 for each key that no query of these heads masks, and returns their count.
  // Gives up, returning 0, once the count is down to 1.
  Index find_shared_keys(Index sequence, Range heads, std::int32_t* shared) const {
    if (same_for_all_heads()) heads.end = heads.begin + 1;
    std::fill(std::fill_n(shared, key_length_, -1), shared + round_up(key_length_, 16), 0);
    Index count = 0;
    for (Index head = heads.begin; head < heads.end; ++head) {
      for (Index token = 0; token < (same_for_all_queries() ? 1 : queries_); ++token) {
        const MaskRow mask = row(sequence, head, token);
        Ints counts = {};
        for (Index key = 0; key < key_length_; key += kLanes) {
          const Ints still = read<Ints>(shared + key) & mask.above(kMasked, key);
          write(shared + key, still);
          counts -= still;
        }
        count = sum_lanes(counts);
        if (count < 2) return 0;
      }
    }
    return count;
  }

 private:
  const Masking& masking_;
  Index key_length_;
  const std::int32_t* lengths_;
  Index queries_;
  Index first_;
  Index last_;
  HeadRows bias_;
  HeadRows keep_;
};

}  // namespace
}  // namespace qcompile
