// Online softmax for one query.
#pragma once

#include "attention/mask.h"
#include "simd/tile.h"

namespace qcompile {
namespace {

// What one query has gathered from the keys so far.
struct Gathered {
  float peak;
  float total;
  float* values;

  void reset(Index width) {
    peak = -kInfinity;
    total = 0;
    for (Index i = 0; i < width; i += kLanes) write(values + i, Floats{});
  }

  // Rescales all that was gathered to a peak that is at least as high.
  QCOMPILE_INLINE void raise_peak(float higher, Index width) {
    if (higher > peak && total != 0) {
      const Floats decay = exp(splat(peak - higher));
      total *= decay[0];
      for (Index i = 0; i < width; i += kLanes) write(values + i, read<Floats>(values + i) * decay);
    }
    peak = higher;
  }

  // One more key, whose value is zero.
  void add_sink(float score, Index width) {
    raise_peak(std::max(peak, score), width);
    total += exp(splat(score - peak))[0];
  }

  // `other` has the same peak or a lower one.
  QCOMPILE_INLINE void add(const Gathered& other, Index width) {
    if (other.total == 0) return;
    const Floats decay = exp(splat(other.peak - peak));
    total += other.total * decay[0];
    for (Index i = 0; i < width; i += kLanes)
      write(values + i, fma(read<Floats>(other.values + i), decay, read<Floats>(values + i)));
  }

  QCOMPILE_INLINE void finish(Row output, bool nan_if_empty) const {
    const float inverse = total != 0 || nan_if_empty ? 1.f / total : 0.f;
    output.fill([inverse, from = values](Index i) { return read<Floats>(from + i) * inverse; });
  }
};

// Turns a query's sums for whole vectors of keys into masked scores, in place, and returns the
// highest. `score(sums, key)` finishes one vector of the product. `scores` is indexed by key.
template <class Score>
QCOMPILE_INLINE float finish_scores(float* scores, Range keys, const MaskRow mask, float soft_cap,
                                    Score score) {
  Floats peaks = splat(-kInfinity);
  const auto finish = [&](Range range, auto adjust) {
    for (std::size_t key = range.begin; Index(key) < range.end; key += kLanes) {
      const Floats x = adjust(score(scores + key, key), key);
      write(scores + key, x);
      peaks = max(x, peaks);
    }
  };
  const Range interior = soft_cap != 0 ? Range{keys.begin, keys.begin} : mask.interior(keys);
  mask.specialize([&](auto apply) { finish(interior, apply); });
  for (const Range edge : {Range{keys.begin, interior.begin}, Range{interior.end, keys.end}}) {
    finish(edge, [&](Floats x, Index key) {
      return mask.apply(soft_cap != 0 ? tanh(x / soft_cap) * soft_cap : x, key);
    });
  }
  return max_lanes(peaks);
}

// Calls `store(key, weights)` for each vector of scores, and returns the sum of the weights. They
// are added in order, so keys without weight change no bit of it.
template <bool kPrecise, class Store>
QCOMPILE_INLINE float exponentiate(const float* scores, Range keys, float peak, Store store) {
  const float shift = peak == -kInfinity ? 0.f : peak;
  Floats totals = {};
  Index key = keys.begin;
  const auto in_batches = [&](auto batch) {
    constexpr int kCount = sizeof batch / sizeof(Floats);
    for (; key + kCount * kLanes <= keys.end; key += kCount * kLanes) {
      batch = exp2<kPrecise>(batch.of(
          [&](int i) { return (read<Floats>(scores + key + i * kLanes) - shift) * kLog2E; }));
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        totals += batch[i];
        store(key + i * kLanes, batch[i]);
      }
    }
  };
  in_batches(Batch<4>{});
  in_batches(Batch<1>{});
  return sum_lanes(totals);
}

}  // namespace
}  // namespace qcompile
