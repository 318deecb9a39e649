// Rounding a token for the weights of grouped_panels.h, span by span.
#pragma once

#include "linear/grouped_panels.h"
#include "linear/int8_panels.h"

namespace qcompile {
namespace {

// Puts a token's channels as those of the codes are. `factors` is as in `rotate`, or a plain
// format's balance. `order` counts only if the format is ordered.
inline void arrange(const Linear& step, const float* values, const float* factors,
                    const char* order, float* to) {
  const Index depth = weight_depth(step.inputs);
  if (step.format.rotated) {
    rotate(values, to, depth, factors);
  } else if (factors) {
    for (Index i = 0; i < depth; i += kLanes)
      write(to + i, read<Floats>(values + i) * read<Floats>(factors + i));
  } else {
    std::copy_n(values, depth, to);
    // The order lies in the caller's bytes, so it cannot be trusted to stay within the row.
    for (Index i = 0; step.format.ordered && i < step.inputs; ++i)
      to[i] = values[std::min<Index>(read<std::uint32_t>(order + 4 * i), depth - 1)];
  }
}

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

// Overwrites `values`. If `precise`, it may also write what rounding lost, and then returns true.
inline bool round_to_spans(const GroupedLayout& layout, bool precise, float* values, char* row,
                           char* remainder) {
  if (layout.format.codes == Codes::nf4) {
    std::memcpy(row, values, layout.depth * sizeof(float));
    return false;
  }
  return with_grouped_codes(layout.format, [&](auto code) {
    using Left = typename decltype(code)::Left;
    precise ? round_spans<Left, true>(layout, values, row)
            : round_spans<Left, false>(layout, values, row);
    const bool wide = precise && Left::kSize < 4;
    if (wide) round_spans<Left, true>(layout, values, remainder);
    return wide;
  });
}

// As int8 rounds a token, which keeps the step. So that of each span is one. `remainder` may be
// null.
__attribute__((noinline)) void round_nested(const GroupedLayout& layout, const float* values,
                                            float inverse, char* row, char* remainder) {
  const Index depth = layout.depth, size = layout.format.span;
  const auto round = [&](char* to, auto part) {
    Span* span = reinterpret_cast<Span*>(to + layout.left_size);
    for (Index first = 0; first < depth; first += size) {
      Words sum = {};
      for (Index i = first; i < std::min(first + size, depth); i += kLanes) {
        const Ints codes = round_to_ints(part(read<Floats>(values + i) * inverse));
        store_bytes(to + i, codes);
        sum += Words(codes);
      }
      *span++ = {1, float(std::int32_t(sum_lanes(sum)))};
    }
  };
  round(row, [](Floats exact) { return exact; });
  if (remainder) round(remainder, [](Floats exact) { return remainder_of(exact); });
}

}  // namespace
}  // namespace qcompile
