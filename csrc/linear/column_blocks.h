// Up to one tile's width of a weight's columns, multiplied by one group of tokens at a time.
//
// Each group also fetches its share of the block at `ahead`, so that memory is read at an even pace
// while the products run.
#pragma once

#include "linear/block_product.h"
#include "linear/grouped_product.h"
#include "linear/tokens.h"

namespace qcompile {
namespace {

using TileRow = Batch<kTileVectors>;

// The CPU does not foresee reads that are so far apart in time.
QCOMPILE_INLINE void prefetch_bias(const Product& product, Index panel, const Frame& frame) {
  if (product.bias) frame.vector(*product.bias).slice(panel * kPanelWidth, kTileWidth).prefetch();
}

QCOMPILE_INLINE TileRow bias_of(const Product& product, Range panels, const Frame& frame) {
  prefetch_bias(product, panels.end, frame);
  return TileRow::of([&](int v) {
    const Index column = panels.begin * kPanelWidth + v * kLanes;
    return product.bias ? frame.vector(*product.bias).at(column) : Floats{};
  });
}

// Adds one token's product along a weight's float directions.
QCOMPILE_INLINE TileRow add_directions(const TileRow& rounded,
                                       const QuantizedTokens::Version& input, Index token,
                                       Range panels) {
  return TileRow::of([&](int v) {
    Floats sum = rounded[v];
    const Index column = panels.begin * kPanelWidth + v * kLanes;
    const int count = v < panels.size() * kPanelVectors ? input.conditioning.directions() : 0;
    for (int k = 0; k < count; ++k)
      sum = fma(read<Floats>(input.conditioning.loadings(k, column)), splat(input.along[token][k]),
                sum);
    return sum;
  });
}

// The products fetch only a panel's codes. Its scales lie after them, but are needed first.
QCOMPILE_INLINE void prefetch_tails(const char* panels, Index codes_size, Index panel_size) {
  for (Index p = 0; p < kTilePanels; ++p) {
    for (Index i = codes_size; i < panel_size; i += kLine)
      __builtin_prefetch(panels + p * panel_size + i, 0, 2);
  }
}

struct BlockWork {
  const QuantizedTokens::Version& input;
  const char* ahead;
  const TileSums* sums;  // Those of all rows, if `stream` has made them already.
};

// A token's result from `product(row, vector)`. A wide token's second row counts `remainder` times.
template <class Product>
QCOMPILE_INLINE TileRow join_rows(Product product, QuantizedTokens::Token token, float remainder,
                                  const TileRow& bias) {
  TileRow sums = TileRow::of([&](int v) { return product(0, v); });
  if (token.wide)
    sums = TileRow::of([&](int v) { return fma(product(1, v), splat(remainder), sums[v]); });
  return TileRow::of([&](int v) { return fma(sums[v], splat(token.step), bias[v]); });
}

// Where each token of a group goes, as a tile's width of floats, and what is added to it, if any.
struct TileResults {
  void* rows[kTileRows];
  const void* residuals[kTileRows];
  bool has_residuals;
};

class Int8Block {
 public:
  QCOMPILE_INLINE Int8Block(const Product& product, Range panels, const BlockWork& work,
                            const QuantizedTokens& input, const Frame& frame)
      : input_(input),
        work_(work),
        count_(panels.size()),
        panel_size_(int8_panel_size(input.depth)),
        panels_(as_int8(frame.address(product.weight) + panels.begin * input.panel_size)),
        bias_(bias_of(product, panels, frame)),
        short_sums_(work.sums ? kNoQuads : work.input.quads, panels_, work.ahead),
        matrix_sums_({work.input.codes, input.stride, panels_, panel_size_, input.depth / 4,
                      nullptr, 0, work.ahead},
                     input.row_count, count_) {
    for (Index v = 0; v < kTileVectors; ++v) {
      dequantize_[v] = v < count_ * kPanelVectors
                           ? Dequantizer::at(panels_, input.depth, v * kLanes)
                           : Dequantizer{};
    }
    if (work.sums) return;
    prefetch_tails(work.ahead,
                   input.widened ? input.widened->codes_size : input.depth * kPanelWidth,
                   input.panel_size);
    ahead_step_ = ceil_div(kLine, input.group_count);
  }

  template <int kRows>
  static void stream(const Streams& streams, StreamedRows rows, const QuantizedTokens&) {
    stream_int8<kRows>(streams, rows);
  }

  // Whether `multiply_whole` takes this group: a full tile of tokens, each of one row.
  QCOMPILE_INLINE bool is_whole(const QuantizedTokens::Group& group) const {
    return multiplies_lines_ && group.tokens.size() == kTileRows;
  }

  // Gives the bits of `result`, but scales the sums while they are in registers.
  QCOMPILE_INLINE void multiply_whole(Index index, const TileResults& results) const {
    if (ahead_step_ * kTilePanels <= kLine)
      return multiply_and_scale<Fetch::in_turns>(index, results);
    multiply_and_scale<Fetch::each_panel>(index, results);
  }

  QCOMPILE_INLINE void multiply_group(Index index) {
    const auto& group = input_.groups[index];
    sums_ = work_.sums     ? work_.sums + group.first_row
            : matrix_sums_ ? matrix_sums_.sums_of(group.first_row, group.rows)
                           : tile_;
    if (work_.sums || matrix_sums_) return;
    if (short_sums_) return short_sums_.finish(group.first_row, group.rows, tile_);
    Tile tile = tile_of(index);
    tile.sums = tile_;
    multiply<Int8Dot, Mode::stream>(group.rows, count_, tile);
  }

