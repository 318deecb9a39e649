// Which pixels of a [sequence, row, column, channel] input each result's taps fall on.
#pragma once

#include "runtime/frame.h"

namespace qcompile {
namespace {

// A token is one position of the result. They are numbered as the result lies in memory.
class PatchReader {
 public:
  PatchReader(const Patches& patches, View input, const Frame& frame)
      : rows_(patches.rows),
        columns_(patches.columns),
        height_(frame.number(patches.height)),
        width_(frame.number(patches.width)),
        input_(frame[input]),
        data_(frame.address(input)) {}

  Index taps() const { return rows_.count * columns_.count; }

  Index channels() const { return input_.shape[3]; }

  // Whether a pixel is read more than twice, on average.
  bool overlap() const { return taps() > 2 * rows_.stride * columns_.stride; }

  // How many pixels lie from a patch's first to its last, row after row.
  Index reach() const {
    const auto span = [](const Taps& taps, Index size) {
      return std::min((taps.count - 1) * taps.dilation + 1, size);
    };
    return (span(rows_, input_.shape[1]) - 1) * input_.shape[2] + span(columns_, input_.shape[2]);
  }

  // Calls `body(tap, pixel, its number)` for each tap that is not on the padding. Pixels are
  // numbered row after row, through all images.
  template <class Body>
  QCOMPILE_INLINE void for_each_tap(Index token, Body body) const {
    const Corner corner = corner_of(token);
    for (Index i = 0; i < rows_.count; ++i) {
      char* const row = row_at(corner, i);
      if (!row) continue;
      const Index line = corner.sequence * input_.shape[1] + corner.row + i * rows_.dilation;
      for_each_in_row(corner, row,
                      [&, first = line * input_.shape[2] + corner.column](Index j, Row x) {
                        body(i * columns_.count + j, x, first + j * columns_.dilation);
                      });
    }
  }

  // Copies `count` pixels by their numbers, with zeros for those past the last image.
  QCOMPILE_INLINE void read_pixels(Index first, Index count, float* to) const {
    const Index height = input_.shape[1], width = input_.shape[2], size = channels();
    for (Index line = first / width, column = first % width; count > 0; ++line, column = 0) {
      if (line == input_.shape[0] * height) return void(std::fill_n(to, count * size, 0.f));
      char* const row =
          data_ + line / height * input_.strides[0] + line % height * input_.strides[1];
      for (; column < width && count > 0; ++column, --count, to += size)
        pixel(row, column).copy_to(to, size);
    }
  }

  // Gives some channels of each tap in turn, and then zeros up to `size` floats. They are in
  // `buffer`, which needs room for one more vector, unless the input has them so already.
  QCOMPILE_INLINE const float* read(Index token, Range channels, Index size, float* buffer) const {
    const Corner corner = corner_of(token);
    const Index run = columns_.count * channels.size();
    const bool is_one_run =
        corner.column >= 0 && corner.column + columns_.count <= input_.shape[2] &&
        (columns_.count == 1 ||
         (columns_.dilation == 1 && input_.strides[2] == channels.size() * size_of(input_.type)));
    float* to = buffer;
    for (Index i = 0; i < rows_.count; ++i, to += run) {
      char* const row = row_at(corner, i);
      if (row && is_one_run) {
        const Row values = pixel(row, corner.column).slice(channels.begin, run);
        if (values.is_plain(size)) return reinterpret_cast<const float*>(values.data);
        copy(values, to);
        continue;
      }
      std::fill_n(to, run, 0.f);
      if (!row) continue;
      for_each_in_row(corner, row, [&](Index j, Row x) {
        copy(x.slice(channels.begin, channels.size()), to + j * channels.size());
      });
    }
    std::fill(to, buffer + size, 0.f);
    return buffer;
  }

  // The one pixel of a patch that its neighbours before it have not read. Null data on the padding.
  QCOMPILE_INLINE Row last_pixel(Index token) const {
    const Corner corner = corner_of(token);
    char* const row = row_at(corner, rows_.count - 1);
    const Index column = corner.column + (columns_.count - 1) * columns_.dilation;
    return row && column >= 0 && column < input_.shape[2] ? pixel(row, column) : Row{};
  }

 private:
  // The first tap's place, which may be on the padding.
  struct Corner {
    Index sequence;
    Index row;
    Index column;
  };

  QCOMPILE_INLINE Corner corner_of(Index token) const {
    const Index line = token / width_;
    return {line / height_, line % height_ * rows_.stride - rows_.before,
            token % width_ * columns_.stride - columns_.before};
  }

  // Null on the padding.
  QCOMPILE_INLINE char* row_at(const Corner& corner, Index tap) const {
    const Index row = corner.row + tap * rows_.dilation;
    return row >= 0 && row < input_.shape[1]
               ? data_ + corner.sequence * input_.strides[0] + row * input_.strides[1]
               : nullptr;
  }

  QCOMPILE_INLINE Row pixel(char* row, Index column) const {
    return {row + column * input_.strides[2], input_.type, input_.shape[3]};
  }

  template <class Body>
  QCOMPILE_INLINE void for_each_in_row(const Corner& corner, char* row, Body body) const {
    for (Index j = 0, at = corner.column; j < columns_.count; ++j, at += columns_.dilation) {
      if (at >= 0 && at < input_.shape[2]) body(j, pixel(row, at));
    }
  }

  // May write zeros up to the end of the last vector.
  static QCOMPILE_INLINE void copy(Row from, float* to) {
    if (!from.is_plain(kLanes)) return from.copy_to(to, round_up(from.size, kLanes));
    // A last vector that overlaps the one before is much cheaper than a partial one.
    const Index last = from.size - kLanes;
    for (Index i = 0; i < last; i += kLanes) write(to + i, Float32::load(from.data + 4 * i));
    write(to + last, Float32::load(from.data + 4 * last));
  }

  const Taps rows_;
  const Taps columns_;
  const Index height_;
  const Index width_;
  const Geometry input_;
  char* const data_;
};

}  // namespace
}  // namespace qcompile
