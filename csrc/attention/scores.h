// One head's keys as the right operand of the product that gives scores.
//
// Softmax needs a score to within a fixed amount, however large the score is. So a query is
// multiplied in int8 only if the noise that rounding puts on its scores is small, and else in
// float. The choice reads nothing but that query and the keys that it sees.
#pragma once

#include "attention/mask.h"
#include "linear/int8_panels.h"

namespace qcompile {
namespace {

// The standard deviation of a score's error, and so the relative error of its weight. Most
// queries of most models have 0.02 to 0.04, and keys with a large common offset give 1 or more.
constexpr float kTolerableNoise = 0.06f;

// Whether int8 scores repay rounding both sides. Without VNNI they are only a third faster.
constexpr bool rounding_pays([[maybe_unused]] Index keys, [[maybe_unused]] Index depth) {
#ifdef QCOMPILE_HAS_SHORT_SUMS
  return keys * depth > 12288;
#else
  return true;
#endif
}

// Queries that go over a chunk of keys while it is in the cache.
constexpr Index kQueryBlock = 24 * kTileRows;
static_assert(kQueryBlock % kLanes == 0);

using TileColumn = Batch<kTileRows>;

// A block of queries as the left operand. Each has floats, and those that are `rounded` codes too.
struct QueryBlock {
  QueryBlock(Index depth, Workspace& workspace)
      : values(workspace.take<float>(kQueryBlock * depth)),
        codes(workspace.take<char>(kQueryBlock * depth)) {}

  float* const values;
  char* const codes;
  MaskRow masks[kQueryBlock];
  bool rounded[kQueryBlock] = {};
  float factors[kQueryBlock] = {};  // What each query's sums still need.
};

// Panels are packed one by one, so that those which no query sees cost nothing.
class KeyPanels {
 public:
  KeyPanels(const Attention& step, Index keys, Index depth, Workspace& workspace)
      : rounds(step.quantized && rounding_pays(keys, depth)),
        step_(step),
        depth_(depth),
        panels_(keys / kPanelWidth),
        rows_(workspace.take<float>(keys * depth)),
        rotated_(workspace.take<float>(kPanelWidth * depth)),
        grains_(workspace.take<float>(keys)),
        codes_(workspace.take<char>(panels_ * int8_panel_size(depth))),
        floats_(workspace.take<char>(panels_ * float_panel_size())),
        has_floats_(workspace.take<bool>(panels_)) {}

  const bool rounds;

  // To be filled, a panel at a time, before `pack`.
  float* row(Index key) const { return rows_ + key * depth_; }

  void clear() {
    coarsest_ = Floats{};
    std::fill_n(has_floats_, panels_, false);
  }

  // Takes the panel that starts at `key`.
  void pack(Index key) {
    if (!rounds) return;
    char* const panel = codes_ + key / kPanelWidth * int8_panel_size(depth_);
    for (const Spreads& spreads : pack_int8_panel(row(key), rotated_, depth_, panel)) {
      const Floats grains = grains_of(spreads);
      write(grains_ + key, grains);
      coarsest_ = max(grains, coarsest_);
      key += kLanes;
    }
  }

  // Rounds those of `count` queries that can bear it. The keys that they see must be packed.
  void prepare(QueryBlock& queries, Index count) const {
    const Index depth = depth_;
    const float scale = step_.scale, coarsest = max_lanes(coarsest_);
    std::fill_n(queries.factors, count, scale);
    if (!rounds) return;
    std::fill(queries.values + count * depth, queries.values + round_up(count, kLanes) * depth, 0);
    for (Index first = 0; first < count; first += kLanes) {
      const Spreads spreads = rotate_rows(queries.values + first * depth, rotated_, depth);
      const Floats steps = step_for(spreads.peak, Int8::kLargest), inverses = 1.f / steps,
                   factors = steps * scale, tolerable = tolerable_grains(spreads);
      for (Index i = 0, r = first; i < kLanes && r < count; ++i, ++r) {
        queries.rounded[r] =
            !(coarsest > tolerable[i] && sees_coarser(tolerable[i], queries.masks[r]));
        if (!queries.rounded[r]) continue;
        round_left(rotated_ + i * depth, depth, inverses[i], queries.codes + r * depth);
        queries.factors[r] = factors[i];
      }
    }
  }

  // The whole tiles of some keys that `multiply_whole` can take for these queries.
  QCOMPILE_INLINE Range whole_tiles(const QueryBlock& queries, Range rows, Range keys) const {
    const Index first = round_up(keys.begin, kPanelWidth), tiles = (keys.end - first) / kTileWidth;
    const bool suits = !kMultipliesRowPairs && rows.size() == kTileRows && tiles > 0 &&
                       std::all_of(queries.rounded + rows.begin, queries.rounded + rows.end,
                                   [](bool is) { return is; });
    return suits ? Range{first, first + tiles * kTileWidth} : Range{0, 0};
  }

