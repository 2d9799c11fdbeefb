#include "moed/python/native/options.h"

#include <structmember.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "moed/python/native/tensors.h"

namespace moed::python {
namespace {

[[noreturn]] void Refuse(PyObject* type, OptionPath path, nb::handle value,
                         const std::string& expected) {
  constexpr size_t kMostShown = 64;
  PyErr_Clear();
  const std::string shown(TextOf(nb::repr(value)).substr(0, kMostShown));
  const std::string group = path.group == nullptr ? "" : absl::StrCat(path.group, ".");
  Raise(type, group, path.name, ": is ", shown, "; expected ", expected);
}

}  // namespace

void Read(OptionPath path, nb::handle value, int& option) {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (PyBool_Check(value.ptr()) || (number == -1 && PyErr_Occurred() != nullptr)) {
    Refuse(PyExc_TypeError, path, value, "an integer");
  }
  option = static_cast<int>(number);
  if (overflow != 0 || option != number) Refuse(PyExc_ValueError, path, value, "32 bits at most");
}

void Read(OptionPath path, nb::handle value, float& option) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) Refuse(PyExc_TypeError, path, value, "a number");
  option = static_cast<float>(number);
}

void Read(OptionPath path, nb::handle value, bool& option) {
  const auto equals = [&](PyObject* flag) {
    return PyObject_RichCompareBool(value.ptr(), flag, Py_EQ) == 1;
  };
  option = value.is(Py_True) || !equals(Py_False);
  if (option && !equals(Py_True)) Refuse(PyExc_TypeError, path, value, "True or False");
}

void Read(OptionPath path, nb::handle value, DType& option) {
  option = DTypeNamed(TextOf(value));
  if (option == DType::kNone) Refuse(PyExc_ValueError, path, value, "a dtype that an op takes");
}

size_t IndexOfName(OptionPath path, nb::handle value, std::span<const char* const> names) {
  const bool is_text = nb::isinstance<nb::str>(value);
  const auto found = is_text ? std::ranges::find(names, TextOf(value)) : names.end();
  if (found != names.end()) return found - names.begin();
  std::string expected = "one of";
  for (const char* name : names) expected.append(" '").append(name).append("'");
  Refuse(is_text ? PyExc_ValueError : PyExc_TypeError, path, value, expected);
}

void RefuseGroup(OptionPath path, nb::handle value, std::string_view expected) {
  Refuse(PyExc_TypeError, path, value, "a moed." + std::string(expected));
}

nb::object OptionKey::In(nb::handle owner) {
  if (owner.type().is(type_)) {
    return nb::steal(PyMember_GetOne(reinterpret_cast<const char*>(owner.ptr()), slot_));
  }
  if (!type_) {
    const nb::object member = nb::getattr(owner.type(), key_, nb::none());
    if (Py_IS_TYPE(member.ptr(), &PyMemberDescr_Type)) {
      type_ = owner.type().inc_ref();
      slot_ = reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member;
    }
  }
  return nb::steal(PyObject_GetAttr(owner.ptr(), key_.ptr()));
}

double Widen(float value) {
  std::array<char, 32> text = {};
  const char* end = std::to_chars(text.begin(), text.end(), value).ptr;
  double wide = 0;
  std::from_chars(text.data(), end, wide);
  return wide;
}

}  // namespace moed::python
