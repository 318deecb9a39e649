// Reading one head of one token, with its rotary embedding.
#pragma once

#include "runtime/frame.h"

namespace qcompile {
namespace {

class HeadReader {
 public:
  HeadReader(const Heads& heads, const Frame& frame)
      : sequences(frame[heads.tensor].shape[0]),
        count(frame[heads.tensor].shape[1]),
        tokens(frame[heads.tensor].shape[2]),
        size(frame[heads.tensor].shape[3]),
        padded(round_up(size, 16)),
        rows_(frame.heads(heads.tensor)),
        interleaved_(heads.interleaved) {
    if (heads.cos) {
      half_ = frame[*heads.cos].shape[3] / 2;
      cos_ = frame.heads(*heads.cos);
      sin_ = frame.heads(*heads.sin);
    }
  }

  const Index sequences;
  const Index count;
  const Index tokens;
  const Index size;
  const Index padded;

  const HeadRows& rows() const { return rows_; }
  bool has_rotary() const { return half_ > 0; }

  // Fills `padded` floats for each token, `stride` floats apart.
  QCOMPILE_INLINE void read_tokens(Index sequence, Index head, Range tokens, float* to,
                                   Index stride) const {
    const Row first = rows_.row(sequence, head, tokens.begin, size);
    if (has_rotary() || !first.is_plain(padded)) {
      for (Index token = tokens.begin; token < tokens.end; ++token, to += stride)
        read_token(sequence, head, token, to);
      return;
    }
    const Index count = tokens.size(), from_stride = rows_.token_stride;
    for (Index i = 0, end = padded; i < end; i += kLanes) {
#pragma GCC unroll 4
      for (Index t = 0; t < count; ++t)
        write(to + t * stride + i, read<Floats>(first.data + t * from_stride + 4 * i));
    }
  }

  // Heads are read one after the other, each in short runs that the CPU does not foresee.
  QCOMPILE_INLINE void prefetch(Index sequence, Index head, Range tokens) const {
    const char* const first = rows_.row(sequence, head, tokens.begin, size).data;
    for (Index i = 0, end = size * size_of(rows_.type); i < end; i += kCacheLine) {
      for (Index t = 0; t < tokens.size(); ++t)
        __builtin_prefetch(first + t * rows_.token_stride + i, 0, 2);
    }
  }

  // Fills `padded` floats.
  QCOMPILE_INLINE void operator()(Index sequence, Index head, Index token, float* to) const {
    prefetch(sequence, head + 1, {token, token + 1});
    read_token(sequence, head, token, to);
  }

 private:
  QCOMPILE_INLINE void read_token(Index sequence, Index head, Index token, float* to) const {
    const Row row = rows_.row(sequence, head, token, size);
    row.copy_to(to, padded);
    if (!has_rotary()) return;
    const Row cos = cos_.row(sequence, head, token, 2 * half_),
              sin = sin_.row(sequence, head, token, 2 * half_);
    interleaved_ ? rotate_neighbours(cos, sin, to) : rotate_halves(row, cos, sin, to);
  }

  void rotate_neighbours(Row cos, Row sin, float* values) const {
    const Row row = Row::of(values, cos.size);
    for (Index i = 0; i < row.size; i += kLanes) {
      const Floats x = row.at(i), partners = swap_lanes<1>(x, EachLane{});
      row.set(i, x * cos.at(i) + ((lane_numbers() & 1) != 0 ? partners : -partners) * sin.at(i));
    }
  }

  void rotate_halves(Row row, Row cos, Row sin, float* to) const {
    const Index half = half_;
    const auto halves = [half](Row whole) {
      return std::pair{whole.slice(0, half), whole.slice(half, half)};
    };
    const auto [low, high] = halves(row);
    const auto [cos_low, cos_high] = halves(cos);
    const auto [sin_low, sin_high] = halves(sin);
    for (Index i = 0; i < half; i += kLanes) {
      const Floats a = low.at(i), b = high.at(i);
      Row::of(to, half).set(i, a * cos_low.at(i) - b * sin_low.at(i));
      Row::of(to + half, half).set(i, b * cos_high.at(i) + a * sin_high.at(i));
    }
  }

  HeadRows rows_;
  bool interleaved_;
  Index half_ = 0;
  HeadRows cos_ = {};
  HeadRows sin_ = {};
};

void run_step(const Rotary& step, const Frame& frame) {
  const HeadReader input(step.input, frame);
  const HeadRows output = frame.heads(step.output);
  Workspace workspace;
  float* values = workspace.take<float>(input.padded);
  const Range tasks = frame.team.share(input.sequences * input.tokens);
  for (Index task = tasks.begin; task < tasks.end; ++task) {
    for (Index head = 0; head < input.count; ++head) {
      input(task / input.tokens, head, task % input.tokens, values);
      output.row(task / input.tokens, head, task % input.tokens, input.size).copy_from(values);
    }
  }
}

}  // namespace
}  // namespace qcompile
