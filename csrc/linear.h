// Linear layers that share an input: norm, rotation and rounding in one pass over each row, then
// the int8 product, then bias, activation, gate and residual on the tile.
//
// Every token goes through the same arithmetic however many there are and whoever runs it.
#pragma once

#include "int8_panels.h"
#include "norm.h"

namespace qcompile {
namespace {

// A block of tokens as int8 rows. A wide token's remainder follows it as a second row.
class QuantizedTokens {
 public:
  struct Token {
    float step;
    bool wide;
  };

  // As many whole tokens as fit in one tile.
  struct Group {
    Range tokens;
    Index first_row;
    Index rows;
  };

  QuantizedTokens(const LinearStep& step, const Frame& frame, Index capacity, Workspace& workspace)
      : depth(weight_depth(step.input.width)),
        // An odd number of lines per row spreads a tile's rows over the cache's sets.
        stride((ceil_div(depth, kLine) | 1) * kLine),
        codes(workspace.take<char>(2 * capacity * stride)),
        tokens(workspace.take<Token>(capacity)),
        groups(workspace.take<Group>(capacity)),
        step_(step),
        frame_(frame),
        values_(workspace.take<float>(depth)) {
    if (step.norm) normalize_.emplace(*step.norm, step.input.width, frame, workspace);
  }

  void quantize(Range range, bool store_normed) {
    first_token = range.begin;
    group_count = 0;
    Index row = 0;
    for (Index t = 0; t < range.size(); ++t) {
      if (t + 2 < range.size()) prefetch_token(range.begin + t + 2, store_normed);
      tokens[t] = quantize_token(range.begin + t, store_normed, codes + row * stride);
      const Index rows = tokens[t].wide ? 2 : 1;
      if (t == 0 || groups[group_count - 1].rows + rows > kTileRows)
        groups[group_count++] = {{t, t}, row, 0};
      groups[group_count - 1].tokens.end += 1;
      groups[group_count - 1].rows += rows;
      row += rows;
    }
  }

  const Index depth;
  const Index stride;
  char* const codes;
  Token* const tokens;
  Group* const groups;
  Index first_token = 0;
  Index group_count = 0;

 private:
  void prefetch_token(Index token, bool store_normed) const {
    frame_.row(step_.input, token).prefetch();
    if (store_normed) frame_.row(*step_.normed, token).prefetch();
  }

  Token quantize_token(Index token, bool store_normed, char* to) const {
    const Row input = frame_.row(step_.input, token);
    const float* values = reinterpret_cast<const float*>(input.data);
    if (normalize_ || input.type != Type::float32 || input.size != depth) {
      input.copy_to(values_, depth);
      values = values_;
      if (normalize_) (*normalize_)(values_);
      if (store_normed) frame_.row(*step_.normed, token).copy_from(values_);
    }
    const Spread spread = rotate(values, values_, depth);
    const float step = step_for(spread.peak, Int8::kLargest);
    const bool wide = !(spread.peak < step_.wide_peak * std::sqrt(spread.mean_square));
    round_left(values_, depth, step, to);
    if (wide) round_remainder(values_, depth, step, to + stride);
    return {step, wide};
  }

  const LinearStep& step_;
  const Frame& frame_;
  float* const values_;
  std::optional<Normalizer> normalize_;
};

constexpr int kTileVectors = kTileWidth / kLanes;
using TileRow = Batch<kTileVectors>;

// Up to one tile's width of a weight's columns.
class ColumnBlock {
 public:
  ColumnBlock(const Product& product, Range panels, const QuantizedTokens& input,
              const Frame& frame)
      : input_(input),
        count_(panels.size()),
        panels_(frame.address(product.panels) + panels.begin * int8_panel_size(input.depth)) {
    for (Index v = 0; v < kTileVectors; ++v) {
      const Index column = panels.begin * kPanelWidth + v * kLanes;
      bias_[v] = product.bias ? frame.parameter(*product.bias).at(column) : Floats{};
      dequantize_[v] = v < count_ * kPanelVectors
                           ? Dequantizer::at(panels_, input.depth, v * kLanes)
                           : Dequantizer{};
    }
  }

  // Each group also fetches its share of the next block, so that memory is read at an even pace
  // while the products run.
  QCOMPILE_INLINE void multiply_group(Index index, Index ahead_step) {
    const auto& group = input_.groups[index];
    const Index size = int8_panel_size(input_.depth), words = input_.depth / 4;
    multiply<Int8Dot, Mode::stream>(
        group.rows, count_,
        {input_.codes + group.first_row * input_.stride, input_.stride, panels_, size, words, sums_,
         sizeof sums_[0], panels_ + count_ * size + index * ahead_step * words, ahead_step});
  }

  QCOMPILE_INLINE TileRow result(Index row, QuantizedTokens::Token token) const {
    TileRow sums = TileRow::of([&](int v) { return dequantize_[v](&sums_[row][v]); });
    if (token.wide) {
      sums = TileRow::of([&](int v) {
        return fma(dequantize_[v](&sums_[row + 1][v]), splat(1 / kRemainderSteps), sums[v]);
      });
    }
    return TileRow::of([&](int v) { return fma(sums[v], splat(token.step), bias_[v]); });
  }

