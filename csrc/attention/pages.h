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
      : layer_(pages.layer),
        type_(frame[pages.pages].type),
        heads_(frame[pages.pages].shape[3]),
        page_size_(frame[pages.pages].shape[4]),
        head_size_(frame[pages.pages].shape[5]),
        token_size_(head_size_ * size_of(type_)),
        data_(frame.address(pages.pages)),
        scales_(pages.scales ? frame.address<float>(*pages.scales) : nullptr),
        page_count_(frame[pages.pages].shape[0]),
        data_stride_(frame[pages.pages].strides[0]),
        scales_stride_(pages.scales ? frame[*pages.scales].strides[0] / sizeof(float) : 0),
        sequences_(frame[pages.table].shape[0]),
        table_stride_(frame[pages.table].shape[1]),
        table_(frame.address<std::int32_t>(pages.table)),
        lengths_(frame.address<std::int32_t>(pages.lengths)) {}

  Index heads() const { return heads_; }
  Index size(Side) const { return head_size_; }
  Type type(Side) const { return type_; }
  const std::int32_t* lengths() const { return lengths_; }
  bool rotated(Index sequence, Index head) const {
    return rotates(anchor_of(sequence, head).has_value());
  }
  bool has_runs(Index sequence, Index head) const {
    return is_whole_slabs(head_size_) && !anchor_of(sequence, head);
  }

  Runs locate(Side side, Index sequence, Index head, Range tokens) const {
    Runs runs(type_, token_size_, tokens.size());
    Index page = tokens.begin / page_size_, place = tokens.begin % page_size_;
    for (Index run = 0; run * kRun < tokens.size(); ++run, place += kRun) {
      if (place == page_size_) ++page, place = 0;
      const Slot first = slot(side, sequence, head, page, place);
      runs.data[run] = first.data;
      runs.scales[run] = first.scale;
    }
    return runs;
  }

  void read_run(Side side, Index sequence, Index head, Range tokens, float* rows) const {
    const Index size = head_size_, padded = round_up(size, 16);
    const Slot from = slot(side, sequence, head, tokens.begin);
    const auto anchor = anchor_of(sequence, head);
    with_element(anchor && side == kKey ? Type::int8 : type_, [&](auto element) {
      using Element = decltype(element);
      for (Index t = 0; t < tokens.size(); ++t) {
        const float scale = from.scale ? std::abs(from.scale[t]) : 1.f;
        for (Index i = 0; i < padded; i += kLanes) {
          write(rows + t * padded + i,
                load<Element>(from.data + t * token_size_ + i * Element::kSize, size - i) * scale);
        }
      }
    });
    for (Index i = 0; anchor && i < padded; i += kLanes) {
      const Floats first = side == kKey ? anchor->key(i) : anchor->value(i);
      for (Index t = 0; t < tokens.size(); ++t) {
        float* const at = rows + t * padded + i;
        if (tokens.begin + t == 0) {
          write(at, first);
        } else if (from.scale[t] < 0) {
          write(at, read<Floats>(at) + first);
        }
      }
    }
    std::fill(rows + tokens.size() * padded, rows + kPanelWidth * padded, 0.f);
  }

  // A page's tokens lie in a row, which the CPU foresees.
  void prefetch(Index, Index, Range) const {}

  // Overwrites `key` and `value`, which are padded with zeros. A sequence's first token must be
  // written before the others.
  template <class Element>
  void write_token(Index sequence, Index head, Index token, float* key, float* value) const {
    const Index size = head_size_;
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
  void check(Index fewest_tokens) const {
    using std::to_string;
    const Index most_tokens = table_stride_ * page_size_;
    for (Index sequence = 0; sequence < sequences_; ++sequence) {
      const Index length = lengths_[sequence];
      if (length < fewest_tokens || length > most_tokens) {
        throw std::out_of_range("lengths must be from " + to_string(fewest_tokens) + " to " +
                                to_string(most_tokens) + ", got " + to_string(length));
      }
      const std::int32_t* const row = table_ + sequence * table_stride_;
      for (Index i = 0; i < ceil_div(length, page_size_); ++i) {
        if (row[i] < 0 || row[i] >= page_count_) {
          throw std::out_of_range("block_table names page " + to_string(row[i]) +
                                  ", but the cache has " + to_string(page_count_));
        }
      }
    }
  }

 private:
  bool rotates(bool anchored) const {
    return (anchored || type_ == Type::int8) && key_block(head_size_) > 1;
  }

  std::optional<Anchor> anchor_of(Index sequence, Index head) const {
    if (!scales_ || lengths_[sequence] == 0) return std::nullopt;
    const Slot key = slot(kKey, sequence, head, 0);
    if (!(*key.scale < 0)) return std::nullopt;
    return Anchor(key, slot(kValue, sequence, head, 0), head_size_);
  }

  template <class Element>
  void write_row(const float* values, Slot to) const {
    const Index size = head_size_;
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
    const Index size = head_size_;
    const auto difference = [&](Index i) { return read<Floats>(key + i) - anchor.key(i); };
    Ints peak = {};
    for (Index i = 0; i < size; i += kLanes) peak = max(peak, magnitude_bits(difference(i)));
    const bool is_near = bit_cast<float>(max_lanes(peak)) < peak_of(key, size);
    for (Index i = 0; is_near && i < size; i += kLanes) write(key + i, difference(i));
    write_row<Int8>(key, to);
    if (is_near) *to.scale = -*to.scale;
  }

  QCOMPILE_INLINE Slot slot(Side side, Index sequence, Index head, Index token) const {
    return slot(side, sequence, head, token / page_size_, token % page_size_);
  }

  QCOMPILE_INLINE Slot slot(Side side, Index sequence, Index head, Index entry, Index place) const {
    const Index page = table_[sequence * table_stride_ + entry];
    const Index within = ((layer_ * 2 + side) * heads_ + head) * page_size_ + place;
    return {data_ + page * data_stride_ + within * token_size_,
            scales_ ? scales_ + page * scales_stride_ + within : nullptr};
  }

  Index layer_;
  Type type_;
  Index heads_;
  Index page_size_;
  Index head_size_;
  Index token_size_;
  char* data_;
  float* scales_;
  Index page_count_;
  Index data_stride_;
  Index scales_stride_;
  Index sequences_;
  Index table_stride_;
  const std::int32_t* table_;
  const std::int32_t* lengths_;
};

