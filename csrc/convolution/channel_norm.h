// Batch norm and group norm on [sequence, pixel, channel], with the activation that follows.
#pragma once

#include "convolution/batch_norm.h"

namespace qcompile {
namespace {

// Threads take chunks of a sequence's pixels. A fixed size keeps the order of every sum the same,
// whatever the batch and the thread count.
class ChannelNormalizer {
 public:
  ChannelNormalizer(const ChannelNorm& step, const Frame& frame)
      : step_(step),
        frame_(frame),
        pixels_(frame[step.input].shape[1]),
        channels_(frame[step.input].shape[2]),
        padded_(round_up(channels_, kLanes)),
        chunks_(ceil_div(pixels_, kChunk)),
        statistics_(workspace_.take<float>(2 * padded_)),
        affine_(workspace_.take<Affine>(padded_ / kLanes)) {}

  void run() {
    const Team& team = frame_.team;
    const Index count = frame_[step_.input].shape[0] * chunks_;
    const Range tasks = team.share(count);
    if (step_.groups > 0) {
      moments_ = team.broadcast(workspace_.take<float>(team.index == 0 ? count * 2 * padded_ : 0));
      for (Index task = tasks.begin; task < tasks.end; ++task) measure(task);
      team.wait();
    }
    // What was measured last is still in the cache.
    for (Index task = tasks.end - 1; task >= tasks.begin; --task) {
      if (task == tasks.end - 1 || (step_.groups > 0 && task % chunks_ == chunks_ - 1))
        find_affine(task / chunks_);
      normalize(task);
    }
    // The moments lie in the first thread's workspace.
    if (step_.groups > 0) team.wait();
  }

 private:
  static constexpr Index kChunk = 128;

  // The same channels of several pixels. Few channels would not fill a batch.
  using Pixels = Batch<kBatchVectors>;

  Range pixels_of(Index task) const {
    return {task % chunks_ * kChunk, std::min((task % chunks_ + 1) * kChunk, pixels_)};
  }

  // Gives `body` a function from a view and a place in the batch to that pixel, and the batch's
  // size. The last pixel stands in for those that a batch lacks.
  template <class Body>
  QCOMPILE_INLINE void for_each_batch(Index task, Body body) const {
    const Range pixels = pixels_of(task);
    const Index sequence = task / chunks_, channels = channels_;
    for (Index first = pixels.begin; first < pixels.end; first += kBatchVectors) {
      const Index count = std::min<Index>(kBatchVectors, pixels.end - first);
      body(
          [=](const HeadRows& rows, int i) {
            return rows.row(sequence, first + std::min<Index>(i, count - 1), 0, channels);
          },
          count);
    }
  }

  // Each channel's mean and squared deviations. Taking the first pixel off the others keeps a
  // large mean from cancelling.
  QCOMPILE_FLATTEN __attribute__((noinline)) void measure(Index task) const {
    const Range pixels = pixels_of(task);
    const Index padded = padded_;
    float *const sums = moments_ + task * 2 * padded, *const squares = sums + padded;
    float* const origin = statistics_;
    const HeadRows input = frame_.heads(step_.input);
    input.row(task / chunks_, pixels.begin, 0, channels_).copy_to(origin, padded);
    std::fill_n(sums, 2 * padded, 0.f);
    for_each_batch(task, [&](auto pixel, Index count) {
      for (Index i = 0; i < padded; i += kLanes) {
        Floats sum = {}, square = {};
#pragma GCC unroll 8
        for (int p = 0; p < kBatchVectors; ++p) {
          const Floats x = p < count ? pixel(input, p).at(i) - read<Floats>(origin + i) : Floats{};
          sum += x;
          square = fma(x, x, square);
        }
        write(sums + i, read<Floats>(sums + i) + sum);
        write(squares + i, read<Floats>(squares + i) + square);
      }
    });
    for (Index i = 0; i < padded; ++i) {
      const float mean = sums[i] / pixels.size();
      squares[i] -= sums[i] * mean;
      sums[i] = origin[i] + mean;
    }
  }

  // Gives each channel its group's mean and variance.
  void combine(Index sequence, float* means, float* variances) const {
    const Index width = channels_ / step_.groups;
    std::fill_n(statistics_, 2 * padded_, 0.f);
    for (Index first = 0; first < channels_; first += width) {
      const auto average = [&](auto term) {
        double sum = 0;
        for (Index task = sequence * chunks_; task < (sequence + 1) * chunks_; ++task) {
          const float* const moments = moments_ + task * 2 * padded_ + first;
          const double count = pixels_of(task).size();
          for (Index i = 0; i < width; ++i) sum += term(count, moments[i], moments[padded_ + i]);
        }
        return sum / (pixels_ * width);
      };
      const double mean = average([](double count, double own, double) { return count * own; });
      const double variance = average([mean](double count, double own, double squares) {
        return squares + count * (own - mean) * (own - mean);
      });
      std::fill_n(means + first, width, mean);
      std::fill_n(variances + first, width, std::max(variance, 0.));
    }
  }

  void find_affine(Index sequence) const {
    float *const means = statistics_, *const variances = means + padded_;
    if (step_.groups > 0) combine(sequence, means, variances);
    for (Index i = 0; i < padded_; i += kLanes) {
      affine_[i / kLanes] = step_.groups > 0 ? Affine::of(step_.norm, i, read<Floats>(means + i),
                                                          read<Floats>(variances + i), frame_)
                                             : Affine::of(step_.norm, i, frame_);
    }
  }

  QCOMPILE_FLATTEN __attribute__((noinline)) void normalize(Index task) const {
    const HeadRows input = frame_.heads(step_.input), output = frame_.heads(step_.output);
    const Activation activation = step_.activation;
    for_each_batch(task, [&, padded = padded_](auto pixel, Index) {
      for (Index i = 0; i < padded; i += kLanes) {
        const Affine affine = affine_[i / kLanes];
        const auto x = Pixels::of([&](int p) { return affine(pixel(input, p).at(i)); });
        activate<true>(activation, x).for_each([&](int p, Floats y) {
          pixel(output, p).set(i, y);
        });
      }
    });
  }

  Workspace workspace_;
  const ChannelNorm& step_;
  const Frame& frame_;
  const Index pixels_;
  const Index channels_;
  const Index padded_;
  const Index chunks_;
  float* const statistics_;
  Affine* const affine_;
  float* moments_ = nullptr;
};

void run_step(const ChannelNorm& step, const Frame& frame) { ChannelNormalizer(step, frame).run(); }

}  // namespace
}  // namespace qcompile
