// One head's keys and values as right operands, packed a panel at a time when first needed.
#pragma once

#include "attention/job.h"
#include "attention/tile_softmax.h"

namespace qcompile {
namespace {

template <class ValueDot, class Source>
class PackedHead {
 public:
  PackedHead(const AttentionJob<Source>& job, Workspace& workspace)
      : keys(job.step, round_up(job.key_length, kPanelWidth), job.depth, workspace),
        values(job.key_length, job.width, workspace),
        job_(job),
        panels_(ceil_div(job.key_length, kPanelWidth)),
        states_(workspace.take<State>(panels_)),
        shared_(workspace.take<std::int32_t>(panels_ * kPanelWidth)),
        mean_(workspace.take<float>(job.depth)),
        staged_(workspace.take<float>(kPanelWidth * job.width)) {}

  KeyPanels keys;
  const ValuePanels<ValueDot> values;

  void select(Index unit) {
    if (std::exchange(unit_, unit) == unit) return;
    sequence_ = job_.sequence_of(unit);
    head_ = job_.head_of(unit);
    keys.clear();
    std::fill_n(states_, panels_, State::unread);
    is_centered_ = keys.rounds && find_mean();
  }

  // Takes the panel that starts at `key`.
  void pack(Index key) {
    if (states_[key / kPanelWidth] == State::packed) return;
    read_keys(key);
    states_[key / kPanelWidth] = State::packed;
    const Index depth = job_.depth;
    for (Index i = 0; is_centered_ && i < depth; i += kLanes) {
      const Floats mean = read<Floats>(mean_ + i);
      float* at = keys.row(key) + i;
#pragma GCC unroll 16
      for (int row = 0; row < kPanelWidth; ++row, at += depth) write(at, read<Floats>(at) - mean);
    }
    keys.pack(key);
    job_.source.read_run(kValue, sequence_, head_, job_.run_at(sequence_, key), staged_);
    values.set_run(key, staged_);
  }

 private:
  enum class State : char { unread, read, packed };

  void read_keys(Index key) {
    if (states_[key / kPanelWidth] != State::unread) return;
    states_[key / kPanelWidth] = State::read;
    job_.source.read_run(kKey, sequence_, head_, job_.run_at(sequence_, key), keys.row(key));
    if (!job_.source.rotated(sequence_, head_)) return;
    for (Index row = key; row < key + kPanelWidth; ++row)
      hadamard(keys.row(row), keys.row(row), job_.depth);
  }

  // Softmax ignores what all keys have in common, and rounding is finer without it. The mean is
  // over the keys that every query sees, so neither padding nor the future reaches a result.
  bool find_mean() {
    const Masking& masking = job_.step.masking;
    if (job_.step.soft_cap != 0 || job_.step.sinks) return false;
    if ((masking.keep || masking.window) && masking.fill > kMasked) return false;
    if (sequence_ != shared_sequence_ || !job_.mask.same_for_all_heads()) {
      shared_count_ = job_.mask.find_shared_keys(
          sequence_, {head_ * job_.group, (head_ + 1) * job_.group}, shared_);
      shared_sequence_ = sequence_;
    }
    if (shared_count_ == 0) return false;
    const Index depth = job_.depth;
    std::fill_n(mean_, depth, 0.f);
    for (Index key = 0, end = job_.mask.length(sequence_); key < end; key += kPanelWidth) {
      const std::int32_t* const shared = shared_ + key;
      if (std::none_of(shared, shared + kPanelWidth, [](std::int32_t is) { return is; })) continue;
      read_keys(key);
      for (Index i = 0; i < depth; i += kLanes) {
        const float* at = keys.row(key) + i;
        Floats sum = {};
#pragma GCC unroll 16
        for (int row = 0; row < kPanelWidth; ++row, at += depth)
          sum += Floats(read<Ints>(at) & shared[row]);
        write(mean_ + i, read<Floats>(mean_ + i) + sum);
      }
    }
    for (Index i = 0; i < depth; i += kLanes)
      write(mean_ + i, read<Floats>(mean_ + i) / float(shared_count_));
    return true;
  }

  const AttentionJob<Source>& job_;
  const Index panels_;
  State* const states_;
  std::int32_t* const shared_;
  float* const mean_;
  float* const staged_;
  Index unit_ = -1;
  Index sequence_ = 0;
  Index head_ = 0;
  Index shared_sequence_ = -1;
  Index shared_count_ = 0;
  bool is_centered_ = false;
};

}  // namespace
}  // namespace qcompile
