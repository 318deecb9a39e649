// The threads of one call, and how they share its work.
#pragma once

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "runtime/thread_pool.h"
#include "simd/simd.h"

namespace qcompile {
namespace {

struct Range {
  Index begin;
  Index end;

  Index size() const { return end - begin; }
  Range shifted(Index by) const { return {begin + by, end + by}; }
  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // The smallest range around this one whose ends are multiples of `step`.
  Range aligned(Index step) const { return {begin / step * step, round_up(end, step)}; }
  Range part(Index index, Index count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

// Spins, where OpenMP's barrier makes a system call: a decoding step crosses hundreds.
class Barrier {
 public:
  struct Abandoned {};

  // Throws once all have arrived, if one of them has left for good. A long wait calls `meanwhile`.
  template <class Meanwhile>
  void wait(int threads, Meanwhile meanwhile) {
    const Index round = arrive(threads);
    for (int spins = 0; round_.load(std::memory_order_acquire) == round;) {
      // After some tens of microseconds the others may be waiting for this core.
      if (spins < 2000) {
        ++spins;
        pause();
      } else {
        meanwhile();
        std::this_thread::yield();
      }
    }
    if (last_round_.load(std::memory_order_relaxed) == round) throw Abandoned{};
  }

  void abandon(int threads) {
    last_round_ = round_.load();
    arrive(threads);
  }

 private:
  // Leaves the core to its other hardware thread, which may be the one that is still at work.
  static QCOMPILE_INLINE void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    // `yield` takes no time on most cores.
    asm volatile("isb");
#endif
  }

  Index arrive(int threads) {
    const Index round = round_.load(std::memory_order_relaxed);
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) == threads - 1) {
      arrived_.store(0, std::memory_order_relaxed);
      round_.store(round + 1, std::memory_order_release);
    }
    return round;
  }

  alignas(64) std::atomic<int> arrived_{0};
  alignas(64) std::atomic<Index> round_{0};
  std::atomic<Index> last_round_{-1};
};

// Work that its owner takes from the front, and threads that have finished theirs from the back.
// Cores differ in speed, by design or because of their neighbours.
class Queue {
 public:
  Queue(Range range, bool is_shared)
      : left_(Left{std::int32_t(range.begin), std::int32_t(range.end)}), is_shared_(is_shared) {}

  void refill(Range range) {
    left_.store({std::int32_t(range.begin), std::int32_t(range.end)}, std::memory_order_relaxed);
  }

  // Each gives one task, or none if nothing is left.
  Range take_first() {
    return take([](Range left) { return Range{left.begin, left.begin + 1}; });
  }
  Range take_last() {
    return take([](Range left) { return Range{left.end - 1, left.end}; });
  }

 private:
  template <class Pick>
  Range take(Pick pick) {
    Left left = left_.load(std::memory_order_relaxed);
    while (left.begin < left.end) {
      const Range piece = pick(Range{left.begin, left.end});
      const Left rest = piece.begin == left.begin ? Left{std::int32_t(piece.end), left.end}
                                                  : Left{left.begin, std::int32_t(piece.begin)};
      // A locked instruction would wait for the stores before it.
      if (!is_shared_) return left_.store(rest, std::memory_order_relaxed), piece;
      if (left_.compare_exchange_weak(left, rest, std::memory_order_relaxed)) return piece;
    }
    return {0, 0};
  }

  struct alignas(8) Left {
    std::int32_t begin;
    std::int32_t end;
  };
  alignas(64) std::atomic<Left> left_;
  const bool is_shared_;
};

struct Team {
  struct alignas(64) Member {
    std::atomic<void*> offer{nullptr};  // Work that the others may help with.
    Index tickets_dealt = 0;
    Queue tasks{{0, 0}, true};
  };

  struct Shared {
    explicit Shared(int threads) : members(threads) {}

    Barrier barrier;
    alignas(64) std::atomic<Index> tickets{0};
    void* pointer = nullptr;
    std::vector<Member> members;
  };

  int index = 0;
  int size = 1;
  Shared* shared = nullptr;

  Range share(Index count) const { return Range{0, count}.part(index, size); }

  template <class Meanwhile>
  void wait(Meanwhile meanwhile) const {
    if (size > 1) shared->barrier.wait(size, meanwhile);
  }
  void wait() const {
    wait([] {});
  }

  // Runs each task on whichever thread is free. A barrier must come before the next call.
  template <class Task>
  void deal(Index count, Task task) const {
    if (size == 1) {
      for (Index i = 0; i < count; ++i) task(i);
      return;
    }
    Index& dealt = shared->members[index].tickets_dealt;
    for (Index i; (i = shared->tickets++ - dealt) < count;) task(i);
    dealt += count + size;
  }

  // Calls `body` with the few threads that this one helps, once it has done its own work.
  template <class Body>
  void for_each_neighbour(Body body) const {
    for (int step = 1; step < std::min(size, 4); ++step)
      body(shared->members[(index + step) % size]);
  }

  // As `deal`, but a thread's tasks are consecutive for as long as its own share lasts.
  template <class Task>
  void divide(Index count, Task task) const {
    if (size == 1) return deal(count, task);
    Queue& own = shared->members[index].tasks;
    own.refill(share(count));
    for (Range taken; (taken = own.take_first()).size() > 0;) task(taken.begin);
    for_each_neighbour([&](Member& other) {
      for (Range taken; (taken = other.tasks.take_last()).size() > 0;) task(taken.begin);
    });
  }

  // Gives every thread the first one's pointer.
  template <class Value>
  Value* broadcast(Value* pointer) const {
    if (size == 1) return pointer;
    if (index == 0) shared->pointer = pointer;
    wait();
    return static_cast<Value*>(shared->pointer);
  }
};

template <class Body>
void run_team(int threads, Body body) {
  if (threads == 1) return body(Team{});
  Team::Shared shared(threads);
  std::exception_ptr failure;
  std::atomic<bool> has_failed{false};
  ThreadPool::of_torch().run(threads, [&](int index, int size) {
    try {
      body(Team{index, size, &shared});
    } catch (const Barrier::Abandoned&) {
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
      shared.barrier.abandon(size);
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace
}  // namespace qcompile
