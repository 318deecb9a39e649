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

  // Slices of the codes are a multiple of four lines. `prepare(at, size)` gives the function that
  // multiplies one, which takes a panel and the number of its stream. If `kScalesFirst`, what lies
  // after a panel's codes is fetched a whole panel early.
  template <bool kScalesFirst, class Prepare>
  QCOMPILE_INLINE void for_each_slice(Index slice, Prepare prepare) const {
    const Streams self = *this;
    const Index end = kScalesFirst ? self.codes_size : self.panel_size;
    for (Index at = 0, tail = end; at < self.codes_size; at += slice, tail += kLine) {
      const Index size = std::min(slice, self.codes_size - at), wanted = at + kDistance;
      const Panels fetched = wanted < end ? self.panels : self.ahead;
      const char *next = fetched.first + (wanted < end ? wanted : wanted - end),
                 *panel = self.panels.first;
      for (Index k = 0; kScalesFirst && tail < self.panel_size && k < self.count; ++k)
        __builtin_prefetch(self.ahead.first + k * self.ahead.stride + tail);
      const auto multiply = prepare(at, size);
      for (Index k = 0; k < self.count; ++k, next += fetched.stride, panel += self.panels.stride) {
        Index i = 0;
        do {
#pragma GCC unroll 4
          for (int line = 0; line < 4; ++line) __builtin_prefetch(next + i + line * kLine);
        } while ((i += 4 * kLine) < slice);
        multiply(panel, k);
      }
    }
  }

  // Fetching further ahead than this disturbs the CPU's own prefetcher.
  static constexpr Index kDistance = 512;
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
__attribute__((flatten, noinline)) void stream_int8(const Streams& streams, StreamedRows rows) {
  // A weight's depth is a multiple of 32.
  constexpr Index kWords = 8;
  streams.for_each_slice<false>(kWords * kLine, [&](Index at, Index) {
    return [rows, at](const char* panel, Index stream) {
      multiply_tile<Int8Dot, Mode::accumulate, kRows, 1>({rows.codes + at / kPanelWidth,
                                                          rows.stride, panel + at, 0, kWords,
                                                          rows.sums_of(stream), sizeof(TileSums)});
    };
  });
}

}  // namespace
}  // namespace qcompile