  QCOMPILE_INLINE TileRow result(Index row, QuantizedTokens::Token token) const {
    return join_rows([&](Index r, int v) { return dequantize_[v](&sums_[row + r][v]); }, token,
                     1 / kRemainderSteps, bias_);
  }

 private:
  static constexpr RowQuads kNoQuads{};

  template <Fetch kFetch>
  QCOMPILE_FLATTEN __attribute__((noinline)) void multiply_and_scale(
      Index index, const TileResults& results) const {
    const auto* const tokens = work_.input.tokens + input_.groups[index].tokens.begin;
    const auto multiply = [&](auto add) {
      multiply_lines<Int8Dot, kFetch, kTileRows, kTilePanels>(
          tile_of(index), [&](int, int v) { return dequantize_[v].start(); },
          [&](int r, int v, Ints sum) {
            const Floats x = fma(dequantize_[v].scale(sum), splat(tokens[r].step), bias_[v]);
            static_cast<UnalignedFloats*>(results.rows[r])[v] = add(x, r, v);
          });
    };
    if (!results.has_residuals) return multiply([](Floats x, int, int) { return x; });
    multiply([&](Floats x, int r, int v) {
      return x + static_cast<const UnalignedFloats*>(results.residuals[r])[v];
    });
  }

  QCOMPILE_INLINE const char* as_int8(const char* panels) {
    if (!input_.widened) return panels;
    char* const wide = workspace_.emplace().take<char>(count_ * panel_size_);
    for (Index p = 0; p < count_; ++p)
      widen_panel(*input_.widened, panels + p * input_.panel_size, wide + p * panel_size_);
    return wide;
  }

  QCOMPILE_INLINE Tile tile_of(Index group) const {
    const Index words = input_.depth / 4;
    return {work_.input.codes + input_.groups[group].first_row * input_.stride,
            input_.stride,
            panels_,
            panel_size_,
            words,
            nullptr,
            sizeof(TileSums),
            work_.ahead + group * ahead_step_ * words,
            ahead_step_};
  }

  std::optional<Workspace> workspace_;
  const QuantizedTokens& input_;
  const BlockWork work_;
  const Index count_;
  const Index panel_size_;
  const char* const panels_;
  const TileRow bias_;
  const ShortSums short_sums_;
  MatrixSums matrix_sums_;
  const bool multiplies_lines_ =
      !kMultipliesRowPairs && !work_.sums && !short_sums_ && !matrix_sums_ && count_ == kTilePanels;
  Index ahead_step_;
  Dequantizer dequantize_[kTileVectors];
  const TileSums* sums_;
  TileSums tile_[kTileRows];
};

class GroupedBlock {
 public:
  QCOMPILE_INLINE GroupedBlock(const Product& product, Range panels, const BlockWork& work,
                               const QuantizedTokens& input, const Frame& frame)
      : input_(input),
        work_(work),
        layout_(*input.grouped),
        count_(panels.size()),
        panels_(frame.address(product.weight) + panels.begin * layout_.panel_size),
        bias_(bias_of(product, panels, frame)) {
    if (work.sums || layout_.is_two_level()) return;
    prefetch_tails(work.ahead, layout_.codes_size, layout_.panel_size);
    ahead_step_ = ceil_div(kLine, input.group_count);
    scales_ = workspace_.emplace().take<GroupScale>(layout_.groups * kTileVectors);
    // A pass of its own repays only several tiles, each of which it saves a fifth of its time.
    if (layout_.format.codes != Codes::uint8 && !layout_.format.nested && input.group_count > 3)
      decoded_ = decode_panels(layout_, panels_, count_, *workspace_);
  }

  template <int kRows>
  static void stream(const Streams& streams, StreamedRows rows, const QuantizedTokens& input) {
    if (input.grouped->is_two_level()) return stream_blocks(kRows, streams, rows, *input.grouped);
    with_grouped_codes(input.grouped->format, [&](auto code) {
      stream_grouped<decltype(code), kRows>(streams, rows, *input.grouped);
    });
  }

  bool is_whole(const QuantizedTokens::Group&) const { return false; }
  void multiply_whole(Index, const TileResults&) const {}

  QCOMPILE_INLINE void multiply_group(Index index) {
    const auto& group = input_.groups[index];
    totals_ = work_.sums ? work_.sums + group.first_row : tile_;
    if (work_.sums) return;
    if (layout_.is_two_level()) {
      const char* const left = work_.input.codes + group.first_row * input_.stride;
      for (Index p = 0, offset = 0; p < count_; ++p, offset += layout_.panel_size) {
        multiply_blocks(group.rows, {layout_, left, input_.stride, panels_ + offset,
                                     *tile_ + p * kPanelVectors, work_.ahead + offset});
      }
      return;
    }
    const char* ahead = work_.ahead + index * ahead_step_ * (layout_.codes_size / kLine);
    multiply_grouped(group.rows, count_,
                     {layout_, work_.input.codes + group.first_row * input_.stride, input_.stride,
                      panels_, decoded_, scales_, index == 0, tile_, ahead, ahead_step_},
                     EachTileShape{});
  }

  QCOMPILE_INLINE TileRow result(Index row, QuantizedTokens::Token token) const {
    return join_rows([&](Index r, int v) { return Floats(totals_[row + r][v]); }, token,
                     layout_.format.nested ? 1 / kRemainderSteps : 1, bias_);
  }

 private:
  std::optional<Workspace> workspace_;
  const QuantizedTokens& input_;
  const BlockWork work_;
  const GroupedLayout& layout_;
  const Index count_;
  const char* const panels_;
  const TileRow bias_;
  Index ahead_step_;
  GroupScale* scales_;
  const char* decoded_ = nullptr;
  const TileSums* totals_;
  TileSums tile_[kTileRows];
};

}  // namespace
}  // namespace qcompile
