// What follows the sums of a float convolution: bias, batch norm, activation and residual.
#pragma once

#include "convolution/batch_norm.h"

namespace qcompile {
namespace {

// For up to `kVectors` vectors of channels.
template <int kVectors>
class Epilogue {
 public:
  using Values = Batch<kVectors>;

  Epilogue(const Branch& branch, Range channels, const Frame& frame)
      : activation_(branch.activation),
        has_residual_(branch.residual.has_value()),
        rectified_(branch.rectified),
        output_(branch.output, channels, frame),
        residual_(branch.residual.value_or(branch.output), channels, frame),
        bias_(Values::of([&](int v) {
          const auto& bias = branch.product.bias;
          return bias ? frame.vector(*bias).at(channels.begin + v * kLanes) : Floats{};
        })),
        normalize_(branch, channels.begin, frame) {}

  QCOMPILE_INLINE void store(Index token, const Values& sums) const {
    const Row output = output_[token], residual = residual_[token];
    Values y = normalize_(Values::of([&](int v) { return sums[v] + bias_[v]; }));
    y = activate<true>(activation_, y);
    if (has_residual_) y = Values::of([&](int v) { return y[v] + residual.at(v * kLanes); });
    if (rectified_) y = activate(Activation::relu, y);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) output.set(v * kLanes, y[v]);
  }

 private:
  struct Columns {
    Columns(View matrix, Range channels, const Frame& frame)
        : first(frame.row(matrix, 0).slice(channels.begin, channels.size())),
          stride(frame[matrix].strides[0]) {}

    QCOMPILE_INLINE Row operator[](Index token) const {
      return {first.data + token * stride, first.type, first.size};
    }

    Row first;
    Index stride;
  };

  Activation activation_;
  bool has_residual_;
  bool rectified_;
  Columns output_;
  Columns residual_;
  Values bias_;
  TileNorm<kVectors> normalize_;
};

}  // namespace
}  // namespace qcompile
