// Fills the structs of steps.h and schedule.h from dicts, field by name.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "runtime/schedule.h"

namespace qcompile::from_python {

namespace nb = nanobind;

// Takes the first of a macro's comma-separated arguments off the front.
inline std::string_view next_name(std::string_view& names) {
  const std::string_view name = names.substr(0, names.find(','));
  names.remove_prefix(std::min(name.size() + 2, names.size()));
  return name;
}

template <class Value>
void fill(nb::handle source, Value& value);

template <class Value>
void fill(nb::handle source, std::vector<Value>& values);

template <class Value>
void fill(nb::handle source, std::optional<Value>& value) {
  if (!source.is_none()) fill(source, value.emplace());
}

template <class... Kinds>
void fill(nb::handle source, std::variant<Kinds...>& value) {
  const nb::object name = source["kind"];
  const auto kind = nb::cast<std::string_view>(name);
  if (!((kind == Kinds::kKind && (fill(source, value.template emplace<Kinds>()), true)) || ...))
    throw std::invalid_argument("there is no native " + std::string(kind));
}

template <class Value>
void fill(nb::handle source, std::vector<Value>& values) {
  values.reserve(nb::len(source));
  for (const nb::handle item : source) fill(item, values.emplace_back());
}

template <class Value>
void fill(nb::handle source, Value& value) {
  if constexpr (std::is_arithmetic_v<Value>) {
    value = nb::cast<Value>(source);
  } else if constexpr (std::is_enum_v<Value>) {
    const auto wanted = nb::cast<std::string_view>(source);
    std::string_view names = names_of(value);
    for (int member = 0; !names.empty(); ++member) {
      if (next_name(names) == wanted) return void(value = Value(member));
    }
    throw std::invalid_argument(std::string(wanted) + " is not among " + names_of(value));
  } else {
    if constexpr (std::is_same_v<Value, Size>) {
      if (nb::isinstance<nb::int_>(source)) return fill(source, value.constant);
    }
    value.fields([&](std::string_view names, auto&... fields) {
      const auto field = [&] { return nb::object(source[std::string(next_name(names)).c_str()]); };
      (fill(field(), fields), ...);
    });
  }
}

template <class Value>
Value read(nb::handle source) {
  Value value{};
  fill(source, value);
  return value;
}

}  // namespace qcompile::from_python
