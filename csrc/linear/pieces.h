// How a thread's panels are cut into the pieces that it multiplies at once.
#pragma once

#include "linear/streams.h"
#include "linear/tokens.h"

namespace qcompile {
namespace {

// The weights that a thread reads next, and so fetches while it multiplies the present ones.
struct Ahead {
  Panels product;
  const char* gate;
};

// Panels of one branch: neighbours that fill a tile, or one from each stream.
struct Piece {
  const Branch* branch;
  Index first;
  Index count;
  Index step;
};

// The pieces of a run of the panels of all branches end to end.
class Pieces {
 public:
  Pieces() = default;
  Pieces(const Linear& step, Range panels, bool streamed)
      : step_(&step), panels_(panels), streamed_(streamed) {
    for (const Branch& branch : step.branches) {
      size_ += count_of(panels.within({0, panel_count(branch)}));
      panels = panels.shifted(-panel_count(branch));
    }
  }

  Index size() const { return size_; }
  bool streamed() const { return streamed_; }

  // Past the end is an empty piece.
  Piece operator[](Index index) const {
    Range panels = panels_;
    for (const Branch& branch : step_->branches) {
      const Range own = panels.within({0, panel_count(branch)});
      const Index count = count_of(own);
      if (index < count) {
        const Index first = own.begin + index * (streamed_ ? 1 : kTilePanels);
        return streamed_ ? Piece{&branch, first, ceil_div(own.end - first, count), count}
                         : Piece{&branch, first, std::min<Index>(own.end - first, kTilePanels), 1};
      }
      index -= count;
      panels = panels.shifted(-panel_count(branch));
    }
    return {&step_->branches.back(), 0, 0, 1};
  }

 private:
  Index count_of(Range panels) const {
    const Index size = std::max<Index>(panels.size(), 0);
    return streamed_ ? ceil_div(size, kStreams) : ceil_div(size, kTilePanels);
  }

  const Linear* step_;
  Range panels_;
  bool streamed_;
  Index size_ = 0;
};

}  // namespace
}  // namespace qcompile
