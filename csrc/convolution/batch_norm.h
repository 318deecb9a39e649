// Batch norm as a scale and a shift. They come from the model's own tensors on each call, so no
// constant depends on the statistics.
#pragma once

#include "runtime/frame.h"

namespace qcompile {
namespace {

struct Affine {
  Floats scale;
  Floats shift;

  // For one vector of channels, with statistics from elsewhere.
  static QCOMPILE_INLINE Affine of(const BatchNorm& norm, Index channel, Floats mean,
                                   Floats variance, const Frame& frame) {
    const Floats scale = part(norm.weight, channel, 1, frame) / sqrt(variance + norm.epsilon);
    return {scale, fma(-mean, scale, part(norm.bias, channel, 0, frame))};
  }

  static Affine of(const BatchNorm& norm, Index channel, const Frame& frame) {
    return of(norm, channel, part(norm.mean, channel, 0, frame),
              part(norm.variance, channel, 1, frame), frame);
  }

  QCOMPILE_INLINE Floats operator()(Floats x) const { return fma(x, scale, shift); }

 private:
  static QCOMPILE_INLINE Floats part(const std::optional<View>& vector, Index channel, float absent,
                                     const Frame& frame) {
    if (!vector) return splat(absent);
    // For the next tile.
    frame.vector(*vector).slice(channel + 64, 1).prefetch();
    return frame.vector(*vector).at(channel);
  }
};

// A branch's batch norm, if it has one, for `kVectors` vectors of channels.
template <int kVectors>
class TileNorm {
 public:
  QCOMPILE_INLINE TileNorm(const Branch& branch, Index first_channel, const Frame& frame)
      : is_present_(branch.batch_norm.has_value()) {
    for (int v = 0; is_present_ && v < kVectors; ++v)
      parts_[v] = Affine::of(*branch.batch_norm, first_channel + v * kLanes, frame);
  }

  QCOMPILE_INLINE Batch<kVectors> operator()(const Batch<kVectors>& x) const {
    return is_present_ ? Batch<kVectors>::of([&](int v) { return parts_[v](x[v]); }) : x;
  }

 private:
  bool is_present_;
  Affine parts_[kVectors];
};

}  // namespace
}  // namespace qcompile
