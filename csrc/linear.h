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
    Index first_token;
    Index tokens;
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
      tokens[t] = quantize_token(range.begin + t, store_normed, codes + row * stride);
      const Index rows = tokens[t].wide ? 2 : 1;
      if (t == 0 || groups[group_count - 1].rows + rows > kTileRows)
        groups[group_count++] = {t, 0, row, 0};
      groups[group_count - 1].tokens += 1;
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

// Up to one tile's width of a weight's columns.
class ColumnBlock {
 public:
  ColumnBlock(const Product& product, Range panels, const QuantizedTokens& input,
              const Frame& frame)
      : input_(input),
        count_(panels.size()),
        panels_(frame.address(product.panels) + panels.begin * int8_panel_size(input.depth)) {
    for (Index v = 0; v < count_ * kPanelVectors; ++v) {
      dequantize_[v] = Dequantizer::at(panels_, input.depth, v * kLanes);
      bias_[v] = product.bias
                     ? frame.parameter(*product.bias).at(panels.begin * kPanelWidth + v * kLanes)
                     : Floats{};
    }
  }

  // Each group also fetches its share of the next block, so that memory is read at an even pace
  // while the products run.
  void multiply_group(Index index) {
    const auto& group = input_.groups[index];
    const Index size = int8_panel_size(input_.depth), words = input_.depth / 4;
    Tile tile{input_.codes + group.first_row * input_.stride,
              input_.stride,
              panels_,
              size,
              words,
              sums_,
              sizeof sums_[0]};
    tile.ahead_step = ceil_div(kLine, input_.group_count);
    tile.ahead = panels_ + count_ * size + index * tile.ahead_step * words;
    multiply<Int8Dot, true>(group.rows, count_, tile);
  }

  QCOMPILE_INLINE Floats result(Index row, QuantizedTokens::Token token, Index v) const {
    Floats sum = dequantize_[v](&sums_[row][v]);
    if (token.wide) sum = fma(dequantize_[v](&sums_[row + 1][v]), splat(1 / kRemainderSteps), sum);
    return fma(sum, splat(token.step), bias_[v]);
  }

 private:
  static constexpr int kVectors = kTileWidth / kLanes;

  const QuantizedTokens& input_;
  const Index count_;
  const char* const panels_;
  Dequantizer dequantize_[kVectors];
  Floats bias_[kVectors];
  Ints sums_[kTileRows][kVectors];
};

template <Activation kActivation>
void run_columns(const Branch& branch, Range panels, const QuantizedTokens& input,
                 const Frame& frame) {
  ColumnBlock product(branch.product, panels, input, frame);
  std::optional<ColumnBlock> gate;
  if (branch.gate) gate.emplace(*branch.gate, panels, input, frame);
  const Index first = panels.begin * kPanelWidth, vectors = panels.size() * kPanelVectors;
  const bool gated = gate.has_value(), has_residual = branch.residual.has_value();

  for (Index g = 0; g < input.group_count; ++g) {
    product.multiply_group(g);
    if (gated) gate->multiply_group(g);
    const auto group = input.groups[g];
    for (Index t = group.first_token, row = 0; t < group.first_token + group.tokens; ++t) {
      const auto token = input.tokens[t];
      const Row output = frame.row(branch.output, input.first_token + t);
      const Row residual =
          has_residual ? frame.row(*branch.residual, input.first_token + t) : output;
      for (Index v = 0; v < vectors; ++v) {
        Floats y = activate<kActivation>(product.result(row, token, v));
        if (gated) y *= gate->result(row, token, v);
        if (has_residual) y += residual.at(first + v * kLanes);
        output.set(first + v * kLanes, y);
      }
      row += token.wide ? 2 : 1;
    }
  }
}

void run_branch(const Branch& branch, Range panels, const QuantizedTokens& input,
                const Frame& frame) {
  // In the order of Activation.
  static constexpr decltype(&run_columns<Activation::none>) kRun[] = {
      run_columns<Activation::none>, run_columns<Activation::relu>,
      run_columns<Activation::gelu>, run_columns<Activation::gelu_tanh>,
      run_columns<Activation::silu>, run_columns<Activation::quick_gelu>};
  for (Index panel = panels.begin; panel < panels.end; panel += kTilePanels) {
    kRun[int(branch.activation)](branch, {panel, std::min(panel + kTilePanels, panels.end)}, input,
                                 frame);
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
