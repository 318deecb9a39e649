// Nested 4-bit panels, widened to the int8 panels that they stand for.
#pragma once

#include "linear/grouped_panels.h"
#include "linear/int8_panels.h"

namespace qcompile {
namespace {

// With more tokens than this, widening a weight takes less time than scaling each group's sums.
constexpr Index kMostNarrowTokens = 2 * kTileRows;

// Doubles those of the fine units in which a value would not fit in int8.
QCOMPILE_INLINE Floats int8_units(const GroupedLayout& layout, const char* panel, int lane) {
  const Floats units = fine_units(layout, panel, lane);
  Floats reach = {};
  for (Index group = 0; group < layout.groups; ++group) {
    const auto [scale, zero] = GroupPlace<NestedCodes>(layout, group).at(panel, lane);
    reach = max(reach, scale * max(zero, 15.f - zero));
  }
  return reach > units * Int8::kLargest ? units * 2 : units;
}

QCOMPILE_FLATTEN __attribute__((noinline)) void widen_panel(const GroupedLayout& given,
                                                            const char* panel, char* to) {
  using Bytes = std::uint8_t __attribute__((vector_size(sizeof(Ints))));
  const GroupedLayout layout = given;
  for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
    const Floats units = int8_units(layout, panel, lane), inverses = 1.f / units;
    const char *line = panel + 4 * lane, *const end = line + layout.codes_size;
    char* wide = to + 4 * lane;
    Ints sums[4] = {};
    for (Index group = 0; group < layout.groups; ++group) {
      const auto [scale, zero] = GroupPlace<NestedCodes>(layout, group).at(panel, lane);
      const Words step = Words(round_to_ints(scale * inverses)),
                  offset = Words(round_to_ints(scale * inverses * zero));
      // A code times its step fits in a byte, so each half of a word can multiply two.
      const Shorts steps = Shorts(step | step << 16);
      const Bytes offsets = Bytes(Shorts(offset | offset << 16) * 0x101);
      for (const char* const last = std::min(line + layout.codes_size_of(layout.format.group), end);
           line < last; line += 2 * kLine) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i, wide += kLine) {
          const Ints codes = NestedCodes::decode(read<Ints>(line + i / 2 * kLine), i % 2, 1);
          const Ints values = Ints(Bytes(Shorts(codes) * steps) - offsets);
          write(wide, values);
          if (kUnsignedLeft) sums[i] = dot_bytes(sums[i], splat(0x01010101), values);
        }
      }
    }
    write(wide, units);
    write(wide + kLine, Words((sums[0] + sums[1]) + (sums[2] + sums[3])) * std::uint32_t(-128));
  }
}

}  // namespace
}  // namespace qcompile