PagedSource source_of(const Pages& pages, const Frame& frame) { return {pages, frame}; }

void run_step(const Append& step, const Frame& frame) {
  const HeadReader keys(step.key, frame), values(step.value, frame);
  const PagedSource cache(step.pages, frame);
  const Index heads = cache.heads();
  cache.check(keys.tokens);
  Workspace workspace;
  float *const key = workspace.take<float>(keys.padded), *const value =
                                                             workspace.take<float>(values.padded);
  const auto append = [&](Range tokens) {
    with_element(cache.type(kKey), [&](auto element) {
      const Range tasks = frame.team.share(keys.sequences * heads * tokens.size());
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index token = tokens.begin + task % tokens.size(),
                    head = task / tokens.size() % heads, sequence = task / tokens.size() / heads;
        const Index past = cache.lengths()[sequence] - keys.tokens;
        keys(sequence, head, token, key);
        values(sequence, head, token, value);
        cache.write_token<decltype(element)>(sequence, head, past + token, key, value);
      }
    });
  };
  if (size_of(cache.type(kKey)) > 1 || keys.tokens == 1) return append({0, keys.tokens});
  // The first token may be an anchor, which the others read.
  append({0, 1});
  frame.team.wait();
  append({1, keys.tokens});
}

}  // namespace
}  // namespace qcompile
