// A paged cache as a source of keys and values, and the step that adds to it.
// qcompile/formats/pages.py is the reference.
#pragma once

#include <stdexcept>
#include <string>

#include "attention/keys.h"
#include "simd/quantize.h"

namespace qcompile {
namespace {

// 8-bit pages have a scale per token and head. Keys in int8 are stored rotated and divided by the
// block's size, so rotating either them or the query gives the true product.
class PagedSource {
 public:
  PagedSource(const Pages& pages, const Frame& frame)
      : pages_(pages),
        token_size_(pages.head_size * size_of(pages.type)),
        data_(frame.address(pages.data)),
        scales_(size_of(pages.type) == 1 ? frame.address<float>(pages.scales) : nullptr),
        page_count_(frame.number(pages.sizes)),
        data_stride_(frame.number(pages.sizes + 1) * size_of(pages.type)),
        scales_stride_(frame.number(pages.sizes + 2)),
        table_stride_(frame.number(pages.sizes + 3)),
        table_(frame.address<std::int32_t>(pages.table) + frame.first_sequence() * table_stride_),
        lengths_(frame.address<std::int32_t>(pages.lengths) + frame.first_sequence()) {}

  Index heads() const { return pages_.heads; }
  Index size(Side) const { return pages_.head_size; }
  Type type(Side) const { return pages_.type; }
  const std::int32_t* lengths() const { return lengths_; }
  bool rotated() const { return pages_.type == Type::int8 && pages_.head_size % 16 == 0; }
  bool has_runs() const { return is_whole_slabs(pages_.head_size); }

  QCOMPILE_INLINE Run run(Side side, Index sequence, Index head, Range tokens) const {
    const Slot first = slot(side, sequence, head, tokens.begin);
    return {first.data, pages_.type, token_size_, tokens.size(), first.scale};
  }

  void read_run(Side side, Index sequence, Index head, Range tokens, float* rows) const {
    const Index size = pages_.head_size, padded = round_up(size, 16);
    const Run from = run(side, sequence, head, tokens);
    with_element(from.type, [&](auto element) {
      using Element = decltype(element);
      for (Index t = 0; t < from.count; ++t) {
        const float scale = from.scales ? from.scales[t] : 1.f;
        for (Index i = 0; i < padded; i += kLanes) {
          write(rows + t * padded + i,
                load<Element>(from.data + t * from.stride + i * Element::kSize, size - i) * scale);
        }
      }
    });
    std::fill(rows + tokens.size() * padded, rows + kPanelWidth * padded, 0.f);
  }

  // Overwrites `values`, which are padded with zeros.
  template <class Element>
  void write_token(Side side, Index sequence, Index head, Index token, float* values) const {
    const Index size = pages_.head_size;
    const Slot at = slot(side, sequence, head, token);
    float inverse = 1.f;
    if constexpr (Element::kSize == 1) {
      const bool turn = side == kKey && rotated();
      if (turn) hadamard(values, values, size);
      Ints peak = {};
      for (Index i = 0; i < size; i += kLanes)
        peak = max(peak, magnitude_bits(read<Floats>(values + i)));
      const float step = step_for(bit_cast<float>(max_lanes(peak)), Element::kLargest);
      inverse = 1.f / step;
      *at.scale = turn ? step / rotation_block(size) : step;
    }
    for (Index i = 0; i < size; i += kLanes) {
      store<Element>(at.data + i * Element::kSize, size - i, read<Floats>(values + i) * inverse);
    }
  }

  // Callers fill the table and the lengths at run time, so only here can they be checked.
  void check(Index sequences, Index fewest_tokens) const {
    using std::to_string;
    const Index most_tokens = table_stride_ * pages_.page_size;
    for (Index sequence = 0; sequence < sequences; ++sequence) {
      const Index length = lengths_[sequence];
      if (length < fewest_tokens || length > most_tokens) {
        throw std::out_of_range("lengths must be from " + to_string(fewest_tokens) + " to " +
                                to_string(most_tokens) + ", got " + to_string(length));
      }
      const std::int32_t* const row = table_ + sequence * table_stride_;
      for (Index i = 0; i < ceil_div(length, pages_.page_size); ++i) {
        if (row[i] < 0 || row[i] >= page_count_) {
          throw std::out_of_range("block_table names page " + to_string(row[i]) +
                                  ", but the cache has " + to_string(page_count_));
        }
      }
    }
  }

 private:
  struct Slot {
    char* data;
    float* scale;
  };

  QCOMPILE_INLINE Slot slot(Side side, Index sequence, Index head, Index token) const {
    const Index page = table_[sequence * table_stride_ + token / pages_.page_size];
    const Index row = (pages_.layer * 2 + side) * pages_.heads + head;
    const Index within = row * pages_.page_size + token % pages_.page_size;
    return {data_ + page * data_stride_ + within * token_size_,
            scales_ ? scales_ + page * scales_stride_ + within : nullptr};
  }

  const Pages& pages_;
  Index token_size_;
  char* data_;
  float* scales_;
  Index page_count_;
  Index data_stride_;
  Index scales_stride_;
  Index table_stride_;
  const std::int32_t* table_;
  const std::int32_t* lengths_;
};

PagedSource source_of(const Pages& pages, const Frame& frame) { return {pages, frame}; }

void check_pages(const Program& program, const Frame& frame) {
  const auto check = [&](const Pages& pages, Index fewest_tokens) {
    PagedSource(pages, frame).check(frame.sequences, fewest_tokens);
  };
  for (const Step& step : program.steps) {
    if (const auto* append = std::get_if<AppendStep>(&step)) check(append->pages, frame.length);
    if (const auto* attention = std::get_if<AttentionStep>(&step)) {
      if (const auto* pages = std::get_if<Pages>(&attention->keys))
        check(*pages, attention->masking.causal == Causal::from_end ? frame.length : 0);
    }
  }
}

void run_step(const AppendStep& step, const Frame& frame) {
  const HeadReader readers[] = {{step.key, frame}, {step.value, frame}};
  const PagedSource cache(step.pages, frame);
  const Index heads = step.pages.heads;
  Workspace workspace;
  float* values = workspace.take<float>(readers[kKey].padded);
  with_element(step.pages.type, [&](auto element) {
    const Range tasks = frame.team.share(frame.tokens() * heads);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index token = task % frame.length, head = task / frame.length % heads,
                  sequence = task / frame.length / heads;
      const Index past = cache.lengths()[sequence] - frame.length;
      for (const Side side : {kKey, kValue}) {
        readers[side](sequence, head, token, values);
        cache.write_token<decltype(element)>(side, sequence, head, past + token, values);
      }
    }
  });
}

}  // namespace
}  // namespace qcompile
