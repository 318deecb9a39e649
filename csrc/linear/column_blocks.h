// What both kinds of block share. A block is up to one tile's width of a weight's columns, and is
// multiplied by one group of tokens at a time.
//
// Each group also fetches its share of the block at `ahead`, so that memory is read at an even pace
// while the products run.
#pragma once

#include "linear/streams.h"
#include "linear/tokens.h"

namespace qcompile {
namespace {

using TileRow = Batch<kTileVectors>;

// The CPU does not foresee reads that are so far apart in time.
QCOMPILE_INLINE void prefetch_bias(const Product& product, Index panel, const Frame& frame) {
  if (product.bias) frame.vector(*product.bias).slice(panel * kPanelWidth, kTileWidth).prefetch();
}

QCOMPILE_INLINE TileRow bias_of(const Product& product, Range panels, const Frame& frame) {
  prefetch_bias(product, panels.end, frame);
  return TileRow::of([&](int v) {
    const Index column = panels.begin * kPanelWidth + v * kLanes;
    return product.bias ? frame.vector(*product.bias).at(column) : Floats{};
  });
}

// Adds one token's product along a weight's float directions.
QCOMPILE_INLINE TileRow add_directions(const TileRow& rounded,
                                       const QuantizedTokens::Version& input, Index token,
                                       Range panels) {
  return TileRow::of([&](int v) {
    Floats sum = rounded[v];
    const Index column = panels.begin * kPanelWidth + v * kLanes;
    const int count = v < panels.size() * kPanelVectors ? input.conditioning.directions() : 0;
    for (int k = 0; k < count; ++k)
      sum = fma(read<Floats>(input.conditioning.loadings(k, column)), splat(input.along[token][k]),
                sum);
    return sum;
  });
}

// The products fetch only a panel's codes. Its scales lie after them, but are needed first.
QCOMPILE_INLINE void prefetch_tails(const char* panels, Index codes_size, Index panel_size) {
  for (Index p = 0; p < kTilePanels; ++p) {
    for (Index i = codes_size; i < panel_size; i += kLine)
      __builtin_prefetch(panels + p * panel_size + i, 0, 2);
  }
}

struct BlockWork {
  const QuantizedTokens::Version& input;
  const char* ahead;
  const TileSums* sums;  // Those of all rows, if `stream` has made them already.
};

// A token's result from `product(row, vector)`. A wide token's second row counts `remainder` times.
template <class Sums>
QCOMPILE_INLINE TileRow join_rows(Sums product, QuantizedTokens::Token token, float remainder,
                                  const TileRow& bias) {
  TileRow sums = TileRow::of([&](int v) { return product(0, v); });
  if (token.wide)
    sums = TileRow::of([&](int v) { return fma(product(1, v), splat(remainder), sums[v]); });
  return TileRow::of([&](int v) { return fma(sums[v], splat(token.step), bias[v]); });
}

// Where each token of a group goes, as a tile's width of floats, and what is added to it, if any.
struct TileResults {
  void* rows[kTileRows];
  const void* residuals[kTileRows];
  bool has_residuals;
};

}  // namespace
}  // namespace qcompile
