// One piece of a linear step: the products, then activation, gate and residual on the tile.
#pragma once

#include "convolution/batch_norm.h"
#include "linear/column_blocks.h"
#include "linear/pieces.h"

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

// Few weights have float directions, and the others should not pay for a check in the inner loop.
template <class Block, bool kPlain, bool kDirections>
void run_columns(const Branch& branch, Range panels, const BlockWork& product_work,
                 const BlockWork& gate_work, const QuantizedTokens& input, const Frame& frame) {
  const auto &product_input = product_work.input, &gate_input = gate_work.input;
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

  for (Index g = 0; g < input.group_count; ++g) {
    const Range tokens = input.groups[g].tokens;
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      output[t].prefetch();
      if (has_residual) residual[t].prefetch();
    }
    product.multiply_group(g);
    if (gated) gate->multiply_group(g);
    for (Index t = tokens.begin, row = 0; t < tokens.end; ++t) {
      const auto result = [&](const Block& block, const QuantizedTokens::Version& version) {
        const TileRow rounded = block.result(row, version.tokens[t]);
        if constexpr (kDirections) return add_directions(rounded, version, t, panels);
        return rounded;
      };
      TileRow y = activate(activation, normalize(result(product, product_input)));
      if (gated)
        y = TileRow::of(
            [&, factor = result(*gate, gate_input)](int v) { return y[v] * factor[v]; });
      if (has_residual) y = TileRow::of([&](int v) { return y[v] + residual[t].at(v * kLanes); });
      if (rectified) y = activate(Activation::relu, y);
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) output[t].set(v * kLanes, y[v]);
      row += input.row_counts[t];
    }
  }
}

template <class Block>
auto columns_kernel(bool plain, bool directions) {
  if (directions) return plain ? run_columns<Block, true, true> : run_columns<Block, false, true>;
  return plain ? run_columns<Block, true, false> : run_columns<Block, false, false>;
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
    columns_kernel<Block>(plain, input.has_directions)(
        branch, panels, {product_input, ahead.product.first, products},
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
