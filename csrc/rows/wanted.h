// The rows that a step is asked for. Nothing depends on what its results hold in the others.
#pragma once

#include <algorithm>
#include <cstring>

#include "runtime/frame.h"

namespace qcompile {
namespace {

inline Index count_marked(const char* marks, Index size) {
  Index count = 0;
  for (Index i = 0; i < size; ++i) count += marks[i] != 0;
  return count;
}

// The wanted rows of a matrix, numbered from zero with no gaps. Without marks, all are wanted.
class WantedRows {
 public:
  static Index count(const std::optional<View>& marks, View matrix, const Frame& frame) {
    const Index rows = frame[matrix].shape[0];
    return marks ? count_marked(frame.address(*marks), rows) : rows;
  }

  WantedRows(const std::optional<View>& marks, const Frame& frame, Workspace& workspace) {
    if (!marks) return;
    const char* const is_wanted = frame.address(*marks);
    const Index size = frame[*marks].shape[0];
    Index* const rows = workspace.take<Index>(size);
    for (Index row = 0, count = 0; row < size; count += is_wanted[row++] != 0) rows[count] = row;
    rows_ = rows;
  }

  QCOMPILE_INLINE Index operator[](Index number) const { return rows_ ? rows_[number] : number; }

 private:
  const Index* rows_ = nullptr;
};

void run_step(const Clear& step, const Frame& frame) {
  const char* const is_wanted = frame.address(step.wanted);
  const Range rows = frame.team.share(frame[step.wanted].shape[0]);
  for (const View output : step.outputs) {
    for (Index index = rows.begin; index < rows.end; ++index) {
      if (is_wanted[index]) continue;
      const Row row = frame.row(output, index);
      std::memset(row.data, 0, row.size * size_of(row.type));
    }
  }
}

}  // namespace
}  // namespace qcompile
