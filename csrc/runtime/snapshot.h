// Whether Python objects are still as a snapshot found them. qcompile/facts/snapshot.py
// takes the snapshot, and says what each of its lists holds.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

namespace qcompile::snapshot {

namespace nb = nanobind;

// Between calls a model's weights push every object out of the CPU's caches, so the sweep takes as
// long as its misses do. Fetching this many rows ahead overlaps them.
constexpr int kRowsAhead = 24;

// Whether `holds` is true of each row of a flat list.
template <int kWidth, class Holds>
bool all_rows(const nb::list& rows, Holds holds) {
  for (Py_ssize_t i = 0; i + kWidth <= PyList_GET_SIZE(rows.ptr()); i += kWidth) {
    if (const Py_ssize_t ahead = i + kRowsAhead * kWidth; ahead < PyList_GET_SIZE(rows.ptr())) {
      __builtin_prefetch(PyList_GET_ITEM(rows.ptr(), ahead) + 1);  // just past its header
    }
    if (!holds(&PyList_GET_ITEM(rows.ptr(), i))) return false;
  }
  return true;
}

// Takes over a new reference. A lookup that raised found something else, unless it was interrupted.
inline bool is_same(PyObject* found, PyObject* expected) {
  if (!found) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    PyErr_Clear();
  }
  Py_XDECREF(found);
  return found == expected;
}

inline bool has_items(PyObject* list, PyObject* items) {
  if (PyList_GET_SIZE(list) != PyList_GET_SIZE(items)) return false;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(items); ++i) {
    if (PyList_GET_ITEM(list, i) != PyList_GET_ITEM(items, i)) return false;
  }
  return true;
}

inline bool has_keys(PyObject* dict, PyObject* keys) {
  if (PyDict_GET_SIZE(dict) != PyList_GET_SIZE(keys)) return false;
  PyObject* key;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &key, nullptr); ++i) {
    if (key != PyList_GET_ITEM(keys, i)) return false;
  }
  return true;
}

// Up to Python 3.11 every write gives a dict a new version. Zero means that there is none.
inline std::uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030C0000
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#else
  return 0;
#endif
}

// `matched` is the dict's version when it was last found to have these keys and entries.
inline bool has_contents(PyObject* dict, PyObject* keys, PyObject* entries,
                         std::uint64_t& matched) {
  const std::uint64_t version = version_of(dict);
  if (version != 0 && version == matched) return true;
  const auto has_entry = [&](PyObject** row) { return PyDict_GetItem(dict, row[0]) == row[1]; };
  if (keys != Py_None && !has_keys(dict, keys)) return false;
  if (!all_rows<2>(nb::borrow<nb::list>(entries), has_entry)) return false;
  matched = version;
  return true;
}

// Returns the values now found at `tensors`, or None if anything else has changed.
inline nb::object sweep(nb::list types, nb::list namespaces, nb::list attributes, nb::list lists,
                        nb::list dicts, nb::list tensors, nb::bytearray versions) {
  if (versions.size() < dicts.size() / 3 * sizeof(std::uint64_t)) {
    throw nb::value_error("each dict needs 8 bytes for its version");
  }
  auto* matched = static_cast<std::uint64_t*>(versions.data());
  nb::list found;
  const auto has_type = [](PyObject** row) {
    return reinterpret_cast<PyObject*>(Py_TYPE(row[0])) == row[1];
  };
  const auto has_namespace = [](PyObject** row) {
    return is_same(PyObject_GenericGetDict(row[0], nullptr), row[1]);
  };
  const auto has_attribute = [](PyObject** row) {
    return is_same(PyObject_GetAttr(row[0], row[1]), row[2]);
  };
  const auto is_same_list = [](PyObject** row) { return has_items(row[0], row[1]); };
  const auto is_same_dict = [&](PyObject** row) {
    return has_contents(row[0], row[1], row[2], *matched++);
  };
  const auto collect = [&](PyObject** row) {
    PyObject* tensor = PyDict_GetItem(row[0], row[1]);
    if (tensor) found.append(nb::handle(tensor));
    return tensor != nullptr;
  };
  const bool is_unchanged = all_rows<2>(types, has_type) && all_rows<3>(dicts, is_same_dict) &&
                            all_rows<2>(namespaces, has_namespace) &&
                            all_rows<2>(lists, is_same_list) &&
                            all_rows<3>(attributes, has_attribute) && all_rows<2>(tensors, collect);
  return is_unchanged ? nb::object(found) : nb::none();
}

}  // namespace qcompile::snapshot
