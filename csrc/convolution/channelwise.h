// Depthwise convolution and pooling, in which each channel stays apart from the others.
#pragma once

#include "convolution/epilogue.h"
#include "convolution/patches.h"

namespace qcompile {
namespace {

// Four running results hide the latency of the operation that updates them.
constexpr int kChannelVectors = 4;
constexpr Index kChannelTile = kChannelVectors * kLanes;
using Channels = Batch<kChannelVectors>;

// The taps of one token that fall on the input.
class TapList {
 public:
  TapList(const PatchReader& patches, Workspace& workspace)
      : patches_(patches), taps_(workspace.take<Tap>(patches.taps())) {}

  void find(Index token) {
    Tap* next = taps_;
    patches_.for_each_tap(token, [&](Index number, Row pixel) { *next++ = {number, pixel}; });
    count_ = next - taps_;
  }

  Index size() const { return count_; }

  // Folds a tile of each tap's channels into `start`, by `fold(so_far, value, tap, vector)`.
  template <class Fold>
  QCOMPILE_INLINE Channels fold(Index channel, float start, Fold fold) const {
    Channels result = Channels::of([&](int) { return splat(start); });
    const auto run = [&](auto load) {
      for (const Tap* tap = taps_; tap != taps_ + count_; ++tap) {
        result = Channels::of([&](int v) {
          return fold(result[v], load(tap->pixel, channel + v * kLanes), tap->number, v);
        });
      }
    };
    if (count_ > 0 && taps_->pixel.is_plain(channel + kChannelTile)) {
      run([](const Row& pixel, Index i) { return Float32::load(pixel.data + 4 * i); });
    } else {
      run([](const Row& pixel, Index i) { return pixel.at(i); });
    }
    return result;
  }

 private:
  struct Tap {
    Index number;
    Row pixel;
  };

  const PatchReader& patches_;
  Tap* const taps_;
  Index count_ = 0;
};

// From [channel, tap] to [tile, tap, channel].
const float* tile_depthwise_weight(View weight, const Frame& frame, Workspace& workspace) {
  const Index channels = frame[weight].shape[0], taps = frame[weight].shape[1];
  float* const tiles = workspace.take<float>(round_up(channels, kChannelTile) * taps);
  float* const row = workspace.take<float>(round_up(taps, kLanes));
  std::fill_n(tiles, round_up(channels, kChannelTile) * taps, 0.f);
  for (Index channel = 0; channel < channels; ++channel) {
    frame.row(weight, channel).copy_to(row, round_up(taps, kLanes));
    float* const first = tiles + (channel - channel % kChannelTile) * taps + channel % kChannelTile;
    for (Index tap = 0; tap < taps; ++tap) first[tap * kChannelTile] = row[tap];
  }
  return tiles;
}

void run_depthwise(const FloatConvolution& step, const Frame& frame) {
  const Branch& branch = step.branch;
  const Range tokens = frame.team.share(frame[branch.output].shape[0]);
  if (tokens.size() == 0) return;
  Workspace workspace;
  const PatchReader patches(step.patches, step.input, frame);
  TapList taps(patches, workspace);
  const float* const weights = tile_depthwise_weight(branch.product.weight, frame, workspace);
  const Index tiles = ceil_div(branch.outputs, kChannelTile);
  auto* const epilogues = workspace.take<Epilogue<kChannelVectors>>(tiles);
  for (Index tile = 0; tile < tiles; ++tile) {
    const Range channels{tile * kChannelTile, std::min((tile + 1) * kChannelTile, branch.outputs)};
    new (epilogues + tile) Epilogue<kChannelVectors>(branch, channels, frame);
  }
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    taps.find(token);
    for (Index tile = 0; tile < tiles; ++tile) {
      const float* const own = weights + tile * patches.taps() * kChannelTile;
      const auto add = [own](Floats sum, Floats x, Index tap, int v) {
        return fma(x, read<Floats>(own + tap * kChannelTile + v * kLanes), sum);
      };
      epilogues[tile].store(token, taps.fold(tile * kChannelTile, 0, add));
    }
  }
}

void run_step(const Pooling& step, const Frame& frame) {
  Workspace workspace;
  const PatchReader patches(step.patches, step.input, frame);
  TapList taps(patches, workspace);
  const auto add = [](Floats sum, Floats x, Index, int) { return sum + x; };
  // A NaN stays, as in torch.
  const auto raise = [](Floats peak, Floats x, Index, int) { return x != x ? x : max(x, peak); };
  const Range tokens = frame.team.share(frame[step.output].shape[0]);
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    taps.find(token);
    const Row output = frame.row(step.output, token);
    const float count = step.pool == Pooled::mean ? taps.size() : patches.taps();
    for (Index channel = 0; channel < output.size; channel += kChannelTile) {
      const bool is_max = step.pool == Pooled::max;
      const Channels y =
          is_max ? taps.fold(channel, -kInfinity, raise) : taps.fold(channel, 0, add);
#pragma GCC unroll 8
      for (int v = 0; v < kChannelVectors; ++v)
        output.set(channel + v * kLanes, is_max ? y[v] : y[v] / count);
    }
  }
}

}  // namespace
}  // namespace qcompile
