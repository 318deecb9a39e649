// Rotated int8 panels, for weights and for attention's keys.
//
// After its lines of codes a panel has one line of float32 scales and one of int32 offsets. An
// offset is -128 times its column's sum, which corrects a product with an unsigned left operand.
#pragma once

#include <stdexcept>
#include <string>

#include "linear/conditioning.h"
#include "runtime/team.h"
#include "runtime/workspace.h"
#include "simd/quantize.h"
#include "simd/tile.h"

namespace qcompile {
namespace {

// Padding to 32 keeps the rotation's blocks large enough to spread an outlier.
constexpr Index weight_depth(Index columns) { return round_up(columns, 32); }
constexpr Index int8_panel_size(Index depth) { return depth * kPanelWidth + 2 * kLine; }

// Turns the integer sums of one vector of columns into floats.
struct Dequantizer {
  Floats scales;
  Ints offsets;

  static QCOMPILE_INLINE Dequantizer at(const char* panels, Index depth, Index column) {
    const std::size_t panel = std::size_t(column) / kPanelWidth,
                      lane = std::size_t(column) % kPanelWidth;
    const char* scales = panels + panel * int8_panel_size(depth) + depth * kPanelWidth + 4 * lane;
    return {read<Floats>(scales), read<Ints>(scales + kLine)};
  }

  // A sum that begins here needs only `scale`.
  QCOMPILE_INLINE Ints start() const { return kUnsignedLeft ? offsets : Ints{}; }
  QCOMPILE_INLINE Floats scale(Ints sums) const { return to_floats(sums) * scales; }

  QCOMPILE_INLINE Floats operator()(const void* sums) const {
    // Unsigned, because the sum may wrap before its offset brings it back.
    return scale(Ints(read<Words>(sums) + Words(start())));
  }
};

// Rounds a rotated row of a weight so that its errors cancel on an input whose channels are all
// equal. qcompile/formats/int8.py says why.
class SumKeeper {
 public:
  SumKeeper(Index depth, Workspace& workspace)
      : depth_(depth), flat_(workspace.take<float>(depth)) {
    std::fill_n(flat_, depth, 1.f);
    const float peak = rotate(flat_, flat_, depth).spread(depth).peak;
    for (Index i = 0; i < depth; ++i) count_ += std::abs(flat_[i] /= peak);
  }

  // Gives the function that nudges a vector of the row, in steps, before it is rounded.
  QCOMPILE_INLINE auto operator()(const float* row, float inverse) const {
    Words drift = {};
    for (Index i = 0; i < depth_; i += kLanes) {
      const Floats error = remainder_of(read<Floats>(row + i) * inverse);
      drift += Words(round_to_ints(error * read<Floats>(flat_ + i)));
    }
    const float nudge = std::int32_t(sum_lanes(drift)) / ((count_ + kDamping) * kRemainderSteps);
    return [nudge, flat = flat_](Floats x, Index i) { return x + read<Floats>(flat + i) * nudge; };
  }

 private:
  static constexpr float kDamping = 32;