 private:
  const QuantizedTokens& input_;
  const Index count_;
  const char* const panels_;
  Dequantizer dequantize_[kTileVectors];
  Floats bias_[kTileVectors];
  Ints sums_[kTileRows][kTileVectors];
};

// The same columns of consecutive tokens. If `kPlain`, they are a whole tile's width of floats.
template <bool kPlain>
class TileColumns {
 public:
  TileColumns(Row first, Range columns)
      : first_(first.slice(columns.begin, std::min(columns.end, first.size) - columns.begin)),
        stride_(first.size * size_of(first.type)) {}

  QCOMPILE_INLINE Row operator[](Index token) const {
    return {first_.data + token * stride_, kPlain ? Type::float32 : first_.type,
            kPlain ? kTileWidth : first_.size};
  }

 private:
  Row first_;
  Index stride_;
};

template <bool kPlain>
void run_columns(const Branch& branch, Range panels, const QuantizedTokens& input,
                 const Frame& frame) {
  ColumnBlock product(branch.product, panels, input, frame);
  std::optional<ColumnBlock> gate;
  if (branch.gate) gate.emplace(*branch.gate, panels, input, frame);
  const Range columns{panels.begin * kPanelWidth, panels.end * kPanelWidth};
  const TileColumns<kPlain> output(frame.row(branch.output, input.first_token), columns);
  const TileColumns<kPlain> residual(
      frame.row(branch.residual.value_or(branch.output), input.first_token), columns);
  const bool gated = gate.has_value(), has_residual = branch.residual.has_value();
  const Activation activation = branch.activation;
  const Index ahead_step = ceil_div(kLine, input.group_count);

  for (Index g = 0; g < input.group_count; ++g) {
    const Range tokens = input.groups[g].tokens;
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      output[t].prefetch();
      if (has_residual) residual[t].prefetch();
    }
    product.multiply_group(g, ahead_step);
    if (gated) gate->multiply_group(g, ahead_step);
    for (Index t = tokens.begin, row = 0; t < tokens.end; ++t) {
      const auto token = input.tokens[t];
      TileRow y = activate(activation, product.result(row, token));
      if (gated)
        y = TileRow::of([&, factor = gate->result(row, token)](int v) { return y[v] * factor[v]; });
      if (has_residual) y = TileRow::of([&](int v) { return y[v] + residual[t].at(v * kLanes); });
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) output[t].set(v * kLanes, y[v]);
      row += token.wide ? 2 : 1;
    }
  }
}

void run_branch(const Branch& branch, Range panels, const QuantizedTokens& input,
                const Frame& frame) {
  const bool floats = branch.output.type == Type::float32 &&
                      branch.residual.value_or(branch.output).type == Type::float32;
  for (Index panel = panels.begin; panel < panels.end; panel += kTilePanels) {
    const Range block{panel, std::min(panel + kTilePanels, panels.end)};
    const bool plain =
        floats && block.size() == kTilePanels && block.end * kPanelWidth <= branch.output.width;
    (plain ? run_columns<true> : run_columns<false>)(branch, block, input, frame);
  }
}

Index panel_count(const Branch& branch) { return ceil_div(branch.output.width, kPanelWidth); }

// Into how many parts to cut the tokens; the threads of a part split the columns. Threads that
// share tokens each round them, and threads that share columns each read them.
int token_parts(Index tokens, Index columns, int threads) {
  // Rounding a token takes as long as 96 columns, and reading a column as long as 12 tokens.
  const auto cost = [&](int parts) {
    return (ceil_div(tokens, parts) + 12) * (ceil_div(columns, threads / parts) + 96);
  };
  int best = 1;
  for (int parts = 2; parts <= threads && parts * kTileRows <= tokens; ++parts) {
    if (threads % parts == 0 && cost(parts) < cost(best)) best = parts;
  }
  return best;
}

void run_step(const LinearStep& step, const Frame& frame) {
  Index panels = 0;
  for (const Branch& branch : step.branches) panels += panel_count(branch);
  const Team& team = frame.team;
  const int parts = token_parts(frame.tokens(), panels * kPanelWidth, team.size);
  const Range tokens = Range{0, frame.tokens()}.part(team.index % parts, parts);
  const Range mine = Range{0, panels}.part(team.index / parts, team.size / parts);

  // A block's codes share the L2 cache with two blocks of columns.
  const Index capacity = std::clamp<Index>((384 << 10) / step.input.width, 48, 192);
  const Index blocks = ceil_div(tokens.size(), capacity);
  Workspace workspace;
  QuantizedTokens input(step, frame, ceil_div(tokens.size(), blocks), workspace);
  for (Index block = 0; block < blocks; ++block) {
    input.quantize(tokens.part(block, blocks), step.normed && team.index < parts);
    Index before = 0;
    for (const Branch& branch : step.branches) {
      const Index count = panel_count(branch);
      run_branch(branch,
                 {std::max<Index>(mine.begin - before, 0), std::min(mine.end - before, count)},
                 input, frame);
      before += count;
    }
  }
}

}  // namespace
}  // namespace qcompile
