// One piece of a linear step: the products, then activation, gate and residual on the tile.
#pragma once

#include "convolution/batch_norm.h"
#include "linear/grouped_block.h"
#include "linear/int8_block.h"
#include "linear/pieces.h"
#include "simd/gelu_table.h"

namespace qcompile {
namespace {

// The same columns of consecutive tokens. If `kPlain`, they are a whole tile's width of floats.
template <bool kPlain>
class TileColumns {
 public:
  TileColumns(const Frame& frame, View matrix, const QuantizedTokens& input, Range columns)
      : first_(frame.row(matrix, 0).slice(
            columns.begin, std::min(columns.end, frame[matrix].shape[1]) - columns.begin)),
        stride_(frame[matrix].strides[0]),
        wanted_(input.wanted),
        first_token_(input.first_token) {}

  QCOMPILE_INLINE Row operator[](Index token) const {
    return {first_.data + wanted_[first_token_ + token] * stride_,
            kPlain ? Type::float32 : first_.type, kPlain ? kTileWidth : first_.size};
  }

 private:
  Row first_;
  Index stride_;
  WantedRows wanted_;
  Index first_token_;
};

// One product's results for a group of tokens.
struct TileValues {
  TileResults places() {
    TileResults results{};
    for (int t = 0; t < kTileRows; ++t) results.rows[t] = rows + t;
    return results;
  }

