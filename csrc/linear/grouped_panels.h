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
  static constexpr bool kIsNibble = kBits == 4;
  static constexpr bool kIsNested = false;

  static QCOMPILE_INLINE Ints decode(Ints words, int part, int) {
    if (kBits == 4) return Ints(Words(words) >> 4 * part) & 0x0f0f0f0f;
    return kUnsignedLeft ? words : Ints(Words(words) ^ 0x80808080);
  }
  static QCOMPILE_INLINE Ints dot(Ints sum, Ints left, Ints right) {
    return kUnsignedLeft ? dot_bytes(sum, right, left) : dot_bytes(sum, left, right);
  }
};

// Their totals stay integers to the end, and so have the bits that int8's product gives.
struct NestedCodes : UnsignedCodes<4> {
  static constexpr bool kIsNested = true;
};

#ifndef QCOMPILE_HAS_BFLOAT16
constexpr float kFp8Unit = 1;
#endif

struct Fp8Codes : HalfDot {
  using Left = Element;
  static constexpr int kParts = 4 / kPerWord;
  static constexpr bool kHasZeros = false;
  static constexpr bool kIsNibble = false;
  static constexpr bool kIsNested = false;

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

template <class Body>
QCOMPILE_INLINE auto with_grouped_codes(const Format& format, Body body) {
  if (format.nested) return body(NestedCodes{});
  if (format.codes == Codes::uint4) return body(UnsignedCodes<4>{});
  return format.codes == Codes::fp8 ? body(Fp8Codes{}) : body(UnsignedCodes<8>{});
}

// The channels that share the factors of their scales, in the formats of block_panels.h.
constexpr Index kFactorWidth = 256;

constexpr Index bits_of(Codes codes) {
  if (codes == Codes::uint8 || codes == Codes::fp8) return 8;
  if (codes == Codes::uint5 || codes == Codes::uint5_min) return 5;
  return codes == Codes::uint6 ? 6 : 4;
}

// Sizes in bytes, and counts, for weights of one format and depth.
struct GroupedLayout {
  GroupedLayout(const Format& format, Index depth)
      : format(format),
        depth(depth),
        bits(bits_of(format.codes)),
        groups(ceil_div(depth, format.group)),
        spans(ceil_div(depth, format.span)),
        codes_size(kPanelWidth * depth * bits / 8),
        scales_size(kPanelWidth * groups * size_of(format.scale_type)),
        panel_size(round_up(codes_size + scales_size + trailer_size(), kLine)),
        left_size(depth * (is_fp8()                     ? Fp8Codes::Left::kSize
                           : format.codes == Codes::nf4 ? 4
                                                        : 1)) {}

  bool is_fp8() const { return format.codes == Codes::fp8; }
  Index codes_size_of(Index channels) const { return channels * bits / 8 * kPanelWidth; }
  bool is_two_level() const { return format.codes > Codes::fp8; }
  // What follows the scales: zero points, or any minimums and then the factors.
  Index trailer_size() const {
    if (!is_two_level()) return is_fp8() ? 0 : kPanelWidth * ceil_div(groups * bits, 8);
    const Index factors = ceil_div(depth, kFactorWidth) * kLine;
    const bool has_minimums = format.codes == Codes::uint4_min || format.codes == Codes::uint5_min;
    return has_minimums ? scales_size + 2 * factors : factors;
  }
  Index row_size() const { return left_size + spans * sizeof(Span); }

  const Format format;
  const Index depth;
  const Index bits;
  const Index groups;
  const Index spans;
  const Index codes_size;
  const Index scales_size;
  const Index panel_size;
  const Index left_size;
};

// One group's scales and zero points for one vector of columns.
struct GroupScale {
  Floats scale;
  Floats zero;
};

// Where in each panel one group's scales and zero points lie.
template <class Code>
class GroupPlace {
 public:
  QCOMPILE_INLINE GroupPlace(const GroupedLayout& layout, std::size_t group)
      : type_(layout.format.scale_type),
        scales_(layout.codes_size + group * kPanelWidth * (type_ == Type::float32 ? 4 : 2)),
        zeros_(layout.codes_size + layout.scales_size + (group >> Code::kIsNibble) * kPanelWidth),
        shift_(group % 2 * 4) {}

  QCOMPILE_INLINE GroupScale at(const char* panel, int lane) const {
    const Floats scale = type_ == Type::bfloat16  ? BFloat16::load(panel + scales_ + 2 * lane)
                         : type_ == Type::float16 ? Float16::load(panel + scales_ + 2 * lane)
                                                  : Float32::load(panel + scales_ + 4 * lane);
    if constexpr (!Code::kHasZeros) return {scale * kFp8Unit, Floats{}};
    const Ints zeros = load_bytes(panel + zeros_ + lane);
    if constexpr (Code::kIsNibble) return {scale, to_floats(zeros >> shift_ & 15)};
    return {scale, to_floats((zeros & 255) - (kUnsignedLeft ? 0 : 128))};
  }

 private:
  Type type_;
  Index scales_;
  Index zeros_;
  int shift_;
};

// For a vector of nested columns, a power of two of which each one's scales are 15 or fewer. It is
// the column's own unit, or a half, a quarter or an eighth of that.
QCOMPILE_INLINE Floats fine_units(const GroupedLayout& layout, const char* panel, int lane) {
  Ints largest = {};
  for (Index group = 0; group < layout.groups; ++group)
    largest =
        max(largest, magnitude_bits(GroupPlace<NestedCodes>(layout, group).at(panel, lane).scale));
  // The difference keeps a NaN.
  return Floats(largest & 0x7f800000) / 8 + (Floats(largest) - Floats(largest));
}

}  // namespace
}  // namespace qcompile