  const Index depth_;
  float* const flat_;  // That input, rotated, has only -1, 0 and 1 times its peak.
  float count_ = 0;
};

struct Nearest {
  auto operator()(const float*, float) const {
    return [](Floats x, Index) { return x; };
  }
};

// Packs 16 rows of `depth` floats. `scratch` has room for them, and may be the rows themselves.
template <class Rounding = Nearest>
std::array<Spreads, kPanelVectors> pack_int8_panel(const float* rows, float* scratch, Index depth,
                                                   char* panel, const Rounding& rounding = {}) {
  char* const scales = panel + depth * kPanelWidth;
  std::array<Spreads, kPanelVectors> spreads;
  float inverses[kPanelWidth];
  for (int v = 0; v < kPanelVectors; ++v) {
    spreads[v] = rotate_rows(rows + v * kLanes * depth, scratch + v * kLanes * depth, depth);
    const Floats steps = step_for(spreads[v].peak, Int8::kLargest);
    write(inverses + v * kLanes, 1.f / steps);
    write(scales + v * sizeof(Floats), steps / float(rotation_block(depth)));
  }
  for (int column = 0; column < kPanelWidth; ++column) {
    float* const row = scratch + column * depth;
    const float inverse = inverses[column];
    const auto nudged = rounding(row, inverse);
    for (Index i = 0; i < depth; i += kLanes)
      Int8::store(reinterpret_cast<char*>(row) + i, nudged(read<Floats>(row + i) * inverse, i));
  }
  set_columns(panel, scratch, 4 * depth, depth / 4);
  for (Index lane = 0; lane < kLine; lane += sizeof(Ints)) {
    Ints sums = {};
    for (const char* line = panel; line < scales; line += kLine) {
      sums = dot_bytes(sums, splat(0x01010101), read<Ints>(line + lane));
    }
    write(scales + kLine + lane, Words(sums) * std::uint32_t(-128));
  }
  return spreads;
}

// Reads a weight's rows from `first` on, padding them with zeros to 16 rows of `depth`.
void read_panel_rows(const Matrix& weight, Index first, Index depth, float* rows) {
  const Index count = std::min<Index>(kPanelWidth, weight.rows - first);
  const Row origin{reinterpret_cast<char*>(weight.address), weight.type, 0};
  std::fill_n(rows, kPanelWidth * depth, 0.f);
  if (weight.column_stride == 1) {
    for (Index r = 0; r < count; ++r) {
      origin.slice((first + r) * weight.row_stride, weight.columns)
          .copy_to(rows + r * depth, depth);
    }
    return;
  }
  for (Index c = 0; c < weight.columns; ++c) {
    float column[kPanelWidth];
    origin.slice(c * weight.column_stride + first, count).copy_to(column, kPanelWidth);
    for (Index r = 0; r < count; ++r) rows[r * depth + c] = column[r];
  }
}

void pack(const Matrix& weight, std::uintptr_t panels, int threads) {
  const Index depth = weight_depth(weight.columns);
  run_team(threads, [&](const Team& team) {
    Workspace workspace;
    float* rows = workspace.take<float>(kPanelWidth * depth);
    const SumKeeper rounding(depth, workspace);
    const Range mine = team.share(ceil_div(weight.rows, kPanelWidth));
    for (Index panel = mine.begin; panel < mine.end; ++panel) {
      read_panel_rows(weight, panel * kPanelWidth, depth, rows);
      pack_int8_panel(rows, rows, depth,
                      reinterpret_cast<char*>(panels) + panel * int8_panel_size(depth), rounding);
    }
  });
}

// The `depth` values of one of `count` output channels.
inline void read_int8_row(const char* panels, Index count, Index depth, bool conditioned, Index row,
                          float* values) {
  const Index block = rotation_block(depth), panel_count = ceil_div(count, kPanelWidth);
  const char* const header = panels + panel_count * int8_panel_size(depth);
  const auto conditioning = conditioned ? Conditioning(header, depth, panel_count) : Conditioning();
  const auto* column = reinterpret_cast<const std::int8_t*>(panels) +
                       row / kPanelWidth * int8_panel_size(depth) + row % kPanelWidth * 4;
  const float scale = read<float>(column + depth * kPanelWidth);
  for (Index i = 0; i < depth; ++i) values[i] = column[i / 4 * kLine + i % 4] * scale;
  hadamard(values, values, depth);
  for (Index i = 0; i < depth; i += kLanes)
    write(values + i, read<Floats>(values + i) * read<Floats>(&kSigns[i & (block - 1)]));
  if (conditioning) conditioning.restore(values, row);
}

// Writes some of a packed weight's `count` rows, rotated back, as the rows of a dense matrix.
void unpack(std::uintptr_t panels, Index count, bool conditioned, const std::vector<Index>& rows,
            const Matrix& to) {
  const Index depth = weight_depth(to.columns);
  Workspace workspace;
  float* const values = workspace.take<float>(depth);
  Row output{reinterpret_cast<char*>(to.address), to.type, to.columns};
  for (const Index row : rows) {
    if (row < 0 || row >= count)
      throw std::out_of_range("index out of range in a table of " + std::to_string(count) +
                              " rows");
    read_int8_row(reinterpret_cast<const char*>(panels), count, depth, conditioned, row, values);
    output.copy_from(values);
    output = output.slice(to.columns, to.columns);
  }
}

}  // namespace
}  // namespace qcompile