  TileRow rows[kTileRows];
};

template <class Block>
QCOMPILE_INLINE void multiply_into(TileValues& values, Block& block, Index index,
                                   const QuantizedTokens::Version& version, Range panels,
                                   const QuantizedTokens& input) {
  const auto& group = input.groups[index];
  const Range tokens = group.tokens;
  if (block.is_whole(group)) {
    block.multiply_whole(index, values.places());
  } else {
    block.multiply_group(index);
    for (Index t = tokens.begin, row = 0; t < tokens.end; row += input.row_counts[t++])
      values.rows[t - tokens.begin] = block.result(row, version.tokens[t]);
  }
  for (Index t = tokens.begin; version.conditioning.directions() > 0 && t < tokens.end; ++t) {
    TileRow& row = values.rows[t - tokens.begin];
    row = add_directions(row, version, t, panels);
  }
}

// Takes `kRows` rows at a time. The last row stands in for one that is missing.
template <int kRows, class Activate>
QCOMPILE_INLINE void activate_rows(Activate activate, const TileRow* rows, Index count,
                                   void* const* to) {
  for (Index t = 0; t < count; t += kRows) {
    const Index last = std::min(t + kRows, count) - 1;
    const TileRow* const from[] = {rows + t, rows + last};
    void* const places[] = {to[t], to[last]};
    activate(Batch<kRows * kTileVectors>::of([&](int i) {
      return (*from[i / kTileVectors])[i % kTileVectors];
    })).for_each([&](int i, Floats y) {
      static_cast<UnalignedFloats*>(places[i / kTileVectors])[i % kTileVectors] = y;
    });
  }
}

QCOMPILE_FLATTEN __attribute__((noinline)) void activate_rows(Activation activation,
                                                              const TileRow* rows, Index count,
                                                              void* const* to) {
#ifdef QCOMPILE_HAS_WIDE_LOOKUP
  // The table takes the registers that a second row would need.
  if (const GeluTable* table = GeluTable::of(activation))
    return activate_rows<1>([gelu = *table](const auto& x) { return gelu(x); }, rows, count, to);
#endif
  constexpr int kRows = kBatchVectors > kTileVectors ? 2 : 1;
  activate_rows<kRows>([=](const auto& x) { return activate(activation, x); }, rows, count, to);
}

template <class Block, bool kPlain>
QCOMPILE_FLATTEN void run_columns(const Branch& branch, Range panels, const BlockWork& product_work,
                                  const BlockWork& gate_work, const QuantizedTokens& input,
                                  const Frame& frame) {
  Block product(branch.product, panels, product_work, input, frame);
  // GCC would fill an optional that starts out empty with zeros.
  auto gate = branch.gate ? std::make_optional<Block>(*branch.gate, panels, gate_work, input, frame)
                          : std::nullopt;
  const Range columns{panels.begin * kPanelWidth, panels.end * kPanelWidth};
  const TileColumns<kPlain> output(frame, branch.output, input, columns);
  const TileColumns<kPlain> residual(frame, branch.residual.value_or(branch.output), input,
                                     columns);
  const bool gated = gate.has_value(), has_residual = branch.residual.has_value();
  const Activation activation = branch.activation;
  const TileNorm<kTileVectors> normalize(branch, columns.begin, frame);
  const bool rectified = branch.rectified;
  const bool only_adds = kPlain && activation == Activation::none && !gated && !branch.batch_norm &&
                         !rectified && product_work.input.conditioning.directions() == 0;
  const bool ends_in_activation =
      kPlain && activation != Activation::none && !gated && !has_residual && !rectified;

  for (Index g = 0; g < input.group_count; ++g) {
    const Range tokens = input.groups[g].tokens;
    TileResults results;
    results.has_residuals = has_residual;
    for (Index t = 0; t < tokens.size(); ++t) {
      results.rows[t] = output[tokens.begin + t].data;
      if (!has_residual) continue;
      const Row added = residual[tokens.begin + t];
      results.residuals[t] = added.data;
      added.prefetch();
    }
    if (only_adds && product.is_whole(input.groups[g])) {
      product.multiply_whole(g, results);
      continue;
    }
    TileValues values, factors;
    multiply_into(values, product, g, product_work.input, panels, input);
    if (gated) multiply_into(factors, *gate, g, gate_work.input, panels, input);
    for (Index t = 0; branch.batch_norm && t < tokens.size(); ++t)
      values.rows[t] = normalize(values.rows[t]);
    if (ends_in_activation) {
      activate_rows(activation, values.rows, tokens.size(), results.rows);
      continue;
    }
    if (activation != Activation::none)
      activate_rows(activation, values.rows, tokens.size(), values.places().rows);
    for (Index t = 0; t < tokens.size(); ++t) {
      TileRow y = values.rows[t];
      if (gated) y = TileRow::of([&](int v) { return y[v] * factors.rows[t][v]; });
      if (has_residual)
        y = TileRow::of(
            [&, row = residual[tokens.begin + t]](int v) { return y[v] + row.at(v * kLanes); });
      if (rectified) y = activate(Activation::relu, y);
      y.for_each([row = output[tokens.begin + t]](int v, Floats x) { row.set(v * kLanes, x); });
    }
  }
}

template <class Block>
void stream_panels(Panels panels, Index count, Panels ahead, const QuantizedTokens& input,
                   const char* codes, StreamSums& sums) {
  const Index codes_size = input.grouped ? input.grouped->codes_size : input.depth * kPanelWidth;
  for (Index g = 0; g < input.group_count; ++g) {
    const auto& group = input.groups[g];
    const StreamedRows rows{codes + group.first_row * input.stride, input.stride,
                            sums[0] + group.first_row};
    with_rows(group.rows, [&](auto size) {
      Block::template stream<size>({panels, count, codes_size, input.panel_size, ahead}, rows,
                                   input);
    });
  }
}

template <class Block>
void run_piece(const Piece& piece, bool streamed, Ahead ahead, const QuantizedTokens& input,
               const Frame& frame) {
  const Branch& branch = *piece.branch;
  const auto &product_input = input.version_for(branch.product),
             &gate_input = branch.gate ? input.version_for(*branch.gate) : product_input;
  const bool floats = frame[branch.output].type == Type::float32 &&
                      frame[branch.residual.value_or(branch.output)].type == Type::float32;
  const auto finish = [&](Range panels, const TileSums* products, const TileSums* gates) {
    const bool plain =
        floats && panels.size() == kTilePanels && panels.end * kPanelWidth <= branch.outputs;
    (plain ? run_columns<Block, true>
           : run_columns<Block, false>)(branch, panels,
                                        {product_input, ahead.product.first, products},
                                        {gate_input, ahead.gate, gates}, input, frame);
  };
  if (!streamed) return finish({piece.first, piece.first + piece.count}, nullptr, nullptr);

  if constexpr (kStreams > 1) {
    const auto panels_of = [&](const Product& product) {
      return Panels{frame.address(product.weight) + piece.first * input.panel_size,
                    piece.step * input.panel_size};
    };
    StreamSums products, gates;
    stream_panels<Block>(panels_of(branch.product), piece.count,
                         branch.gate ? panels_of(*branch.gate) : ahead.product, input,
                         product_input.codes, products);
    if (branch.gate) {
      stream_panels<Block>(panels_of(*branch.gate), piece.count, ahead.product, input,
                           gate_input.codes, gates);
    }
    for (Index k = 0, panel = piece.first; k < piece.count; ++k, panel += piece.step)
      finish({panel, panel + 1}, products[k], gates[k]);
  }
}

}  // namespace
}  // namespace qcompile
