// Online softmax, and its product with the values, for a block of queries.
//
// The rows of a tile go through each formula together, and a row's weights are summed across lanes
// only at the end. So even a short sequence keeps the CPU's pipelines full.
#pragma once

#include "attention/scores.h"
#include "attention/softmax.h"

namespace qcompile {
namespace {

// A tile's scores and weights for this many keys stay in the L1 cache.
constexpr Index kKeyChunk = 512;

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

template <class Dot, bool kPrecise>
class TileSoftmax {
 public:
  TileSoftmax(float soft_cap, Index width, Workspace& workspace)
      : soft_cap_(soft_cap), width_(width), sums_(workspace.take<float>(kQueryBlock * width)) {}

  // Starts on new queries.
  void reset() { std::fill_n(has_sums_, kQueryBlock / kTileRows, false); }

  // Adds up to kKeyChunk keys to one tile. No row's mask changes a score of the `open` keys. Rows
  // that the tile lacks are computed from what was left in their place, and never read.
  QCOMPILE_FLATTEN __attribute__((noinline)) void attend(const QueryBlock& queries, Range rows,
                                                         Range keys, Range open,
                                                         const KeyPanels& key_panels,
                                                         const ValuePanels<Dot>& values) {
    const TileColumn peaks =
        score(queries, rows, keys, soft_cap_ == 0 ? open.within(keys) : Range{0, 0}, key_panels);
    const bool has_sums = std::exchange(has_sums_[rows.begin / kTileRows], true);
    if (!has_sums) start(rows.begin);
    weigh(rows.begin, keys.size(), raise_peaks(rows.begin, peaks, has_sums));
    const Tile tile{weights_,      sizeof weights_[0],          values.at(keys.begin),
                    values.stride, keys.size() / Dot::kPerWord, sums_ + rows.begin * width_,
                    4 * width_};
    if (has_sums)
      return multiply_across<Dot, Mode::accumulate>(rows.size(), width_ / kPanelWidth, tile);
    multiply_across<Dot, Mode::plain>(rows.size(), width_ / kPanelWidth, tile);
  }

  // Gives `body` each query's number, and what it has gathered.
  template <class Body>
  QCOMPILE_INLINE void finish(Index count, Body body) {
    for (Index first = 0; first < count; first += kTileRows) {
      if (has_sums_[first / kTileRows]) continue;
      start(first);
      std::fill_n(sums_ + first * width_, kTileRows * width_, 0.f);
    }
    float totals[kQueryBlock];
    for (Index r = 0; r < count; r += kLanes) write(totals + r, sum_each(totals_ + r));
    for (Index r = 0; r < count; ++r) body(r, Gathered{peaks_[r], totals[r], sums_ + r * width_});
  }

 private:
  using Element = typename Dot::Element;
  static constexpr Index kScoresStride = kKeyChunk + kPanelWidth;

  QCOMPILE_INLINE void start(Index first) {
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r)
      peaks_[first + r] = -kInfinity, totals_[first + r] = Floats{};
  }

  // Fills `scores_`, and returns each row's highest in each lane.
  QCOMPILE_INLINE TileColumn score(const QueryBlock& queries, Range rows, Range keys, Range open,
                                   const KeyPanels& key_panels) {
    TileColumn peaks = TileColumn::of([](int) { return splat(-kInfinity); });
    Range whole = key_panels.whole_tiles(queries, rows, open);
    if (whole.size() == 0) whole = {keys.end, keys.end};
    for (Index key = whole.begin; key < whole.end; key += kTileWidth) {
      key_panels.multiply_whole(
          queries, rows.begin, key, [&, first = key - keys.begin](int r, int v, Floats x) {
            *reinterpret_cast<UnalignedFloats*>(scores_[r] + first + v * kLanes) = x;
            peaks.parts[r] = max(x, peaks[r]);
          });
    }
    for (const Range rest : {Range{keys.begin, whole.begin}, Range{whole.end, keys.end}}) {
      if (rest.size() > 0)
        score_masked(queries, rows, rest, open, key_panels, scores_[0] + rest.begin - keys.begin,
                     peaks);
    }
    return peaks;
  }

