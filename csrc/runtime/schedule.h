// A program as qcompile/kernels/cpu/scheduling.py arranges it, and one call of it.
#pragma once

#include "runtime/steps.h"
#include "sampling/scans.h"

namespace qcompile {

// A view's place within its value, in elements.
struct Layout {
  Type type;
  std::vector<Size> shape;
  std::vector<Size> strides;
  Size offset;
  Size advance;  // How far the view moves for each sequence that lies before a block.
  QCOMPILE_FIELDS(Layout, type, shape, strides, offset, advance)
};

// Steps in a row. If the phase has `tokens`, its sequences do not interact, and any block of them
// can go through all the steps on its own.
struct Phase {
  std::vector<Step> steps;
  Size tokens;
  std::optional<View> wanted = {};  // Marks the tokens that take time, if not all do.
  QCOMPILE_FIELDS(Phase, steps, tokens, wanted)
};

// Values are numbered: the caller's, with the outputs first, then the team's scratch, then a
// block's.
struct Schedule {
  // Each is a sum of terms, and a term is a coefficient and the symbols that it multiplies. After
  // the call's own symbols comes the count of sequences in a block.
  std::vector<std::vector<std::vector<Index>>> polynomials;
  std::vector<Layout> layouts;
  std::vector<Phase> phases;
  Index symbols;
  Index given;  // How many addresses a call brings.
  std::vector<Size> output_bytes;
  std::vector<Size> team_bytes;
  std::vector<Size> block_bytes;
  Size sequences;
  Size work;  // About how many multiplications would take as long.
  QCOMPILE_FIELDS(Schedule, polynomials, layouts, phases, symbols, given, output_bytes, team_bytes,
                  block_bytes, sequences, work)
};

struct Call {
  std::vector<Index> symbols;
  std::vector<std::uintptr_t> addresses;
  int threads;
  // If not null, the calling thread asks this now and then. True ends the call with `Interrupted`.
  bool (*is_interrupted)() = nullptr;
  double* seconds = nullptr;  // If not null, gets the time of each step.
  // Whether the sequences are cut from a packed batch. One may then read the keys that another
  // appends, and a token's bits must not depend on where the cuts are.
  bool is_packed = false;
};

struct Interrupted {};

// A float weight of [rows, columns]. One of its strides is 1.
struct Matrix {
  std::uintptr_t address;
  Type type;
  Index rows;
  Index columns;
  Index row_stride;
  Index column_stride;
  QCOMPILE_FIELDS(Matrix, address, type, rows, columns, row_stride, column_stride)
};

// The entry points, compiled once per instruction set.
struct Target {
  // Returns false, having done nothing, if a view has no elements.
  bool (*run)(const Schedule&, const Call&);
  void (*pack)(const Matrix&, std::uintptr_t panels, int threads);
  void (*unpack)(std::uintptr_t panels, Index count, bool conditioned,
                 const std::vector<Index>& rows, const Matrix&);
  Scans scans;
};

}  // namespace qcompile
