// Depthwise convolution and pooling, in which each channel stays apart from the others.
#pragma once

#include "convolution/epilogue.h"
#include "convolution/patches.h"
#include "rows/strips.h"

namespace qcompile {
namespace {

// The taps of one token that fall on the input, read `kVectors` vectors of channels at a time.
template <int kVectors>
class TapList {
 public:
  static constexpr Index kTile = kVectors * kLanes;
  using Values = Batch<kVectors>;

  TapList(const PatchReader& patches, Index channels, Workspace& workspace)
      : patches_(patches), channels_(channels), taps_(workspace.take<Tap>(patches.taps())) {}

  Index tiles() const { return ceil_div(channels_, kTile); }

  // The last tile overlaps the one before, which is much cheaper than partial vectors.
  Range channels(Index tile) const {
    const Index end = std::min((tile + 1) * kTile, channels_);
    return {std::max<Index>(end - kTile, 0), end};
  }

  void find(Index token) {
    Tap* next = taps_;
    patches_.for_each_tap(token,
                          [&](Index number, Row pixel, Index) { *next++ = {number, pixel}; });
    count_ = next - taps_;
  }

  Index size() const { return count_; }

  // Folds a tile of each tap into `start`, by `fold(so_far, value, tap, vector)`.
  template <class Fold>
  QCOMPILE_INLINE Values fold(Index tile, float start, Fold fold) const {
    const Index first = channels(tile).begin;
    Values result = Values::of([&](int) { return splat(start); });
    const auto run = [&](auto load) {
      for (const Tap* tap = taps_; tap != taps_ + count_; ++tap) {
        result = Values::of([&](int v) {
          return fold(result[v], load(tap->pixel, first + v * kLanes), tap->number, v);
        });
      }
    };
    if (count_ > 0 && taps_->pixel.is_plain(kTile)) {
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
  const Index channels_;
  Tap* const taps_;
  Index count_ = 0;
};

// Calls `body(taps, count of taps, workspace)`. Four running results hide the latency of the
// operation that updates them, if there are channels enough.
template <class Body>
void with_taps(const Patches& patches, View input, const Frame& frame, Body body) {
  Workspace workspace;
  const PatchReader reader(patches, input, frame);
  const Index channels = frame[input].shape[3];
  channels >= 4 * kLanes ? body(TapList<4>(reader, channels, workspace), reader.taps(), workspace)
                         : body(TapList<1>(reader, channels, workspace), reader.taps(), workspace);
}

template <int kVectors>
void convolve_depthwise(const Branch& branch, TapList<kVectors> taps, Index count,
                        Workspace& workspace, const Frame& frame) {
  constexpr Index kTile = TapList<kVectors>::kTile;
  const Range tokens = frame.team.share(frame[branch.output].shape[0]);
  if (tokens.size() == 0) return;
  auto* const epilogues = workspace.take<Epilogue<kVectors>>(taps.tiles());
  float* const weights = workspace.take<float>(taps.tiles() * count * kTile);  // [tile, tap, :]
  std::fill_n(weights, taps.tiles() * count * kTile, 0.f);
  for (Index tile = 0; tile < taps.tiles(); ++tile) {
    const Range channels = taps.channels(tile);
    new (epilogues + tile) Epilogue<kVectors>(branch, channels, frame);
    for (Index i = 0; i < channels.size(); ++i) {
      const Strip column{reinterpret_cast<char*>(weights + tile * count * kTile + i), Type::float32,
                         4 * kTile};
      strip_of_row(frame, branch.product.weight, channels.begin + i).copy_to<float>(column, count);
    }
  }
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    taps.find(token);
    for (Index tile = 0; tile < taps.tiles(); ++tile) {
      const auto add = [own = weights + tile * count * kTile](Floats sum, Floats x, Index tap,
                                                              int v) {
        return fma(x, read<Floats>(own + tap * kTile + v * kLanes), sum);
      };
      epilogues[tile].store(token, taps.fold(tile, 0, add));
    }
  }
}

void run_depthwise(const FloatConvolution& step, const Frame& frame) {
  with_taps(step.patches, step.input, frame, [&](auto taps, Index count, Workspace& workspace) {
    convolve_depthwise(step.branch, taps, count, workspace, frame);
  });
}

template <int kVectors>
void pool(const Pooling& step, TapList<kVectors> taps, Index count, const Frame& frame) {
  const auto add = [](Floats sum, Floats x, Index, int) { return sum + x; };
  // A NaN stays, as in torch.
  const auto raise = [](Floats peak, Floats x, Index, int) { return x != x ? x : max(x, peak); };
  const bool is_max = step.pool == Pooled::max;
  const Range tokens = frame.team.share(frame[step.output].shape[0]);
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    taps.find(token);
    const Row output = frame.row(step.output, token);
    const float divisor = step.pool == Pooled::mean ? taps.size() : count;
    for (Index tile = 0; tile < taps.tiles(); ++tile) {
      const auto y = is_max ? taps.fold(tile, -kInfinity, raise) : taps.fold(tile, 0, add);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        output.set(taps.channels(tile).begin + v * kLanes, is_max ? y[v] : y[v] / divisor);
    }
  }
}

void run_step(const Pooling& step, const Frame& frame) {
  with_taps(step.patches, step.input, frame,
            [&](auto taps, Index count, Workspace&) { pool(step, taps, count, frame); });
}

}  // namespace
}  // namespace qcompile
