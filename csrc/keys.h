// Where attention's keys and values come from: tensors, or the pages of a cache.
//
// Both sources read a run of up to 16 tokens of one head, starting at a multiple of 16, into 16
// rows of floats that are padded with zeros.
#pragma once

#include "heads.h"
#include "quantize.h"
#include "tile.h"

namespace qcompile {
namespace {

enum Side { kKey, kValue };

class DenseSource {
 public:
  static constexpr bool kNarrow = false;

  DenseSource(const DenseKeys& keys, const Frame& frame)
      : readers_{{keys.key, frame}, {keys.value, frame}} {}

  Index heads() const { return readers_[kKey].count; }
  Index size(Side side) const { return readers_[side].size; }
  bool rotated() const { return false; }

  void read_run(Side side, Index sequence, Index head, Range tokens, float* rows) const {
    const HeadReader reader = readers_[side];
    for (Index t = 0; t < tokens.size(); ++t)
      reader(sequence, head, tokens.begin + t, rows + t * reader.padded);
    std::fill(rows + tokens.size() * reader.padded, rows + kPanelWidth * reader.padded, 0.f);
  }

  void prefetch_run(Side, Index, Index, Index) const {}

 private:
  HeadReader readers_[2];
};

// 8-bit pages have a scale per token and head. Keys in int8 are stored rotated and divided by the
// block's size, so rotating either them or the query gives the true product.
template <class Element>
class PagedSource {
 public:
  static constexpr bool kNarrow = Element::kSize == 1;

  PagedSource(const Pages& pages, const Frame& frame)
      : pages_(pages),
        data_(frame.address(pages.data)),
        scales_(kNarrow ? frame.address<float>(pages.scales) : nullptr),
        table_stride_(frame.number(pages.table_stride)),
        table_(frame.address<std::int32_t>(pages.table) + frame.first_sequence() * table_stride_) {}

  Index heads() const { return pages_.heads; }
  Index size(Side) const { return pages_.head_size; }
  bool rotated() const { return std::is_same_v<Element, Int8> && pages_.head_size % 16 == 0; }

  void read_run(Side side, Index sequence, Index head, Range tokens, float* rows) const {
    const Index size = pages_.head_size, padded = round_up(size, 16),
                first = slot(side, sequence, head, tokens.begin);
    const char* from = data_ + first * size * Element::kSize;
    for (Index t = 0; t < tokens.size(); ++t, from += size * Element::kSize) {
      const float scale = kNarrow ? scales_[first + t] : 1.f;
      for (Index i = 0; i < padded; i += kLanes) {
        write(rows + t * padded + i, load<Element>(from + i * Element::kSize, size - i) * scale);
      }
    }
    std::fill(rows + tokens.size() * padded, rows + kPanelWidth * padded, 0.f);
  }

  void prefetch_run(Side side, Index sequence, Index head, Index token) const {
    const Index first = slot(side, sequence, head, token),
                bytes = pages_.head_size * Element::kSize;
    for (Index i = 0; i < kPanelWidth * bytes; i += kLine)
      __builtin_prefetch(data_ + first * bytes + i, 0, 2);
    if (kNarrow) __builtin_prefetch(scales_ + first, 0, 2);
  }

  // Overwrites `values`, which are padded with zeros.
  void write_token(Side side, Index sequence, Index head, Index token, float* values) const {
    const Index size = pages_.head_size, at = slot(side, sequence, head, token);
    float inverse = 1.f;
    if constexpr (kNarrow) {
      const bool turn = side == kKey && rotated();
      if (turn) rotate(values, values, size);
      Ints peak = {};
      for (Index i = 0; i < size; i += kLanes)
        peak = max(peak, magnitude_bits(read<Floats>(values + i)));
      const float step = step_for(bit_cast<float>(max_lanes(peak)), Element::kLargest);
      inverse = 1.f / step;
      scales_[at] = turn ? step / rotation_block(size) : step;
    }
    for (Index i = 0; i < size; i += kLanes) {
      store<Element>(data_ + (at * size + i) * Element::kSize, size - i,
                     read<Floats>(values + i) * inverse);
    }
  }

 private:
  Index slot(Side side, Index sequence, Index head, Index token) const {
    const Index page = table_[sequence * table_stride_ + token / pages_.page_size];
    return (((page * pages_.layers + pages_.layer) * 2 + side) * pages_.heads + head) *
               pages_.page_size +
           token % pages_.page_size;
  }

  const Pages& pages_;
  char* data_;
  float* scales_;
  Index table_stride_;
  const std::int32_t* table_;
};

template <class Body>
void with_source(const DenseKeys& keys, const Frame& frame, Body body) {
  body(DenseSource(keys, frame));
}

template <class Body>
void with_source(const Pages& pages, const Frame& frame, Body body) {
  with_element(pages.type,
               [&](auto element) { body(PagedSource<decltype(element)>(pages, frame)); });
}

void run_step(const AppendStep& step, const Frame& frame) {
  const HeadReader readers[] = {{step.key, frame}, {step.value, frame}};
  const Index heads = step.pages.heads, past = frame.number(step.past);
  Workspace workspace;
  float* values = workspace.take<float>(readers[kKey].padded);
  with_source(step.pages, frame, [&](const auto& cache) {
    const Range tasks = frame.team.share(frame.tokens() * heads);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index token = task % frame.length, head = task / frame.length % heads,
                  sequence = task / frame.length / heads;
      for (const Side side : {kKey, kValue}) {
        readers[side](sequence, head, token, values);
        cache.write_token(side, sequence, head, past + token, values);
      }
    }
  });
}

}  // namespace
}  // namespace qcompile
