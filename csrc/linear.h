// Linear layers that share an input: the products, then activation, gate and residual on the tile.
//
// Every token goes through the same arithmetic however many there are and whoever runs it.
#pragma once

#include "column_blocks.h"

namespace qcompile {
namespace {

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

template <class Block, bool kPlain>
void run_columns(const Branch& branch, Range panels, const QuantizedTokens& input,
                 const Frame& frame) {
  Block product(branch.product, panels, input, frame);
  std::optional<Block> gate;
  if (branch.gate) gate.emplace(*branch.gate, panels, input, frame);
  const Range columns{panels.begin * kPanelWidth, panels.end * kPanelWidth};
  const TileColumns<kPlain> output(frame.row(branch.output, input.first_token), columns);
  const TileColumns<kPlain> residual(
      frame.row(branch.residual.value_or(branch.output), input.first_token), columns);
  const bool gated = gate.has_value(), has_residual = branch.residual.has_value();
  const Activation activation = branch.activation;

  for (Index g = 0; g < input.group_count; ++g) {
    const Range tokens = input.groups[g].tokens;
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      output[t].prefetch();
      if (has_residual) residual[t].prefetch();
    }
    product.multiply_group(g);
    if (gated) gate->multiply_group(g);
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

template <class Block>
void run_branch(const Branch& branch, Range panels, const QuantizedTokens& input,
                const Frame& frame) {
  const bool floats = branch.output.type == Type::float32 &&
                      branch.residual.value_or(branch.output).type == Type::float32;
  for (Index panel = panels.begin; panel < panels.end; panel += kTilePanels) {
    const Range block{panel, std::min(panel + kTilePanels, panels.end)};
    const bool plain =
        floats && block.size() == kTilePanels && block.end * kPanelWidth <= branch.output.width;
    (plain ? run_columns<Block, true> : run_columns<Block, false>)(branch, block, input, frame);
  }
}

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
  const auto run = input.grouped ? run_branch<GroupedBlock> : run_branch<Int8Block>;
  for (Index block = 0; block < blocks; ++block) {
    input.quantize(tokens.part(block, blocks), step.normed && team.index < parts);
    Index before = 0;
    for (const Branch& branch : step.branches) {
      const Index count = panel_count(branch);
      run(branch, {std::max<Index>(mine.begin - before, 0), std::min(mine.end - before, count)},
          input, frame);
      before += count;
    }
  }
}

}  // namespace
}  // namespace qcompile
