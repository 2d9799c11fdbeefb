// Reads any op's options from the dictionary of a call's arguments. One that is missing or None
// keeps its default. Only types are checked here; values are for the op's Describe.
#pragma once

#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "moed/kernels/core/dtype.h"
#include "moed/kernels/core/options.h"
#include "moed/python/native/python.h"

struct PyMemberDef;

namespace moed::python {

// An option's name for errors, such as "router.top_k".
struct OptionPath {
  const char* group;  // null for an argument of the op itself
  const char* name;
};

// Finds one option in a call's arguments or in a group's object. The package's dataclasses have
// slots, and the key remembers its slot: looking up a Router's options by name took a tenth of a
// call's time.
class OptionKey {
 public:
  explicit OptionKey(const char* name) : key_(PyUnicode_InternFromString(name)) {}

  nb::handle key() const { return key_; }
  // Null if `owner` has no such attribute.
  nb::object In(nb::handle owner);

 private:
  nb::handle key_;
  nb::handle type_;
  PyMemberDef* slot_ = nullptr;
};

// In the order of the options' Visit.
template <class Options>
OptionKey* KeysOf() {
  static std::vector<OptionKey> keys = [] {
    std::vector<OptionKey> made;
    const Options options;
    VisitOptions(options, [&](const char* name, const auto&, Scope) { made.emplace_back(name); });
    return made;
  }();
  return keys.data();
}

void Read(OptionPath path, nb::handle value, int& option);
void Read(OptionPath path, nb::handle value, float& option);
void Read(OptionPath path, nb::handle value, bool& option);
void Read(OptionPath path, nb::handle value, DType& option);
size_t IndexOfName(OptionPath path, nb::handle value, std::span<const char* const> names);
[[noreturn]] void RefuseGroup(OptionPath path, nb::handle value, std::string_view expected);

template <NamedEnum Enum>
void Read(OptionPath path, nb::handle value, Enum& option) {
  static constexpr auto kNames = NamesOf(Enum{});
  option = static_cast<Enum>(IndexOfName(path, value, kNames));
}

template <OptionGroup Group>
void Read(OptionPath path, nb::handle value, Group& group) {
  // A string is refused first, or its method `format` would be read as Quantization's option.
  if (nb::isinstance<nb::str>(value)) RefuseGroup(path, value, Group::kName);
  OptionKey* key = KeysOf<Group>();
  VisitOptions(group, [&]<class T>(const char* name, T& member, Scope) {
    const nb::object given = key++->In(value);
    if (!given) RefuseGroup(path, value, Group::kName);
    if (std::is_scalar_v<T> || !given.is_none()) {
      Read({path.name, name}, given, internal::Present(member));
    }
  });
}

template <class Options>
void ReadOptions(nb::handle arguments, Options& options) {
  const OptionKey* key = KeysOf<Options>();
  VisitOptions(options, [&](const char* name, auto& member, Scope) {
    const nb::handle given = Find(arguments, key++->key());
    if (given) Read({nullptr, name}, given, internal::Present(member));
  });
}

// For each option, the name of its type in Python: int, float, bool, str, dtype or a class.
template <class Options>
nb::dict OptionTypes() {
  const nb::dict types;
  Options options;
  VisitOptions(options, [&](const char* name, auto& member, Scope) {
    using T = std::remove_reference_t<decltype(internal::Present(member))>;
    if constexpr (OptionGroup<T>) {
      types[name] = nb::str(T::kName.data(), T::kName.size());
    } else if constexpr (std::is_same_v<T, DType>) {
      types[name] = "dtype";
    } else if constexpr (std::is_enum_v<T>) {
      types[name] = "str";
    } else {
      types[name] = nb::cast(T{}).type().attr("__name__");
    }
  });
  return types;
}

// The double that prints as `value` does, so that a config's 2.827 is 2.827 in Python too.
double Widen(float value);

// The keywords from which the package's dataclass of the same options is made.
template <OptionGroup Group>
nb::dict AsDict(const Group& group) {
  const nb::dict fields;
  VisitOptions(group, [&]<class T>(const char* name, T option, Scope) {
    if constexpr (NamedEnum<T>) {
      fields[name] = NamesOf(option)[static_cast<size_t>(option)];
    } else if constexpr (std::is_same_v<T, float>) {
      fields[name] = Widen(option);
    } else {
      fields[name] = option;
    }
  });
  return fields;
}

}  // namespace moed::python
