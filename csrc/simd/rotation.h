// The Hadamard rotation, and how far the rotated values spread. qcompile/formats/rotation.py is the
// reference, and adds in the same order.
#pragma once

#include <array>
#include <type_traits>

#include "simd/elements.h"

namespace qcompile {
namespace {

constexpr Index kLargestBlock = 128;

// The largest power of two, up to 128, that divides `size`.
constexpr Index rotation_block(Index size) { return std::min(size & -size, kLargestBlock); }

// Calls `body` with the vectors in a block as a constant. `size` is a multiple of 16.
template <class Body>
QCOMPILE_INLINE auto with_block(Index size, Body body) {
  switch (rotation_block(size)) {
    case 16: return body(std::integral_constant<int, 16 / kLanes>{});
    case 32: return body(std::integral_constant<int, 32 / kLanes>{});
    case 64: return body(std::integral_constant<int, 64 / kLanes>{});
    default: return body(std::integral_constant<int, 128 / kLanes>{});
  }
}

// The Rudin-Shapiro sequence, whose transform is flat. Without it a mean, as after ReLU, would
// gather in one channel.
alignas(kCacheLine) constexpr std::array<float, kLargestBlock> kSigns = [] {
  std::array<float, kLargestBlock> signs{};
  for (unsigned i = 0; i < signs.size(); ++i) signs[i] = __builtin_parity(i & i >> 1) ? -1 : 1;
  return signs;
}();

template <int kDistance = 1, class Values>
QCOMPILE_INLINE Values mix_lanes(const Values& x) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    const Floats signs = (lane_numbers() & kDistance) != 0 ? splat(-1.f) : splat(1.f);
    return mix_lanes<2 * kDistance>(Values::of(
        [&](int i) { return fma(x[i], signs, swap_lanes<kDistance>(x[i], EachLane{})); }));
  }
}

template <int kBlock, int kDistance = 1, class Values>
QCOMPILE_INLINE Values mix_vectors(const Values& x) {
  if constexpr (kDistance == kBlock) {
    return x;
  } else {
    return mix_vectors<kBlock, 2 * kDistance>(Values::of(
        [&](int i) { return i & kDistance ? x[i ^ kDistance] - x[i] : x[i] + x[i ^ kDistance]; }));
  }
}

// Multiplies each block of `kBlock` vectors by the Hadamard matrix of ones and minus ones, in
// `batches` batches of `kCount` vectors. It calls `load(batch, i)` and `store(batch, i, vector)`.
// The two kinds of mixing use different pipelines, so one batch's lanes come before the last one's
// vectors.
template <int kBlock, int kCount, class Load, class Store>
QCOMPILE_INLINE void transform(Index batches, Load load, Store store) {
  const auto begin = [&](Index batch) __attribute__((always_inline)) {
    constexpr int kPart = std::min(kCount, kBatchVectors);
    Batch<kCount> x;
#pragma GCC unroll 8
    for (int first = 0; first < kCount; first += kPart) {
      const auto part = Batch<kPart>::of([&](int i) { return load(batch, first + i); });
      mix_lanes(part).for_each([&](int i, Floats y) { x.parts[first + i] = y; });
    }
    return x;
  };
  const auto end = [&](Index batch, const Batch<kCount>& x) __attribute__((always_inline)) {
    mix_vectors<kBlock>(x).for_each([&](int i, Floats y) { store(batch, i, y); });
  };
  if constexpr (kCount > kBatchVectors) {
    // There are no registers for two such batches.
    for (Index batch = 0; batch < batches; ++batch) end(batch, begin(batch));
  } else {
    Batch<kCount> last = begin(0);
    for (Index batch = 1; batch < batches; ++batch) {
      const Batch<kCount> next = begin(batch);
      end(batch - 1, last);
      last = next;
    }
    end(batches - 1, last);
  }
}

