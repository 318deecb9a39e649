// The first token of a head whose keys are too large for 8 bits. qcompile/formats/anchors.py says
// what its bits mean, and is the reference.
#pragma once

#include "simd/quantize.h"

namespace qcompile {
namespace {

// Where one token's key or value lies.
struct Slot {
  char* data;
  float* scale;
};

// `values` are padded with zeros.
QCOMPILE_INLINE float peak_of(const float* values, Index size) {
  Ints peak = {};
  for (Index i = 0; i < size; i += kLanes)
    peak = max(peak, magnitude_bits(read<Floats>(values + i)));
  return bit_cast<float>(max_lanes(peak));
}

// How many channels of an int8 key are rotated together.
constexpr Index key_block(Index size) { return size % 16 == 0 ? rotation_block(size) : 1; }

class Anchor {
 public:
  Anchor(Slot key, Slot value, Index size) : key_(key), value_(value), size_(size) {}

  // Whether a first key, not yet rotated, is large enough to be an anchor.
  static bool is_wanted(const float* key, Index size) {
    Floats squares = {};
    for (Index i = 0; i < size; i += kLanes)
      squares += read<Floats>(key + i) * read<Floats>(key + i);
    return sum_lanes(squares) >= 16.f * size;
  }

  void write(const float* key, const float* value) const {
    const float key_step = step_for(peak_of(key, size_), Int8::kLargest),
                value_step = step_for(peak_of(value, size_), Int8::kLargest);
    *key_.scale = -key_step;
    *value_.scale = value_step;
    const int bits = borrowed_bits(), low = low_bits();
    for (Index i = 0; i < size_; i += kLanes) {
      const Ints fine = round_to_ints(read<Floats>(key + i) * (1.f / key_step) * float(1 << bits));
      const Ints coarse = round_to_ints(read<Floats>(value + i) * (1.f / value_step));
      store<Int8>(key_.data + i, size_ - i, to_floats(fine >> bits));
      store<Int8>(value_.data + i, size_ - i, to_floats((coarse & ~low) | (fine & low)));
    }
  }

  // One vector of channels. Lanes past the last channel are zero.
  QCOMPILE_INLINE Floats key(Index i) const {
    const Floats fraction = to_floats(value_codes(i) & low_bits()) / float(low_bits() + 1);
    return (load<Int8>(key_.data + i, size_ - i) + fraction) * -*key_.scale;
  }

  QCOMPILE_INLINE Floats value(Index i) const {
    const Floats middle = to_floats(value_codes(i) & ~low_bits()) + 0.5f * low_bits();
    return lane_numbers() < int(size_ - i) ? middle * *value_.scale : Floats{};
  }

 private:
  int borrowed_bits() const {
    const float size = *key_.scale * *key_.scale * key_block(size_);
    return 1 + (size >= 0x1p-5f) + (size >= 0x1p-3f) + (size >= 0x1p-2f);
  }
  int low_bits() const { return (1 << borrowed_bits()) - 1; }

  QCOMPILE_INLINE Ints value_codes(Index i) const {
    return round_to_ints(load<Int8>(value_.data + i, size_ - i));
  }

  Slot key_;
  Slot value_;
  Index size_;
};

}  // namespace
}  // namespace qcompile
