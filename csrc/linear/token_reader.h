// The tokens of a linear step as rows of floats, after its norm.
#pragma once

#include "convolution/patches.h"
#include "linear/int8_panels.h"
#include "rows/norm.h"

namespace qcompile {
namespace {

class TokenReader {
 public:
  // Reads up to `batch` tokens at a time.
  TokenReader(const Linear& step, const Frame& frame, Index batch, Workspace& workspace)
      : step_(step),
        frame_(frame),
        depth_(weight_depth(step.inputs)),
        // A patch may write one vector too many.
        buffers_(workspace.take<float>(batch * depth_ + kLanes)) {
    if (step.norm) normalize_.emplace(*step.norm, step.inputs, frame, workspace);
    if (step.patches) patches.emplace(*step.patches, step.input, frame);
  }

  std::optional<PatchReader> patches;

  // Takes rows of the step's matrices. Gives each as floats, padded to the weights' depth.
  void read(const Index* rows, Index count, bool store_normed, const float** values) const {
    for (Index t = 0; t < count; ++t) values[t] = read_row(rows[t], buffers_ + t * depth_);
    if (!normalize_) return;
    float* normed[kMostBatchRows];
    for (Index t = 0; t < count; ++t) {
      const Row stored = store_normed ? frame_.row(*step_.normed, rows[t]) : Row{};
      normed[t] =
          stored.is_plain(depth_) ? reinterpret_cast<float*>(stored.data) : buffers_ + t * depth_;
    }
    (*normalize_)(values, normed, count);
    std::copy_n(normed, count, values);
    for (Index t = 0; store_normed && t < count; ++t) {
      if (normed[t] == buffers_ + t * depth_)
        frame_.row(*step_.normed, rows[t]).copy_from(normed[t]);
    }
  }

  // Starts to fetch the place of a later row's norm, and gives the row to fetch, if any.
  QCOMPILE_INLINE Row approach(Index row, bool store_normed) const {
    if (patches) return patches->last_pixel(row);
    if (store_normed) frame_.row(*step_.normed, row).prefetch();
    return frame_.row(step_.input, row);
  }

 private:
  QCOMPILE_INLINE const float* read_row(Index row, float* buffer) const {
    if (patches) return patches->read(row, {0, patches->channels()}, depth_, buffer);
    const Row input = frame_.row(step_.input, row);
    if (input.is_plain(depth_)) return reinterpret_cast<const float*>(input.data);
    input.copy_to(buffer, depth_);
    return buffer;
  }

  const Linear& step_;
  const Frame& frame_;
  const Index depth_;
  float* const buffers_;
  std::optional<Normalizer> normalize_;
};

}  // namespace
}  // namespace qcompile
