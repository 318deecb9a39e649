// A convolution in float32, straight from the model's own weight: patches times float panels.
#pragma once

#include "convolution/channelwise.h"
#include "linear/linear.h"

namespace qcompile {
namespace {

// One thread's panels of one group of channels.
class FloatPanels {
 public:
  // `outputs` are the weight's rows, which start at a panel of their group.
  FloatPanels(const FloatConvolution& step, Index group, Range outputs, const Frame& frame)
      : step_(step),
        frame_(frame),
        patches_(step.patches, step.input, frame),
        depth_(frame[step.branch.product.weight].shape[1]),
        inputs_{group * depth_ / patches_.taps(), (group + 1) * depth_ / patches_.taps()},
        outputs_(outputs),
        // An odd number of lines per row spreads a tile's rows over the cache's sets.
        stride_((ceil_div(depth_ + kLanes, kPanelWidth) | 1) * kPanelWidth),
        panels_(workspace_.take<float>(round_up(outputs.size(), kPanelWidth) * depth_)),
        rows_(workspace_.take<float>(kBlockTokens * stride_)) {
    for (Index first = 0; first < outputs.size(); first += kPanelWidth) pack(first);
  }

  void run(Range tokens) {
    for (Index first = tokens.begin; first < tokens.end; first += kBlockTokens) {
      if (frame_.is_interrupted()) return;
      const Range block{first, std::min(first + kBlockTokens, tokens.end)};
      for (Index t = 0; t < block.size(); ++t) {
        float* const row = rows_ + t * stride_;
        const float* const patch = patches_.read(first + t, inputs_, depth_, row);
        if (patch != row) std::copy_n(patch, depth_, row);
      }
      for (Index column = 0; column < outputs_.size(); column += kTileWidth)
        multiply_columns(block, column);
    }
  }

 private:
  // A slice of a tile's panels fills half of the L1 cache, and stays there while a block passes.
  static constexpr Index kBlockTokens = 48, kSliceWords = (16 << 10) / (kTilePanels * kLine);

  // The weight has each channel's taps together, and a patch each tap's channels.
  void pack(Index first) {
    for (Index column = 0; column < kPanelWidth; ++column) {
      const Index output = std::min(outputs_.begin + first + column, outputs_.end - 1);
      frame_.row(step_.branch.product.weight, output)
          .copy_to(rows_ + column * stride_, round_up(depth_, kLanes));
    }
    const Index taps = patches_.taps(), channels = inputs_.size(), stride = stride_;
    float* const panel = panels_ + first * depth_;
    for (Index channel = 0; channel < channels; ++channel) {
      for (Index tap = 0; tap < taps; ++tap) {
        const float* const from = rows_ + channel * taps + tap;
        float* const line = panel + (tap * channels + channel) * kPanelWidth;
#pragma GCC unroll 16
        for (Index column = 0; column < kPanelWidth; ++column) line[column] = from[column * stride];
      }
    }
  }

  void multiply_columns(Range block, Index first) const {
    const Range columns{outputs_.begin + first,
                        std::min(outputs_.begin + first + kTileWidth, outputs_.end)};
    const Index count = ceil_div(columns.size(), kPanelWidth);
    Batch<kTileVectors> sums[kBlockTokens];
    if (count < kTilePanels) std::memset(sums, 0, sizeof sums);
    for (Index word = 0; word < depth_; word += kSliceWords) {
      const float* const lines = panels_ + first * depth_ + word * kPanelWidth;
      for (Index t = 0; t < block.size(); t += kTileRows) {
        const Index rows = std::min<Index>(kTileRows, block.size() - t);
        const Tile tile{rows_ + t * stride_ + word,
                        4 * stride_,
                        reinterpret_cast<const char*>(lines),
                        depth_ * kLine,
                        std::min(kSliceWords, depth_ - word),
                        sums + t,
                        sizeof sums[0]};
        word == 0 ? multiply<Float32Dot, Mode::plain>(rows, count, tile)
                  : multiply<Float32Dot, Mode::accumulate>(rows, count, tile);
      }
    }
    const Epilogue<kTileVectors> epilogue(step_.branch, columns, frame_);
    for (Index t = 0; t < block.size(); ++t) epilogue.store(block.begin + t, sums[t]);
  }

  Workspace workspace_;
  const FloatConvolution& step_;
  const Frame& frame_;
  const PatchReader patches_;
  const Index depth_;
  const Range inputs_;
  const Range outputs_;
  const Index stride_;
  float* const panels_;
  float* const rows_;
};

void run_step(const FloatConvolution& step, const Frame& frame) {
  const Index outputs = step.branch.outputs, tokens = frame[step.branch.output].shape[0];
  if (step.groups == outputs && step.groups == frame[step.input].shape[3])
    return run_depthwise(step, frame);
  const Team& team = frame.team;
  const Index width = outputs / step.groups, group_panels = ceil_div(width, kPanelWidth);
  const int parts = token_parts(tokens, outputs, false, team.size);
  const Range own_tokens = Range{0, tokens}.part(team.index % parts, parts);
  Range panels = Range{0, step.groups * group_panels}.part(team.index / parts, team.size / parts);
  while (panels.size() > 0) {
    const Index group = panels.begin / group_panels, first = panels.begin % group_panels;
    const Index end = std::min(first + panels.size(), group_panels), start = group * width;
    const Range columns{start + first * kPanelWidth, start + std::min(end * kPanelWidth, width)};
    FloatPanels(step, group, columns, frame).run(own_tokens);
    panels.begin += end - first;
  }
}

}  // namespace
}  // namespace qcompile
