// Weights in small groups with two levels of scales, as GGUF, FP4 and NF4 checkpoints have them.
// qcompile/formats/blocks.py says what they mean, and how a run of 32 channels lies in its lines.
#pragma once

#include "linear/grouped_panels.h"
#include "simd/lookup.h"

namespace qcompile {
namespace {

constexpr int kCodeRun = 32;

// Codes of 4 to 6 bits, whose level is `kUnit * (code - kZero)`.
template <int kWidth, int kZeroCode, bool kMinimums = false>
struct SmallCodes {
  static constexpr int kBits = kWidth, kZero = kZeroCode, kLargest = (1 << kWidth) - 1;
  static constexpr float kUnit = 1;
  static constexpr bool kHasMinimums = kMinimums, kIsFloat = false;

  // The channels from `4 * word` on, a byte each, for the columns whose first line is at `run`.
  static QCOMPILE_INLINE Ints decode(const char* run, int word) {
    const Words low = read<Words>(run + word / 2 * kLine) >> word % 2 * 4 & 0x0f0f0f0f;
    if constexpr (kBits == 4) return Ints(low);
    const int bit = word * (kBits - 4), shift = bit % 8 - 4;
    const Words high = read<Words>(run + (4 + bit / 8) * kLine);
    return Ints(low |
                ((shift < 0 ? high << -shift : high >> shift) & (kLargest & ~15) * 0x01010101u));
  }
};

// Twice an e2m1 value is an integer. With 12 added, it multiplies as an unsigned code.
struct Fp4Codes : SmallCodes<4, 12> {
  static constexpr int kLargest = 24;
  static constexpr float kUnit = 0.5f;
  static constexpr std::uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                              12, 11, 10, 9,  8,  6,  4,  0};

  static QCOMPILE_INLINE Ints decode(const char* run, int word) {
    return look_up_bytes(kTable, SmallCodes::decode(run, word));
  }
};

// Its input stays in float, and has no spans.
struct Nf4Codes : SmallCodes<4, 0> {
  static constexpr bool kIsFloat = true;
  static constexpr float kTable[16] = {-1.f,         -0.6961928f,  -0.52507305f,  -0.39491749f,
                                       -0.28444138f, -0.18477343f, -0.091050036f, 0.f,
                                       0.0795803f,   0.1609302f,   0.2461123f,    0.33791524f,
                                       0.44070983f,  0.562617f,    0.72295684f,   1.f};

  static QCOMPILE_INLINE Floats level(const char* run, int channel) {
    const Words codes = read<Words>(run + channel / 8 * kLine);
    return look_up_floats(kTable, Ints(codes >> (channel % 4 * 8 + (channel & 4))));
  }
};

template <class Body>
QCOMPILE_INLINE auto with_block_codes(Codes codes, Body body) {
  if (codes == Codes::uint5) return body(SmallCodes<5, 16>{});
  if (codes == Codes::uint6) return body(SmallCodes<6, 32>{});
  if (codes == Codes::uint4_min) return body(SmallCodes<4, 0, true>{});
  if (codes == Codes::uint5_min) return body(SmallCodes<5, 0, true>{});
  return codes == Codes::fp4 ? body(Fp4Codes{}) : body(Nf4Codes{});
}

// A group's scales and minimums for one vector of columns, times their factors.
template <class Code>
struct BlockScale {
  Floats scale;
  Floats minimum = {};

  QCOMPILE_INLINE BlockScale(const GroupedLayout& layout, const char* panel, std::size_t group,
                             std::size_t channel, int lane) {
    const auto of_group = [&](const char* part) {
      return with_float_element(layout.format.scale_type, [&](auto element) {
        return element.load(part + (group * kPanelWidth + lane) * element.kSize);
      });
    };
    constexpr int kParts = 1 + Code::kHasMinimums;
    const char* const scales = panel + layout.codes_size;
    const char* const factors =
        scales + kParts * (layout.scales_size + channel / kFactorWidth * kLine) + 4 * lane;
    scale = of_group(scales) * read<Floats>(factors);
    if constexpr (Code::kHasMinimums)
      minimum = of_group(scales + layout.scales_size) * read<Floats>(factors + kLine);
  }
};

}  // namespace
}  // namespace qcompile
