// A block of columns whose sums are scaled group by group.
#pragma once

#include "linear/block_product.h"
#include "linear/column_blocks.h"
#include "linear/grouped_product.h"

namespace qcompile {
namespace {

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