  // Gives `store(row, vector, scores)` the bits of `scores_at`, straight from the registers.
  template <class Store>
  QCOMPILE_INLINE void multiply_whole(const QueryBlock& queries, Index first_row, Index key,
                                      Store store) const {
    const Index depth = depth_, size = int8_panel_size(depth);
    const char* const panels = codes_ + key / kPanelWidth * size;
    const float* const factors = queries.factors + first_row;
    const auto dequantize = [=](int v) { return Dequantizer::at(panels, depth, v * kLanes); };
    multiply_lines<Int8Dot, Fetch::nothing, kTileRows, kTilePanels>(
        {queries.codes + first_row * depth, depth, panels, size, depth / 4, nullptr, 0},
        [&](int, int v) { return dequantize(v).start(); },
        [&](int r, int v, Ints sum) { store(r, v, dequantize(v).scale(sum) * factors[r]); });
  }

  // Multiplies a tile of queries by whole panels, into rows of `sums` that are `stride` floats
  // apart. Neighbours of one precision share a product.
  QCOMPILE_INLINE void multiply(const QueryBlock& queries, Range rows, Range keys, float* sums,
                                Index stride) const {
    const Range panels{keys.begin / kPanelWidth, keys.end / kPanelWidth};
    for (Index first = rows.begin, end = first; first < rows.end; first = end) {
      const bool rounded = queries.rounded[first];
      while (end < rows.end && queries.rounded[end] == rounded) ++end;
      float* const to = sums + (first - rows.begin) * stride;
      if (rounded) {
        const Index size = int8_panel_size(depth_);
        multiply_across<Int8Dot, Mode::plain>(
            end - first, panels.size(),
            {queries.codes + first * depth_, depth_, codes_ + panels.begin * size, size, depth_ / 4,
             to, 4 * stride});
      } else {
        multiply_across<Float32Dot, Mode::plain>(
            end - first, panels.size(),
            {queries.values + first * depth_, 4 * depth_, float_panels(panels), float_panel_size(),
             depth_, to, 4 * stride});
      }
    }
  }

  // Turns what `multiply` gave for one vector of keys into scores.
  QCOMPILE_INLINE TileColumn scores_at(const QueryBlock& queries, Index first_row, Index key,
                                       const float* sums, Index stride) const {
    const Dequantizer dequantize = Dequantizer::at(codes_, depth_, key);
    return TileColumn::of([&](int r) {
      const float* const at = sums + r * stride;
      return (queries.rounded[first_row + r] ? dequantize(at) : read<Floats>(at)) *
             queries.factors[first_row + r];
    });
  }

 private:
  Index float_panel_size() const { return (depth_ + 1) * kLine; }

  const char* float_panels(Range panels) const {
    const Index size = float_panel_size();
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      if (!std::exchange(has_floats_[panel], true))
        set_columns(floats_ + panel * size, row(panel * kPanelWidth), 4 * depth_, depth_);
    }
    return floats_ + panels.begin * size;
  }

  // Each side's rounding error meets the other side's values. The two terms are about equal, so
  // the variance of a sum is depth / (6 * 127^2) times the product of the two sides' grains.
  static QCOMPILE_INLINE Floats grains_of(const Spreads& spreads) {
    return spreads.peak * sqrt(spreads.mean_square);
  }

  // The coarsest keys that each query can be rounded beside.
  QCOMPILE_INLINE Floats tolerable_grains(const Spreads& queries) const {
    constexpr float kLimit =
        6 * Int8::kLargest * Int8::kLargest * kTolerableNoise * kTolerableNoise;
    const float factor = step_.scale / rotation_block(depth_);
    return kLimit / (grains_of(queries) * (factor * factor * depth_));
  }

  // With every key lowered, softmax weighs the highest against each other, so those count.
  bool sees_coarser(float grain, const MaskRow& mask) const {
    for (const float floor : {kMasked, kNegligible, -kInfinity}) {
      Ints seen = {}, coarser = {};
      for (Index key = 0; key < mask.end; key += kLanes) {
        const Ints visible = mask.above(floor, key);
        seen |= visible;
        coarser |= visible & (read<Floats>(grains_ + key) > grain);
      }
      if (any(seen)) return any(coarser);
    }
    return false;
  }

  const Attention& step_;
  const Index depth_;
  const Index panels_;
  float* const rows_;
  float* const rotated_;
  float* const grains_;
  char* const codes_;
  char* const floats_;
  bool* const has_floats_;
  Floats coarsest_ = {};
};

}  // namespace
}  // namespace qcompile