  QCOMPILE_FLATTEN __attribute__((noinline)) void score_masked(const QueryBlock& queries,
                                                               Range rows, Range keys, Range open,
                                                               const KeyPanels& key_panels,
                                                               float* scores,
                                                               TileColumn& highest) const {
    key_panels.multiply(queries, rows, keys, scores, kScoresStride);
    const MaskRow* const masks = queries.masks + rows.begin;
    const float cap = soft_cap_;
    TileColumn peaks = highest;
    for (Index key = keys.begin; key < keys.end; key += kLanes, scores += kLanes) {
      TileColumn x = key_panels.scores_at(queries, rows.begin, key, scores, kScoresStride);
      if (key < open.begin || key >= open.end) {
        if (cap != 0) x = TileColumn::of([&](int r) { return tanh(x[r] / cap) * cap; });
        x = TileColumn::of(
            [&](int r) { return r < rows.size() ? masks[r].apply(x[r], key) : x[r]; });
      }
      x.for_each([&](int r, Floats y) {
        *reinterpret_cast<UnalignedFloats*>(scores + r * kScoresStride) = y;
        peaks.parts[r] = max(y, peaks[r]);
      });
    }
    highest = peaks;
  }

  // Rescales what the tile has gathered to its new peaks. Returns what each row's scores must lose.
  QCOMPILE_INLINE TileColumn raise_peaks(Index first, const TileColumn& lanes, bool has_sums) {
    const auto before = TileColumn::of([&](int r) { return splat(peaks_[first + r]); });
    const auto peaks =
        TileColumn::of([&](int r) { return max(reduce(lanes[r], Larger{}), before[r]); });
    peaks.for_each([&](int r, Floats peak) { peaks_[first + r] = peak[0]; });
    const auto shifts =
        TileColumn::of([&](int r) { return peaks[r] == -kInfinity ? Floats{} : peaks[r]; });
    if (!has_sums) return shifts;
    const Index width = width_;
    float* const sums = sums_ + first * width;
    exp2<true>(TileColumn::of([&](int r) {
      return (before[r] - shifts[r]) * kLog2E;
    })).for_each([&](int r, Floats decay) {
      totals_[first + r] *= decay;
      for (Index i = r * width; i < (r + 1) * width; i += kLanes)
        write(sums + i, read<Floats>(sums + i) * decay);
    });
    return shifts;
  }

  QCOMPILE_INLINE void weigh(Index first, Index keys, const TileColumn& shifts) {
    const auto lowered = [&](int r, Index key) {
      return read<Floats>(scores_[r] + key) - shifts[r];
    };
#ifdef QCOMPILE_HAS_BFLOAT16
    if constexpr (!kPrecise) return weigh_in_pairs(first, keys, lowered);
#endif
    TileColumn totals = TileColumn::of([&](int r) { return totals_[first + r]; });
    for (Index key = 0; key < keys; key += kLanes) {
      exp2<kPrecise>(TileColumn::of([&](int r) {
        return lowered(r, key) * kLog2E;
      })).for_each([&](int r, Floats weight) {
        totals.parts[r] += weight;
        Element::store(weights_[r] + key * Element::kSize, weight);
      });
    }
    totals.for_each([&](int r, Floats total) { totals_[first + r] = total; });
  }

#ifdef QCOMPILE_HAS_BFLOAT16
  // Two rows' weights fill a vector. Their totals are of the weights as they are rounded.
  template <class Lowered>
  QCOMPILE_INLINE void weigh_in_pairs(Index first, Index keys, Lowered lowered) {
    using Pairs = Batch<kTileRows / 2>;
    constexpr std::int32_t kOnes = 0x3f803f80;
    Pairs totals{};
    for (Index key = 0; key < keys; key += kLanes) {
      const auto x = TileColumn::of([&](int r) {
        return max(Floats{}, fma(lowered(r, key), splat(128 * kLog2E), splat(127.f * 128)));
      });
      Pairs::of([&](int i) {
        return Floats(exp2_bfloat16(x[2 * i], x[2 * i + 1]));
      }).for_each([&](int i, Floats pair) {
        totals.parts[i] = dot_bfloat16(totals[i], Ints(pair), splat(kOnes));
        store_halves(weights_[2 * i] + 2 * key, weights_[2 * i + 1] + 2 * key, pair);
      });
    }
    totals.for_each([&](int i, Floats pair) {
      totals_[first + 2 * i] += lane_numbers() < kLanes / 2 ? pair : Floats{};
      totals_[first + 2 * i + 1] += lane_numbers() < kLanes / 2 ? Floats{} : pair;
    });
  }
#endif

  const float soft_cap_;
  const Index width_;
  float* const sums_;
  bool has_sums_[kQueryBlock / kTileRows];
  float peaks_[kQueryBlock];
  Floats totals_[kQueryBlock] = {};
  alignas(kLine) float scores_[kTileRows][kScoresStride] = {};
  alignas(kLine) char weights_[kTileRows][kKeyChunk * Element::kSize + kLine];
};

}  // namespace
}  // namespace qcompile
