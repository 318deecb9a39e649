// Reading one head of one token, with its rotary embedding.
#pragma once

#include "runtime/frame.h"

namespace qcompile {
namespace {

class HeadReader {
 public:
  HeadReader(const Heads& heads, const Frame& frame)
      : count(heads.count),
        size(heads.size),
        padded(round_up(heads.size, 16)),
        rows_(std::visit([&](const auto& source) { return frame.heads(source); }, heads.source)) {
    if (heads.rotary) {
      half_ = heads.rotary->size / 2;
      cos_ = frame.heads(heads.rotary->cos);
      sin_ = frame.heads(heads.rotary->sin);
    }
  }

  const Index count;
  const Index size;
  const Index padded;

  const HeadRows& rows() const { return rows_; }
  bool turns() const { return half_ > 0; }

  // Fills `padded` floats.
  QCOMPILE_INLINE void operator()(Index sequence, Index head, Index token, float* to) const {
    const Row row = rows_.row(sequence, head, token, size);
    // Heads are read one after the other, each in short runs that the CPU does not foresee.
    rows_.row(sequence, head + 1, token, size).prefetch();
    row.copy_to(to, padded);
    if (turns())
      turn(row, cos_.row(sequence, head, token, 0), sin_.row(sequence, head, token, 0), to);
  }

 private:
  void turn(Row row, Row cos, Row sin, float* to) const {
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
  Index half_ = 0;
  HeadRows cos_ = {};
  HeadRows sin_ = {};
};

void run_step(const RotaryStep& step, const Frame& frame) {
  const HeadReader input(step.input, frame);
  Workspace workspace;
  float* values = workspace.take<float>(input.padded);
  const Range tokens = frame.team.share(frame.tokens());
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    for (Index head = 0; head < input.count; ++head) {
      input(token / frame.length, head, token % frame.length, values);
      frame.row(step.output, token).slice(head * input.size, input.size).copy_from(values);
    }
  }
}

}  // namespace
}  // namespace qcompile
