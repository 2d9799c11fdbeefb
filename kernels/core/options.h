// How an op lists its options, so that the server and the Python binding need no code for any.
//
// A struct of options has Visit(self, visit), which calls visit(name, member) for each, or
// visit(name, member, Scope). A member is an int, a float, a bool, a DType, an enum with NamesOf,
// a group, or an optional one of those.
#pragma once

#include <cstdint>
#include <optional>

namespace moed {

enum class Scope : uint8_t {
  kEverywhere,
  kLibrary,  // no request carries it: the server works it out, or keeps the default
};

// Options that several ops take under one name. kName is their class in Python.
template <class T>
concept OptionGroup = requires {
  T::kName;
};

// NamesOf lists the names of an enum's values, in their order.
template <class T>
concept NamedEnum = requires(T value) {
  NamesOf(value);
};

// Calls visit(name, member, scope) for each option.
template <class Options, class Visitor>
void VisitOptions(Options& options, Visitor&& visit) {
  Options::Visit(options, [&](const char* name, auto& member, Scope scope = Scope::kEverywhere) {
    visit(name, member, scope);
  });
}

namespace internal {

// The member to assign to, which makes an optional one present.
template <class T>
T& Present(T& member) {
  return member;
}
template <class T>
T& Present(std::optional<T>& member) {
  return member.emplace();
}

}  // namespace internal
}  // namespace moed
