// The Python binding of steps.h.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <omp.h>
#include <pthread.h>

#include "runtime/snapshot.h"
#include "runtime/targets.h"

namespace nb = nanobind;

namespace qcompile {

namespace {

// Binds a struct whose constructor takes its fields in order.
template <class Struct, class... Fields>
void bind_struct(nb::module_& module, const char* name) {
  nb::class_<Struct>(module, name).def("__init__", [](Struct* self, Fields... fields) {
    new (self) Struct{fields...};
  });
}

void bind_steps(nb::module_& m) {
  using std::optional;
  nb::enum_<Type>(m, "Type")
      .value("float32", Type::float32)
      .value("bfloat16", Type::bfloat16)
      .value("float16", Type::float16)
      .value("bool", Type::boolean)
      .value("int8", Type::int8)
      .value("float8_e4m3fn", Type::float8_e4m3fn)
      .value("float8_e5m2", Type::float8_e5m2);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("silu", Activation::silu)
      .value("quick_gelu", Activation::quick_gelu);
  nb::enum_<Causal>(m, "Causal")
      .value("no", Causal::no)
      .value("from_start", Causal::from_start)
      .value("from_end", Causal::from_end);
  nb::enum_<Codes>(m, "Codes")
      .value("int8", Codes::int8)
      .value("uint4", Codes::uint4)
      .value("uint8", Codes::uint8)
      .value("fp8", Codes::fp8);
  bind_struct<Format, Codes, Index, Index, Type, bool, bool, bool>(m, "Format");
  bind_struct<Rows, Index, bool, Type, Index>(m, "Rows");
  bind_struct<Strided, Index, Type, Index>(m, "Strided");
  bind_struct<Columns, Rows, Index, Index>(m, "Columns");
  bind_struct<Rotary, Strided, Strided, Index>(m, "Rotary");
  bind_struct<Heads, decltype(Heads::source), Index, Index, optional<Rotary>>(m, "Heads");
  bind_struct<Pages, Index, Index, Index, Index, Index, Type, Index, Index, Index, Index, Index>(
      m, "Pages");
  bind_struct<Norm, bool, float, float, optional<Rows>, optional<Rows>>(m, "Norm");
  bind_struct<Product, Index, optional<Rows>>(m, "Product");
  bind_struct<Branch, Product, Activation, optional<Product>, optional<Rows>, Rows>(m, "Branch");
  bind_struct<LinearStep, Rows, optional<Norm>, optional<Rows>, std::vector<Branch>, Format, float>(
      m, "LinearStep");
  bind_struct<NormStep, Rows, Norm, Index, Rows>(m, "NormStep");
  bind_struct<RotaryStep, Heads, Rows>(m, "RotaryStep");
  bind_struct<AppendStep, Heads, Heads, Pages>(m, "AppendStep");
  bind_struct<DenseKeys, Heads, Heads>(m, "DenseKeys");
  bind_struct<Masking, optional<Strided>, optional<Strided>, float, Causal, bool>(m, "Masking");
  bind_struct<AttentionStep, Heads, decltype(AttentionStep::keys), Index, Masking, float, float,
              bool, Rows>(m, "AttentionStep");
  bind_struct<Program, std::vector<Step>, Index>(m, "Program");
  bind_struct<Matrix, std::uintptr_t, Type, Index, Index, Index, Index>(m, "Matrix");
}

}  // namespace
}  // namespace qcompile

NB_MODULE(_native, m) {
  using namespace qcompile;
  // Compiled graphs live in Dynamo's caches until the interpreter exits.
  nb::set_leak_warnings(false);
  // A child that inherits libgomp's pool waits for threads that it does not have. The parent
  // starts a new pool when it next needs one.
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

  bind_steps(m);
  const auto release_gil = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<Target>(m, "Target")
      .def(
          "unpack",
          [](const Target& target, std::uintptr_t panels, Index count, bool conditioned,
             const std::vector<Index>& rows,
             const Matrix& to) { target.unpack(panels, count, conditioned, rows, to); },
          release_gil)
      .def(
          "pack",
          [](const Target& target, const Matrix& weight, std::uintptr_t panels, int threads) {
            target.pack(weight, panels, threads);
          },
          release_gil)
      .def(
          "run",
          [](const Target& target, const Program& program, std::vector<std::uintptr_t> addresses,
             std::vector<Index> numbers, Index sequences, Index length, int threads) {
            target.run(program,
                       Call{std::move(addresses), std::move(numbers), sequences, length, threads});
          },
          release_gil);
  m.def("targets", targets);
  m.def("sweep", snapshot::sweep);
}
