// Tensors as a source of attention's keys and values. pages.h has the other source.
//
// A run is up to 16 tokens of one head, starting at a multiple of 16. A source's `read_run` copies
// one into 16 rows of floats, padded with zeros. If it `has_runs`, `locate` says where they lie.
#pragma once

#include "attention/heads.h"
#include "attention/runs.h"

namespace qcompile {
namespace {

enum Side { kKey, kValue };

class DenseSource {
 public:
  DenseSource(const DenseKeys& keys, const Frame& frame)
      : readers_{{keys.key, frame}, {keys.value, frame}} {}

  Index heads() const { return readers_[kKey].count; }
  Index size(Side side) const { return readers_[side].size; }
  Type type(Side side) const { return readers_[side].rows().type; }
  const std::int32_t* lengths() const { return nullptr; }
  void check(Index) const {}
  bool rotated(Index, Index) const { return false; }

  bool has_runs(Index, Index) const {
    return std::all_of(readers_, readers_ + 2, [](const HeadReader& reader) {
      return !reader.has_rotary() && is_whole_slabs(reader.size);
    });
  }

  Runs locate(Side side, Index sequence, Index head, Range tokens) const {
    const HeadRows& rows = readers_[side].rows();
    return Runs::evenly(rows.row(sequence, head, tokens.begin, 0).data, rows.type,
                        rows.token_stride, tokens.size());
  }

  void read_run(Side side, Index sequence, Index head, Range tokens, float* rows) const {
    const HeadReader& reader = readers_[side];
    reader.read_tokens(sequence, head, tokens, rows, reader.padded);
    std::fill(rows + tokens.size() * reader.padded, rows + kPanelWidth * reader.padded, 0.f);
  }

  QCOMPILE_INLINE void prefetch(Index sequence, Index head, Range tokens) const {
    for (const HeadReader& reader : readers_) reader.prefetch(sequence, head, tokens);
  }

 private:
  HeadReader readers_[2];
};

DenseSource source_of(const DenseKeys& keys, const Frame& frame) { return {keys, frame}; }

}  // namespace
}  // namespace qcompile
