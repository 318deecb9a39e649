// Online softmax, and its product with the values, for one tile of queries.
#pragma once

#include "attention/mask.h"
#include "attention/runs.h"

namespace qcompile {
namespace {

// A tile's scores and weights for this many keys stay in the L1 cache.
constexpr Index kKeyChunk = 512;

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

  void merge(Gathered& other, Index width) {
    const float higher = std::max(peak, other.peak);
    raise_peak(higher, width);
    other.raise_peak(higher, width);
    total += other.total;
    for (Index i = 0; i < width; ++i) values[i] += other.values[i];
  }

  QCOMPILE_INLINE void finish(Row output, bool nan_if_empty) const {
    const float inverse = total != 0 || nan_if_empty ? 1.f / total : 0.f;
    for (Index i = 0; i < output.size; i += kLanes)
      output.set(i, read<Floats>(values + i) * inverse);
  }
};

// Values as the right operand of a product: panels of channels, summed over keys.
template <class Dot>
class ValuePanels {
 public:
  ValuePanels(Index keys, Index width, Workspace& workspace)
      : width(width),
        stride((round_up(keys, kPanelWidth) / Dot::kPerWord + 1) * kLine),
        data_(workspace.take<char>(width / kPanelWidth * stride)) {}

  const Index width;
  const Index stride;

  char* at(Index key) const { return data_ + key / Dot::kPerWord * kLine; }

  // Takes 16 rows, the first of which is `key`.
  void set_run(Index key, const float* rows) const {
    const Index size = width, panel_stride = stride;
    char* line = at(key);
    for (Index row = 0; row < kPanelWidth; row += Dot::kPerWord, line += kLine) {
      for (std::size_t i = 0; i < std::size_t(size); i += kLanes) {
        Floats values[Dot::kPerWord];
        for (int k = 0; k < Dot::kPerWord; ++k)
          values[k] = read<Floats>(rows + (row + k) * size + i);
        write(line + i / kPanelWidth * panel_stride + i % kPanelWidth * 4, Dot::words(values));
      }
    }
  }

 private:
  char* data_;
};

template <class Dot>
class SoftmaxTile {
 public:
  explicit SoftmaxTile(float soft_cap) : soft_cap_(soft_cap) {}

  static constexpr int kRows = std::max(kTileRows, kRunRows);
  alignas(kLine) float scores[kRows][kKeyChunk + kPanelWidth];
  alignas(kLine) char weights[kRows][kKeyChunk * Dot::Element::kSize + kLine];

  // Turns one row of `scores`, which starts at `keys.begin`, into weights. `score(raw, key)`
  // finishes the product that was left there. The weights take in `value_scales`, if there are any.
  template <class Score>
  QCOMPILE_INLINE void weigh(Index row, Range keys, const MaskRow mask, Gathered& gathered,
                             Index width, Score score, const float* value_scales = nullptr) {
    float* const values = scores[row] - keys.begin;
    Floats peaks = splat(gathered.peak);
    const auto finish = [&](Range range, auto adjust) {
      for (Index key = range.begin; key < range.end; key += kLanes) {
        const Floats x = adjust(score(values + key, key), key);
        write(values + key, x);
        peaks = max(x, peaks);
      }
    };
    const float cap = soft_cap_;
    const Range interior = cap != 0 ? Range{keys.begin, keys.begin} : mask.interior(keys);
    mask.specialize([&](auto apply) { finish(interior, apply); });
    for (const Range edge : {Range{keys.begin, interior.begin}, Range{interior.end, keys.end}}) {
      finish(edge, [&](Floats x, Index key) {
        return mask.apply(cap != 0 ? tanh(x / cap) * cap : x, key);
      });
    }
    gathered.raise_peak(max_lanes(peaks), width);

    const float shift = gathered.peak == -kInfinity ? 0.f : gathered.peak;
    Floats totals = {};
    Index i = 0;
    for (; i + 4 * kLanes <= keys.size(); i += 4 * kLanes)
      totals += exponentiate<4>(row, i, shift, value_scales);
    for (; i < keys.size(); i += kLanes) totals += exponentiate<1>(row, i, shift, value_scales);
    gathered.total += sum_lanes(totals);
  }

  // Adds the weighted values to `sums`, which has one row of `values.width` per query.
  void gather(Index rows, Range keys, const ValuePanels<Dot>& values, float* sums) const {
    multiply_across<Dot, Mode::accumulate>(
        rows, values.width / kPanelWidth,
        {weights, sizeof weights[0], values.at(keys.begin), values.stride,
         keys.size() / Dot::kPerWord, sums, 4 * values.width});
  }

 private:
  template <int kCount>
  QCOMPILE_INLINE Floats exponentiate(Index row, Index first, float shift, const float* scales) {
    using Element = typename Dot::Element;
    const auto powers = exp2<Element::kSize == 4>(Batch<kCount>::of(
        [&](int i) { return (read<Floats>(scores[row] + first + i * kLanes) - shift) * kLog2E; }));
    Floats total = powers[0];
    for (int i = 1; i < kCount; ++i) total += powers[i];
    for (int i = 0; i < kCount; ++i) {
      const Index key = first + i * kLanes;
      Element::store(weights[row] + key * Element::kSize,
                     scales ? powers[i] * read<Floats>(scales + key) : powers[i]);
    }
    return total;
  }

  float soft_cap_;
};

}  // namespace
}  // namespace qcompile
