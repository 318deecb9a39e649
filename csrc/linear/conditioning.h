// A weight's balance and float directions. qcompile/formats/conditioning.py says what they mean,
// and qcompile/formats/packing.py how they follow the panels.
#pragma once

#include "rows/norm.h"
#include "simd/tile.h"

namespace qcompile {
namespace {

constexpr int kMostDirections = 4;

class Conditioning {
 public:
  Conditioning() = default;

  // The header lies in the caller's bytes, so it cannot be trusted to stay within their room.
  Conditioning(const char* header, Index depth, Index panels)
      : parts_(std::min<std::uint32_t>(read<std::uint32_t>(header), 1 + kMostDirections)),
        balance_(header + kLine),
        depth_(depth),
        stride_(2 * depth + panels * kLine) {}

  explicit operator bool() const { return parts_ > 0; }
  int directions() const { return std::max(parts_ - 1, 0); }

  // Panels are padded to their full width.
  const char* loadings(int k, Index column) const { return direction(k) + 2 * depth_ + 4 * column; }

  Floats balance(Index channel) const { return at(balance_, channel); }

  // Writes a token's part along each direction, and what is left of it.
  void split(const float* values, float* rest, float* along) const {
    const Conditioning self = *this;
    const int count = directions();
    measure(values, along);
    for (Index i = 0; i < self.depth_; i += kLanes) {
      Floats x = read<Floats>(values + i);
      for (int k = 0; k < count; ++k) x = fma(at(self.direction(k), i), splat(-along[k]), x);
      write(rest + i, x);
    }
  }

  // Turns the remainder of one output channel into its weights.
  void restore(float* values, Index column) const {
    float along[kMostDirections];
    for (Index i = 0; i < depth_; i += kLanes)
      write(values + i, read<Floats>(values + i) * at(balance_, i));
    measure(values, along);
    for (int k = 0; k < directions(); ++k) {
      const Floats missing = splat(read<float>(loadings(k, column)) - along[k]);
      for (Index i = 0; i < depth_; i += kLanes)
        write(values + i, fma(at(direction(k), i), missing, read<Floats>(values + i)));
    }
  }

 private:
  static QCOMPILE_INLINE Floats at(const char* vector, Index i) {
    return BFloat16::load(vector + 2 * i);
  }
  const char* direction(int k) const { return balance_ + 2 * depth_ + k * stride_; }

  void measure(const float* values, float* along) const {
    for (int k = 0; k < directions(); ++k) {
      along[k] = sum_lanes(sum_terms(depth_, [values, vector = direction(k)](Floats sum, Index i) {
        return sum + read<Floats>(values + i) * at(vector, i);
      }));
    }
  }

  int parts_ = 0;
  const char* balance_ = nullptr;
  Index depth_ = 0;
  Index stride_ = 0;
};

}  // namespace
}  // namespace qcompile
