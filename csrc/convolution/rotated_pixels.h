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
        places_(power_of_two_from(patches.reach())),
        // The one place after the ring holds the padding's zeros.
        values_(workspace.take<float>((places_ + 1) * channels_)),
        entries_(workspace.take<Entry>(places_)),
        taps_(workspace.take<const float*>(patches.taps())) {
    std::fill_n(entries_, places_, Entry{});
    std::fill_n(values_ + places_ * channels_, channels_, 0.f);
  }

  // Moves on to a token's patch, and gives the spread of its rotated values.
  QCOMPILE_INLINE Spread select(Index token) const {
    std::fill_n(taps_, patches_.taps(), values_ + places_ * channels_);
    std::int32_t peak = 0;
    float squares = 0;
    patches_.for_each_tap(token, [&](Index tap, Row pixel, Index number) {
      const Index place = number & (places_ - 1);
      if (entries_[place].pixel != pixel.data) load(pixel, place);
      // As integers, so that a NaN stays.
      peak = std::max(peak, bit_cast<std::int32_t>(entries_[place].spread.peak));
      squares += entries_[place].spread.mean_square;
      taps_[tap] = values_ + place * channels_;
    });
    return {bit_cast<float>(peak), squares / patches_.taps()};
  }

  // Calls `body(values, first, count)` for each run of that patch.
  template <class Body>
  QCOMPILE_INLINE void for_each_run(Body body) const {
    const Index channels = channels_;
    const float* const* const taps = taps_;
    for (Index tap = 0, end = patches_.taps(); tap < end; ++tap)
      body(taps[tap], tap * channels, channels);
  }

 private:
  // A longer ring would leave the cache.
  static constexpr Index kMostFloats = 1 << 19;

  struct Entry {
    const char* pixel;
    Spread spread;
  };

  static Index power_of_two_from(Index least) {
    Index power = 1;
    while (power < least) power *= 2;
    return power;
  }

  __attribute__((noinline)) void load(Row pixel, Index place) const {
    float* const values = values_ + place * channels_;
    pixel.copy_to(values, channels_);
    entries_[place] = {pixel.data, rotate(values, values, channels_).spread(channels_)};
  }

  const PatchReader patches_;
  const Index channels_;
  const Index places_;
  float* const values_;
  Entry* const entries_;
  const float** const taps_;
};

}  // namespace
}  // namespace qcompile
