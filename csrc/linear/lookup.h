// An embedding whose table is a packed weight.
#pragma once

#include "linear/block_panels.h"
#include "linear/int8_panels.h"
#include "rows/indexing.h"

namespace qcompile {
namespace {

// `lane` is the row's place in its panel.
template <class Code>
void read_block_row(const GroupedLayout& layout, const char* panel, int lane, float* values) {
  const int first = lane / kLanes * kLanes, own = lane % kLanes;
  for (Index channel = 0; channel < layout.depth; channel += 4) {
    const char* const run = panel + channel / kCodeRun * Code::kBits * kLine + 4 * first;
    const BlockScale<Code> block(layout, panel, channel / layout.format.group, channel, first);
    for (int i = 0; i < 4; ++i) {
      float level;
      if constexpr (Code::kIsFloat) {
        level = Code::level(run, channel % kCodeRun + i)[own];
      } else {
        level = ((Code::decode(run, channel % kCodeRun / 4)[own] >> 8 * i & 255) - Code::kZero) *
                Code::kUnit;
      }
      values[channel + i] = level * block.scale[own] - block.minimum[own];
    }
  }
}

inline void read_grouped_row(const GroupedLayout& layout, const char* panel, int lane,
                             float* values) {
  const auto* const codes = reinterpret_cast<const std::uint8_t*>(panel) + 4 * lane;
  const auto* const zeros =
      reinterpret_cast<const std::uint8_t*>(panel) + layout.codes_size + layout.scales_size + lane;
  const bool is_nibble = layout.bits == 4;
  for (Index group = 0, i = 0; group < layout.groups; ++group) {
    const float scale = with_float_element(layout.format.scale_type, [&](auto element) {
      const Index first = group * kPanelWidth + lane / kLanes * kLanes;
      return element.load(panel + layout.codes_size + first * element.kSize);
    })[lane % kLanes];
    const Index end = std::min(i + layout.format.group, layout.depth);
    if (layout.is_fp8()) {
      for (; i < end; i += kLanes) {
        // A word's middle codes are swapped.
        std::uint8_t bytes[kLanes];
        for (int j = 0; j < kLanes; ++j)
          bytes[j] = codes[(i + j) / 4 * kLine + j % 2 * 2 + j / 2 % 2];
        write(values + i, Fp8E4M3::load(bytes) * scale);
      }
    } else if (is_nibble) {
      const int zero = zeros[group / 2 * kPanelWidth] >> group % 2 * 4 & 15;
      for (; i < end; ++i)
        values[i] = ((codes[i / 8 * kLine + i % 4] >> (i & 4) & 15) - zero) * scale;
    } else {
      for (; i < end; ++i)
        values[i] = (codes[i / 4 * kLine + i % 4] - zeros[group * kPanelWidth]) * scale;
    }
  }
}

void run_step(const Lookup& step, const Frame& frame) {
  const Index width = frame[step.output].shape[1], depth = weight_depth(width);
  const Range own = share_of(frame, frame[step.output].shape[0], width);
  const Strip indices = strip_of_row(frame, step.indices);
  const char* const table = frame.address(step.table);
  Workspace workspace;
  float* const values = workspace.take<float>(depth);
  for (Index i = own.begin; i < own.end; ++i) {
    const Index row = checked_index(indices.at<Index>(i), step.rows, false);
    if (step.format.codes == Codes::int8) {
      read_int8_row(table, step.rows, depth, step.format.conditioned, row, values);
    } else {
      const GroupedLayout layout(step.format, depth);
      const char* const panel = table + row / kPanelWidth * layout.panel_size;
      if (layout.is_two_level()) {
        with_block_codes(step.format.codes, [&](auto code) {
          read_block_row<decltype(code)>(layout, panel, row % kPanelWidth, values);
        });
      } else {
        read_grouped_row(layout, panel, row % kPanelWidth, values);
      }
      const Index panels = ceil_div(step.rows, kPanelWidth);
      const auto conditioning =
          step.format.conditioned ? Conditioning(table + panels * layout.panel_size, depth, panels)
                                  : Conditioning();
      if (conditioning) conditioning.restore(values, row);
    }
    frame.row(step.output, i).copy_from(values);
  }
}

}  // namespace
}  // namespace qcompile
