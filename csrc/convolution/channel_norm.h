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
        padded_(round_up(channels_, kVectors * kLanes)),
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
  static constexpr int kVectors = 4;

  Range pixels_of(Index task) const {
    return {task % chunks_ * kChunk, std::min((task % chunks_ + 1) * kChunk, pixels_)};
  }

  QCOMPILE_INLINE Row pixel(View view, Index task, Index index) const {
    return frame_.heads(view).row(task / chunks_, index, 0, channels_);
  }

  // Each channel's mean and squared deviations. Taking the first pixel off the others keeps a
  // large mean from cancelling.
  void measure(Index task) const {
    const Range pixels = pixels_of(task);
    const Index padded = padded_;
    float *const sums = moments_ + task * 2 * padded, *const squares = sums + padded;
    float* const origin = statistics_;
    pixel(step_.input, task, pixels.begin).copy_to(origin, padded);
    std::fill_n(sums, 2 * padded, 0.f);
    for (Index index = pixels.begin + 1; index < pixels.end; ++index) {
      const Row input = pixel(step_.input, task, index);
      for (Index i = 0; i < input.size; i += kLanes) {
        const Floats x = input.at(i) - read<Floats>(origin + i);
        write(sums + i, read<Floats>(sums + i) + x);
        write(squares + i, fma(x, x, read<Floats>(squares + i)));
      }
    }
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

  void normalize(Index task) const {
    const Range pixels = pixels_of(task);
    const Activation activation = step_.activation;
    for (Index index = pixels.begin; index < pixels.end; ++index) {
      const Row input = pixel(step_.input, task, index), output = pixel(step_.output, task, index);
      const Affine* affine = affine_;
      for (Index i = 0; i < input.size; i += kVectors * kLanes, affine += kVectors) {
        const auto x =
            Batch<kVectors>::of([&](int v) { return affine[v](input.at(i + v * kLanes)); });
        const auto y = activate<true>(activation, x);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) output.set(i + v * kLanes, y[v]);
      }
    }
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
