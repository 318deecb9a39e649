// Weights whose scales change along a row: 4-bit and 8-bit integers with zero points, and FP8.
// qcompile/formats/packing.py draws their panels, and qcompile/formats/product.py is the reference.
//
// A row of the input is its codes followed by one Span for each run of channels that shares a step.
#pragma once

#include <type_traits>

#include "simd/quantize.h"
#include "simd/tile.h"

namespace qcompile {
namespace {

struct Span {
  float step;
  float sum;  // Of the rounded values, for the zero points.
};

// Each line of codes meets `kParts` words of the input.
template <int kBits>
struct UnsignedCodes {
  using Sums = Ints;
  using Left = Int8;
  static constexpr int kParts = 8 / kBits;
  static constexpr bool kHasZeros = true;

  static QCOMPILE_INLINE Ints decode(Ints words, int part, int) {
    if (kBits == 4) return Ints(Words(words) >> 4 * part) & 0x0f0f0f0f;
    return kUnsignedLeft ? words : Ints(Words(words) ^ 0x80808080);
  }
  static QCOMPILE_INLINE Ints dot(Ints sum, Ints left, Ints right) {
    return kUnsignedLeft ? dot_bytes(sum, right, left) : dot_bytes(sum, left, right);
  }
};

#ifndef QCOMPILE_HAS_BFLOAT16
constexpr float kFp8Unit = 1;
#endif

struct Fp8Codes : HalfDot {
  using Left = Element;
  static constexpr int kParts = 4 / kPerWord;
  static constexpr bool kHasZeros = false;

  static QCOMPILE_INLINE Ints decode(Ints words, int part, [[maybe_unused]] int rows) {
#ifdef QCOMPILE_HAS_BFLOAT16
    return fp8_to_bfloat16(words, part, rows == 1);
#else
    const Words high = Words(words) << 8 * (3 - (part >> 1 | (part & 1) << 1));
    const Floats normal = Floats((high >> 4 & 0x07f00000) + (120 << 23));
    // Read as normal, a subnormal code gives the mean of its value and the smallest normal one.
    return Ints(Words(min(normal, fma(normal, splat(2.f), splat(-0x1p-6f)))) | (high & 0x80000000));
#endif
  }
};

// FP8 that `decode_fp8_panels` has decoded ahead, for many tiles of tokens.
struct DecodedFp8Codes : Fp8Codes {};

template <class Body>
QCOMPILE_INLINE auto with_grouped_codes(Codes codes, Body body) {
  if (codes == Codes::uint4) return body(UnsignedCodes<4>{});
  return codes == Codes::uint8 ? body(UnsignedCodes<8>{}) : body(Fp8Codes{});
}

// Sizes in bytes, and counts, for weights of one format and depth.
struct GroupedLayout {
  GroupedLayout(const Format& format, Index depth)
      : format(format),
        depth(depth),
        bits(format.codes == Codes::uint4 ? 4 : 8),
        groups(ceil_div(depth, format.group)),
        codes_size(kPanelWidth * depth * bits / 8),
        scales_size(kPanelWidth * groups * size_of(format.scale_type)),
        panel_size(round_up(codes_size + scales_size + (is_fp8() ? 0 : zeros_size()), kLine)),
        left_size(depth * (is_fp8() ? Fp8Codes::Left::kSize : 1)) {}

  bool is_fp8() const { return format.codes == Codes::fp8; }
  Index zeros_size() const { return kPanelWidth * ceil_div(groups * bits, 8); }
  Index row_size() const { return left_size + ceil_div(depth, format.span) * sizeof(Span); }

  const Format format;
  const Index depth;
  const Index bits;
  const Index groups;
  const Index codes_size;
  const Index scales_size;
  const Index panel_size;
  const Index left_size;
};

// Rounds a row span by span, and leaves in `values` what the rounding lost. If `kFull`, FP8's
// input keeps all the precision that the product has.
template <class Left, bool kFull>
void round_spans(const GroupedLayout& layout, float* values, char* row) {
  constexpr bool kInteger = Left::kSize == 1;
  Span* span = reinterpret_cast<Span*>(row + layout.left_size);
  for (Index first = 0; first < layout.depth; first += layout.format.span, ++span) {
    const Index end = std::min(first + layout.format.span, layout.depth);
    Ints peak = {};
    for (Index i = first; i < end; i += kLanes)
      peak = max(peak, magnitude_bits(read<Floats>(values + i)));
    const float largest = kInteger ? Int8::kLargest : Fp8E4M3::kLargest;
    const float step = step_for(bit_cast<float>(max_lanes(peak)), largest), inverse = 1.f / step;
    Floats sum = {};
    for (Index i = first; i < end; i += kLanes) {
      const Floats x = read<Floats>(values + i);
      char* const code = row + i * Left::kSize;
      Left::store(code, kInteger || kFull ? x * inverse : Fp8E4M3::nearest(x * inverse));
      const Floats rounded = kInteger ? to_floats(round_to_ints(x * inverse)) : Left::load(code);
      sum += rounded;
      if (kFull) write(values + i, fma(rounded, splat(-step), x));
    }
    *span = {step, sum_lanes(sum) * step};
  }
}

// One group's scales and zero points for one vector of columns.
struct GroupScale {
  Floats scale;
  Floats zero;

