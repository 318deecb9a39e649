// A paged cache as a source of keys and values, and the step that adds to it.
// qcompile/formats/pages.py is the reference.
#pragma once

#include <stdexcept>
#include <string>

#include "attention/anchor.h"
#include "attention/keys.h"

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
  bool rotated(Index sequence, Index head) const {
    return rotates(anchor_of(sequence, head).has_value());
  }
  bool has_runs(Index sequence, Index head) const {
    return is_whole_slabs(pages_.head_size) && !anchor_of(sequence, head);
  }

  QCOMPILE_INLINE Run run(Side side, Index sequence, Index head, Range tokens) const {
    const Slot first = slot(side, sequence, head, tokens.begin);
    return {first.data, pages_.type, token_size_, tokens.size(), first.scale};
  }

  void read_run(Side side, Index sequence, Index head, Range tokens, float* rows) const {
    const Index size = pages_.head_size, padded = round_up(size, 16);
    const Run from = run(side, sequence, head, tokens);
    const auto anchor = anchor_of(sequence, head);
    with_element(anchor && side == kKey ? Type::int8 : from.type, [&](auto element) {
      using Element = decltype(element);
      for (Index t = 0; t < from.count; ++t) {
        const float scale = from.scales ? std::abs(from.scales[t]) : 1.f;
        for (Index i = 0; i < padded; i += kLanes) {
          write(rows + t * padded + i,
                load<Element>(from.data + t * from.stride + i * Element::kSize, size - i) * scale);
        }
      }
    });
    for (Index i = 0; anchor && i < padded; i += kLanes) {
      const Floats first = side == kKey ? anchor->key(i) : anchor->value(i);
      for (Index t = 0; t < from.count; ++t) {
        float* const at = rows + t * padded + i;
        if (tokens.begin + t == 0) {
          write(at, first);
        } else if (from.scales[t] < 0) {
          write(at, read<Floats>(at) + first);
        }
      }
    }
    std::fill(rows + tokens.size() * padded, rows + kPanelWidth * padded, 0.f);
  }

  // Overwrites `key` and `value`, which are padded with zeros. A sequence's first token must be
  // written before the others.
  template <class Element>
  void write_token(Index sequence, Index head, Index token, float* key, float* value) const {
    const Index size = pages_.head_size;
    const Slot key_slot = slot(kKey, sequence, head, token),
               value_slot = slot(kValue, sequence, head, token);
    const bool is_anchor = scales_ && token == 0 && Anchor::is_wanted(key, size);
    const auto anchor = token > 0 ? anchor_of(sequence, head) : std::nullopt;
    if (rotates(is_anchor || anchor)) {
      hadamard(key, key, size);
      const float inverse = 1.f / key_block(size);
      for (Index i = 0; i < size; i += kLanes) write(key + i, read<Floats>(key + i) * inverse);
    }
    if (is_anchor) return Anchor(key_slot, value_slot, size).write(key, value);
    if (anchor) {
      write_near(*anchor, key, key_slot);
    } else {
      write_row<Element>(key, key_slot);
    }
    write_row<Element>(value, value_slot);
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
  bool rotates(bool anchored) const {
    return (anchored || pages_.type == Type::int8) && key_block(pages_.head_size) > 1;
  }

  std::optional<Anchor> anchor_of(Index sequence, Index head) const {
    if (!scales_ || lengths_[sequence] == 0) return std::nullopt;
    const Slot key = slot(kKey, sequence, head, 0);
    if (!(*key.scale < 0)) return std::nullopt;
    return Anchor(key, slot(kValue, sequence, head, 0), pages_.head_size);
  }

  template <class Element>
  void write_row(const float* values, Slot to) const {
    const Index size = pages_.head_size;
    float inverse = 1.f;
    if constexpr (Element::kSize == 1) {
      *to.scale = step_for(peak_of(values, size), Element::kLargest);
      inverse = 1.f / *to.scale;
    }
    for (Index i = 0; i < size; i += kLanes)
      store<Element>(to.data + i * Element::kSize, size - i, read<Floats>(values + i) * inverse);
  }

  // Stores a key less the anchor, if that is the smaller of the two.
  void write_near(const Anchor& anchor, float* key, Slot to) const {
    const Index size = pages_.head_size;
    const auto difference = [&](Index i) { return read<Floats>(key + i) - anchor.key(i); };
    Ints peak = {};
    for (Index i = 0; i < size; i += kLanes) peak = max(peak, magnitude_bits(difference(i)));
    const bool is_near = bit_cast<float>(max_lanes(peak)) < peak_of(key, size);
    for (Index i = 0; is_near && i < size; i += kLanes) write(key + i, difference(i));
    write_row<Int8>(key, to);
    if (is_near) *to.scale = -*to.scale;
  }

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
  const HeadReader keys(step.key, frame), values(step.value, frame);
  const PagedSource cache(step.pages, frame);
  const Index heads = step.pages.heads;
  Workspace workspace;
  float *const key = workspace.take<float>(keys.padded), *const value =
                                                             workspace.take<float>(values.padded);
  const auto append = [&](Range tokens) {
    with_element(step.pages.type, [&](auto element) {
      const Range tasks = frame.team.share(frame.sequences * heads * tokens.size());
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index token = tokens.begin + task % tokens.size(),
                    head = task / tokens.size() % heads, sequence = task / tokens.size() / heads;
        const Index past = cache.lengths()[sequence] - frame.length;
        keys(sequence, head, token, key);
        values(sequence, head, token, value);
        cache.write_token<decltype(element)>(sequence, head, past + token, key, value);
      }
    });
  };
  if (size_of(step.pages.type) > 1 || frame.length == 1) return append({0, frame.length});
  // The first token may be an anchor, which the others read.
  append({0, 1});
  frame.team.wait();
  append({1, frame.length});
}

}  // namespace
}  // namespace qcompile
