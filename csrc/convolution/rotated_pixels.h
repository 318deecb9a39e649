// Patches overlap. Where each block of a patch's rotation lies within one pixel, a pixel is rotated
// once for all the patches that read it. Only the rounding, whose step is a patch's own, remains.
#pragma once

#include "convolution/patches.h"
#include "simd/quantize.h"

namespace qcompile {
namespace {

// A ring of the latest pixels, long enough that those of one patch never share a place.
class RotatedPixels {
 public:
  static bool suits(const PatchReader& patches) {
    const Index channels = patches.channels(), block = rotation_block(channels);
    return patches.overlap() && block >= 32 && block == rotation_block(patches.taps() * channels) &&
           patches.reach() <= kMostFloats / channels;
  }

  RotatedPixels(const PatchReader& patches, Workspace& workspace)
      : patches_(patches),
        channels_(patches.channels()),
        places_(power_of_two_from(patches.reach() + 2 * kLanes)),
        // The one place after the ring holds the padding's zeros.
        values_(workspace.take<float>((places_ + 1) * channels_)),
        batches_(workspace.take<Loaded>(places_ / kLanes)),
        taps_(workspace.take<const float*>(patches.taps())) {
    for (Index i = 0; i < places_ / kLanes; ++i) batches_[i].number = -1;
    std::fill_n(values_ + places_ * channels_, channels_, 0.f);
  }

  // Moves on to a token's patch, and gives the spread of its rotated values.
  QCOMPILE_INLINE Spread select(Index token) const {
    const Index last = places_ - 1, channels = channels_;
    const float *const values = values_, **const taps = taps_;
    Loaded* const batches = batches_;
    std::fill_n(taps, patches_.taps(), values + places_ * channels);
    std::int32_t peak = 0;
    float squares = 0;
    patches_.for_each_tap(token, [&](Index tap, Row, std::size_t pixel) {
      const std::size_t place = pixel & last;
      const Loaded& batch = batches[place / kLanes];
      if (batch.number != Index(pixel / kLanes)) load(pixel / kLanes);
      // As integers, so that a NaN stays.
      peak = std::max(peak, batch.peaks[place % kLanes]);
      squares += batch.mean_squares[place % kLanes];
      taps[tap] = values + place * channels;
    });
    return {bit_cast<float>(peak), squares / patches_.taps()};
  }

  // Calls `body(values, first, count)` for each run of that patch.
  template <class Body>
  QCOMPILE_INLINE void for_each_run(Body body) const {
    const Index channels = channels_, count = patches_.taps();
    const float* const* const taps = taps_;
    for (Index first = 0, end = 1; first < count; first = end++) {
      while (end < count && taps[end] == taps[end - 1] + channels) ++end;
      body(taps[first], first * channels, (end - first) * channels);
    }
  }

 private:
  // A longer ring would leave the cache.
  static constexpr Index kMostFloats = 1 << 19;

  // Pixels are rotated kLanes at a time.
  struct Loaded {
    Index number;
    std::int32_t peaks[kLanes];
    float mean_squares[kLanes];
  };

  static Index power_of_two_from(Index least) {
    Index power = 1;
    while (power < least) power *= 2;
    return power;
  }

  __attribute__((noinline)) void load(Index number) const {
    const Index place = number * kLanes & (places_ - 1);
    float* const values = values_ + place * channels_;
    patches_.read_pixels(number * kLanes, kLanes, values);
    const Spreads spreads = rotate_rows(values, values, channels_);
    Loaded& batch = batches_[place / kLanes];
    batch.number = number;
    write(batch.peaks, magnitude_bits(spreads.peak));
    write(batch.mean_squares, spreads.mean_square);
  }

  const PatchReader patches_;
  const Index channels_;
  const Index places_;
  float* const values_;
  Loaded* const batches_;
  const float** const taps_;
};

}  // namespace
}  // namespace qcompile
