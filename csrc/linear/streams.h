// Reading a weight for a few tokens, where memory is the limit.
//
// A core gets half again as much bandwidth from four distant streams as from one. So a thread cuts
// its panels into four runs, takes one panel of each, and multiplies a slice of each in turn.
#pragma once

#include "simd/tile.h"

namespace qcompile {
namespace {

// A tile of several panels reads as many streams by itself.
constexpr Index kStreams = kTilePanels == 1 ? 4 : 1;

// From a whole tile of tokens on, one stream keeps up with the products.
constexpr Index kMostStreamedTokens = kStreams > 1 ? kTileRows - 1 : 0;

// A wide token has two rows.
using StreamSums = TileSums[kStreams][2 * kTileRows];

// Panels that lie evenly apart. Sizes are in bytes.
struct Panels {
  const char* first;
  Index stride;
};

struct Streams {
  Panels panels;
  Index count;
  Index codes_size;
  Index panel_size;
  Panels ahead;  // Those that follow, one in each stream.

  // Calls `body(panel, stream, at)` for each slice of the codes. The CPU's own prefetcher follows a
  // stream better than it can be told to, so only the start of a new one is fetched here.
  template <class Body>
  QCOMPILE_INLINE void for_each_slice(Index slice, Body body) const {
    const Streams self = *this;
    const bool jumps = self.ahead.first != self.panels.first + self.panel_size;
    const Index approach = jumps ? self.codes_size - kDistance : self.codes_size;
    for (Index at = 0; at < self.codes_size; at += slice) {
      const char* panel = self.panels.first;
      for (Index k = 0; k < self.count; ++k, panel += self.panels.stride) {
        for (Index i = 0; at >= approach && i < slice; i += kLine)
          __builtin_prefetch(self.ahead.first + k * self.ahead.stride + at - approach + i);
        body(panel, k, at);
      }
    }
  }

  static constexpr Index kDistance = 1024;
};

// One tile of rows, and where its sums with the first stream go.
struct StreamedRows {
  const char* codes;
  Index stride;
  TileSums* sums;

  QCOMPILE_INLINE TileSums* sums_of(Index stream) const { return sums + stream * 2 * kTileRows; }
};

// Calls `body` with a count of rows as a constant.
template <int kRows = 1, class Body>
QCOMPILE_INLINE void with_rows(Index rows, Body body) {
  if constexpr (kRows < kTileRows) {
    if (rows != kRows) return with_rows<kRows + 1>(rows, body);
  }
  body(std::integral_constant<int, kRows>{});
}

template <int kRows>
QCOMPILE_FLATTEN __attribute__((noinline)) void stream_int8(const Streams& streams,
                                                            StreamedRows rows) {
  // A weight's depth is a multiple of 32.
  constexpr Index kWords = 8;
  for (Index k = 0; k < kStreams; ++k) clear(rows.sums_of(k), kRows);
  streams.for_each_slice(kWords * kLine, [rows](const char* panel, Index stream, Index at) {
    multiply_tile<Int8Dot, Mode::accumulate, kRows, 1>({rows.codes + at / kPanelWidth, rows.stride,
                                                        panel + at, 0, kWords, rows.sums_of(stream),
                                                        sizeof(TileSums)});
  });
}

}  // namespace
}  // namespace qcompile