  static QCOMPILE_INLINE GroupScale at(const GroupedLayout& layout, const char* panels, Index group,
                                       std::size_t column) {
    const char* const scales =
        panels + column / kPanelWidth * layout.panel_size + layout.codes_size;
    const Index lane = column % kPanelWidth;
    const Floats scale = with_float_element(layout.format.scale_type, [&](auto element) {
      return element.load(scales + (group * kPanelWidth + lane) * element.kSize);
    });
    if (layout.is_fp8()) return {scale * kFp8Unit, Floats{}};
    const char* const zeros = scales + layout.scales_size + lane;
    if (layout.bits == 4)
      return {scale, to_floats(load_bytes(zeros + group / 2 * kPanelWidth) >> group % 2 * 4 & 15)};
    const Ints zero = load_bytes(zeros + group * kPanelWidth) & 255;
    return {scale, to_floats(kUnsignedLeft ? zero : zero - 128)};
  }
};

// Writes the vectors in the order that a tile reads them.
inline Ints* decode_fp8_panels(const GroupedLayout& layout, const char* panels, Index count,
                               Ints* const to) {
  Ints* next = to;
  for (const char* line = panels; line != panels + layout.codes_size; line += kLine) {
    for (int part = 0; part < Fp8Codes::kParts; ++part) {
      for (int v = 0; v < count * kPanelVectors; ++v)
        *next++ = Fp8Codes::decode(read_line(line, layout.panel_size, v), part, 1);
    }
  }
  return to;
}

struct GroupedTile {
  const GroupedLayout& layout;
  const char* left;
  Index left_stride;
  const char* panels;
  const Ints* decoded;  // Null unless the panels are decoded already.
  GroupScale* scales;   // [group][kTileVectors]
  // The first tile fills `scales` as it goes, while memory is kept busy.
  bool is_first;
  Floats (*totals)[kTileVectors];
  const char* ahead;  // Panels to fetch meanwhile, advancing `ahead_step` bytes per line.
  Index ahead_step;
};

template <class Code, int kRows, int kPanels>
void multiply_grouped_tile(const GroupedTile& tile) {
  using Sums = typename Code::Sums;
  constexpr int kVectors = kPanels * kPanelVectors;
  const GroupedLayout& layout = tile.layout;
  const Index left_stride = tile.left_stride, panel_stride = layout.panel_size,
              ahead_step = tile.ahead_step;
  const Index span_size = layout.format.span * layout.bits / 8 * kPanelWidth,
              group_size = layout.format.group * layout.bits / 8 * kPanelWidth;
  Floats(*const totals)[kTileVectors] = tile.totals;
  for (int r = 0; r < kRows; ++r) std::fill_n(totals[r], kVectors, Floats{});

  const char *left = tile.left, *span = left + layout.left_size, *ahead = tile.ahead;
  const char *line = tile.panels, *group_end = line + group_size;
  const Ints* decoded = tile.decoded;
  const char* const last = line + layout.codes_size;
  for (Index group = 0; line != last; span += sizeof(Span)) {
    GroupScale* const scales = tile.scales + group * kTileVectors;
    if (tile.is_first && line + group_size == group_end) {
      for (int v = 0; v < kVectors; ++v)
        scales[v] = GroupScale::at(layout, tile.panels, group, v * kLanes);
    }
    Sums sums[kRows][kVectors] = {};
    const char* const end = line + std::min<Index>(span_size, last - line);
    do {
#pragma GCC unroll 8
      for (int p = 0; p < kTilePanels; ++p) __builtin_prefetch(ahead + p * panel_stride, 0, 2);
#pragma GCC unroll 4
      for (int part = 0; part < Code::kParts; ++part, left += 4) {
        Ints right[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          right[v] = std::is_same_v<Code, DecodedFp8Codes>
                         ? *decoded++
                         : Code::decode(read_line(line, panel_stride, v), part, kRows);
        }
        add_products<Code>(sums, left, left_stride, right);
        // Reading the line again costs less than the registers that would hold it.
        asm("" : "+r"(line));
      }
      ahead += ahead_step;
      line += kLine;
    } while (line != end);

#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Span input = read<Span>(span + r * left_stride);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Floats exact = __builtin_convertvector(sums[r][v], Floats) * input.step;
        if (Code::kHasZeros) exact = fma(-scales[v].zero, splat(input.sum), exact);
        totals[r][v] = fma(exact, scales[v].scale, totals[r][v]);
      }
    }
    if (line == group_end) {
      ++group;
      group_end += group_size;
    }
  }
}

// Multiplies up to kTileRows rows by up to kTilePanels panels.
template <int... kShape>
void multiply_grouped(Index rows, Index panels, const GroupedTile& tile,
                      std::integer_sequence<int, kShape...>) {
  const auto multiply = [&](auto code) {
    static constexpr void (*kKernels[])(const GroupedTile&) = {
        multiply_grouped_tile<decltype(code), kShape / kTilePanels + 1,
                              kShape % kTilePanels + 1>...};
    kKernels[(rows - 1) * kTilePanels + panels - 1](tile);
  };
  tile.decoded ? multiply(DecodedFp8Codes{})
               : with_grouped_codes(tile.layout.format.codes, multiply);
}

}  // namespace
}  // namespace qcompile