// Of one row, or of one row in each lane.
template <class Value>
struct SpreadOf {
  // Only the sum of squares is sure to have kept a NaN.
  static QCOMPILE_INLINE SpreadOf of(Value peak, Value squares, Index size) {
    return {squares == squares ? peak : squares, squares / float(size)};
  }

  Value peak;
  Value mean_square;
};
using Spread = SpreadOf<float>;
using Spreads = SpreadOf<Floats>;

// A row's peak and sum of squares in each lane. Joining the lanes is slow, so it is left to the
// caller, who can do it for several rows at once.
struct Extent {
  Floats peak = {};
  Floats squares = {};

  QCOMPILE_INLINE void add(Floats x) {
    peak = larger_magnitude(x, peak);
    squares = fma(x, x, squares);
  }

  QCOMPILE_INLINE Spread spread(Index size) const {
    return Spread::of(max_lanes(peak), sum_lanes(squares), size);
  }
};

// Gives `load` each block's first channel and a place in the block, and transforms what it returns.
template <class Load>
QCOMPILE_INLINE Extent transform_row(float* to, Index size, Load load) {
  // Two, since one would wait for itself.
  Extent halves[2];
  with_block(size, [&](auto block) {
    constexpr Index kSize = block * kLanes;
    transform<block, block>(
        size / kSize, [&](Index batch, int i) { return load(batch * kSize, i * kLanes); },
        [&](Index batch, int i, Floats x) {
          write(to + batch * kSize + i * kLanes, x);
          halves[i % 2].add(x);
        });
  });
  return {max(halves[0].peak, halves[1].peak), halves[0].squares + halves[1].squares};
}

// Transforming both sides of a product multiplies it by the block's size.
QCOMPILE_FLATTEN __attribute__((noinline)) void hadamard(const float* from, float* to, Index size) {
  transform_row(to, size, [from](Index first, int i) { return read<Floats>(from + first + i); });
}

// What a linear layer does to both of its operands. `factors` has one for each channel, in place of
// the signs. As many bytes as the row has are fetched from `ahead` meanwhile.
QCOMPILE_FLATTEN inline Extent rotate(const float* from, float* to, Index size,
                                      const float* factors = nullptr, const char* ahead = nullptr) {
  const float* const table = factors ? factors : kSigns.data();
  const Index advances = factors ? -1 : 0;
  if (!ahead) ahead = reinterpret_cast<const char*>(from);
  return transform_row(to, size, [=](Index first, int i) {
    if (4 * i % kCacheLine == 0) __builtin_prefetch(ahead + 4 * (first + i), 0, 2);
    return read<Floats>(from + first + i) * read<Floats>(table + (first & advances) + i);
  });
}

// Rotates kLanes consecutive rows. A short one alone would mostly wait for its own results.
QCOMPILE_FLATTEN __attribute__((noinline)) Spreads rotate_rows(const float* from, float* to,
                                                               Index size) {
  Floats peaks[kLanes], squares[kLanes];
  const auto note = [&](Index row, const Extent& extent) {
    peaks[row] = extent.peak, squares[row] = extent.squares;
  };
  if (size != rotation_block(size)) {
    for (int row = 0; row < kLanes; ++row)
      note(row, rotate(from + row * size, to + row * size, size));
  } else {
    with_block(size, [&](auto block) {
      constexpr int kRows = std::clamp(kBatchVectors / block, 1, kLanes), kCount = kRows * block;
      Extent extent;
      transform<block, kCount>(
          kLanes / kRows,
          [&](Index batch, int i) {
            return read<Floats>(from + (batch * kCount + i) * kLanes) *
                   read<Floats>(&kSigns[i % block * kLanes]);
          },
          [&](Index batch, int i, Floats x) {
            write(to + (batch * kCount + i) * kLanes, x);
            extent.add(x);
            if (i % block == block - 1) note(batch * kRows + i / block, std::exchange(extent, {}));
          });
    });
  }
  return Spreads::of(reduce_each(peaks, Larger{}), sum_each(squares), size);
}

}  // namespace
}  // namespace qcompile
