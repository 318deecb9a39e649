// The Python binding of schedule.h.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <utility>

#include "runtime/from_python.h"
#include "runtime/snapshot.h"
#include "runtime/targets.h"
#include "runtime/thread_pool.h"
#include "sampling/binding.h"

namespace nb = nanobind;

namespace qcompile {
namespace {

// Runs Python's signal handlers. An exception that one of them raises stays set.
bool handle_signals() {
  nb::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

// For the calls that this thread makes.
thread_local bool is_packed = false;

struct Executable {
  Target target;
  Schedule schedule;

  // `constants` has the last addresses, which a binding resolved once. With `timed`, the result is
  // the seconds of each step. It is None if the call has no elements.
  nb::object run(std::vector<Index> symbols, std::vector<std::uintptr_t> addresses,
                 const nb::bytes& constants, int threads, bool is_main_thread, bool timed) const {
    const std::size_t first = addresses.size(), count = constants.size() / sizeof addresses[0];
    if (Index(first + count) != schedule.given || Index(symbols.size()) != schedule.symbols)
      throw std::invalid_argument("the program takes other counts of tensors and sizes");
    addresses.resize(first + count);
    std::memcpy(addresses.data() + first, constants.data(), count * sizeof addresses[0]);
    std::vector<double> seconds;
    for (const Phase& phase : schedule.phases)
      seconds.resize(seconds.size() + timed * phase.steps.size());
    const Call call{std::move(symbols),
                    std::move(addresses),
                    threads,
                    is_main_thread ? handle_signals : nullptr,
                    timed ? seconds.data() : nullptr,
                    is_packed};
    bool has_run;
    try {
      nb::gil_scoped_release released;
      has_run = target.run(schedule, call);
    } catch (const Interrupted&) {
      throw nb::python_error();
    }
    return has_run ? nb::cast(seconds) : nb::none();
  }
};

void pack(const Target& target, nb::handle weight, std::uintptr_t panels, int threads) {
  const auto matrix = from_python::read<Matrix>(weight);
  nb::gil_scoped_release released;
  target.pack(matrix, panels, threads);
}

void unpack(const Target& target, std::uintptr_t panels, Index count, bool conditioned,
            const std::vector<Index>& rows, nb::handle to) {
  const auto matrix = from_python::read<Matrix>(to);
  nb::gil_scoped_release released;
  target.unpack(panels, count, conditioned, rows, matrix);
}

}  // namespace
}  // namespace qcompile

NB_MODULE(_native, m) {
  using namespace qcompile;
  // Compiled graphs live in Dynamo's caches until the interpreter exits.
  nb::set_leak_warnings(false);
  // Without a pool, the import fails and no call does.
  ThreadPool::of_torch();
  os::before_fork([] { ThreadPool::of_torch().release_threads(); });

  sampling::bind(m.def_submodule("sampling"));
  nb::class_<Executable>(m, "Executable").def("run", &Executable::run);
  nb::class_<Target>(m, "Target")
      .def_ro("scans", &Target::scans)
      .def("pack", pack)
      .def("unpack", unpack)
      .def("load", [](const Target& target, nb::handle schedule) {
        return Executable{target, from_python::read<Schedule>(schedule)};
      });
  m.def("targets", targets);
  m.def("sweep", snapshot::sweep);
  m.def("release_threads", [] { ThreadPool::of_torch().release_threads(); });
  m.def("set_packed", [](bool value) { return std::exchange(is_packed, value); });
}
