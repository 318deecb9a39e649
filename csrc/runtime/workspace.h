// The memory that each thread keeps between calls.
#pragma once

#include <memory>
#include <new>
#include <vector>

#include "runtime/os.h"
#include "simd/simd.h"

namespace qcompile {
namespace {

constexpr Index kHugePage = 2 << 20;

// Fresh memory otherwise faults on each 4 kB, which can cost more than computing its content.
inline void ask_for_huge_pages(void* data, Index size) {
  const auto start = reinterpret_cast<Index>(data);
  const Index first = round_up(start, kHugePage), end = (start + size) / kHugePage * kHugePage;
  if (first < end) os::use_huge_pages(reinterpret_cast<void*>(first), end - first);
}

// Uninitialized memory, valid for this object's scope. A thread's n-th live request reuses its
// n-th block, so that a warm call takes no page fault.
class Workspace {
 public:
  Workspace() : pool_(thread_pool()), first_(pool_.used) {}
  Workspace(const Workspace&) = delete;

  ~Workspace() {
    for (; pool_.used > first_; --pool_.used) {
      Block& block = pool_.blocks[pool_.used - 1];
      if (block.size > kLargestKept) block = {};
    }
  }

  template <class Value>
  Value* take(Index count) {
    return static_cast<Value*>(take_bytes(count * Index{sizeof(Value)}));
  }

 private:
  __attribute__((noinline)) void* take_bytes(Index size) {
    if (pool_.used == pool_.blocks.size()) pool_.blocks.emplace_back();
    Block& block = pool_.blocks[pool_.used++];
    if (block.size < size) block = allocate(size);
    return block.data.get();
  }

#ifdef QCOMPILE_SANITIZE
  // The sanitizer sees only what goes past the end of an allocation.
  static constexpr Index kLargestKept = 0;
#else
  static constexpr Index kLargestKept = 128 << 20;
#endif

  struct Free {
    std::align_val_t alignment;
    void operator()(void* data) const { ::operator delete(data, alignment); }
  };
  struct Block {
    std::unique_ptr<void, Free> data;
    Index size = 0;
  };
  struct Pool {
    std::vector<Block> blocks;
    std::size_t used = 0;
  };

  static Pool& thread_pool() {
    static thread_local Pool pool;
    return pool;
  }

  static Block allocate(Index size) {
    const Index alignment = size >= kHugePage / 4 ? kHugePage : 4096;
    if (kLargestKept > 0) size = round_up(size, alignment);
    // The sanitizer ends the process where the other form would throw.
    void* const data = ::operator new(size, std::align_val_t(alignment), std::nothrow);
    if (!data) throw std::bad_alloc();
    ask_for_huge_pages(data, size);
    return {std::unique_ptr<void, Free>(data, {std::align_val_t(alignment)}), size};
  }

  Pool& pool_;
  std::size_t first_;
};

}  // namespace
}  // namespace qcompile
