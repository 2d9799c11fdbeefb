// Small helpers over the Python C API.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

// An interned Python string, made once at each place that names it.
#define MOED_KEY(text)                                             \
  nanobind::handle([] {                                            \
    static PyObject* const key = PyUnicode_InternFromString(text); \
    return key;                                                    \
  }())

namespace moed::python {

namespace nb = nanobind;

template <class... Pieces>
[[noreturn]] void Raise(PyObject* type, const Pieces&... pieces) {
  const std::string message = absl::StrCat(pieces...);
  // A message may quote a path or a file that is not UTF-8.
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(message.data(), message.size(), "replace"));
  PyErr_SetObject(type, text.ptr());
  throw nb::python_error();
}

inline void Check(const absl::Status& status) {
  if (status.ok()) return;
  if (absl::IsNotFound(status)) Raise(PyExc_FileNotFoundError, status.message());
  Raise(absl::IsInvalidArgument(status) ? PyExc_ValueError : PyExc_RuntimeError, status.message());
}

template <class T>
T Checked(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Lets other Python threads run meanwhile, so `work` must touch no Python object.
auto WithoutGil(const auto& work) {
  const nb::gil_scoped_release unlocked;
  return work();
}

// Takes the new reference that a C function returned, or throws the error that it set.
inline nb::object Own(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Null where the key is missing or its value is None.
inline nb::handle Find(nb::handle dict, nb::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  return value == Py_None ? nullptr : value;
}

// Valid while `text` lives.
inline std::string_view TextOf(nb::handle text) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (data == nullptr) throw nb::python_error();
  return {data, static_cast<size_t>(size)};
}

inline std::string TypeOf(nb::handle value) { return Py_TYPE(value.ptr())->tp_name; }

}  // namespace moed::python
