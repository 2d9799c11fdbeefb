// Reads any op's options from its request. Each option is matched with the field of its name once,
// at start-up.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "moed/kernels/core/dtype.h"
#include "moed/kernels/core/options.h"

namespace moed::server {

// Where one option is in a message.
struct OptionField {
  const google::protobuf::FieldDescriptor* field = nullptr;  // null for Scope::kLibrary
  std::string path;                                          // such as "router.score"
  std::vector<OptionField> members;                          // of a group
};

namespace options {

using google::protobuf::FieldDescriptor;

// What a field must be like to carry an option.
struct Needs {
  FieldDescriptor::CppType type;
  bool presence = false;                // because 0 is not the option's default
  std::vector<std::string_view> names;  // of an enum's values, from number 1 on
};

absl::Status Check(const OptionField& option, const Needs& needs);
absl::Status UnknownValue(const OptionField& option, int number);

template <class T>
Needs NeedsOf(const T& by_default) {
  if constexpr (OptionGroup<T>) {
    return {FieldDescriptor::CPPTYPE_MESSAGE};
  } else if constexpr (NamedEnum<T>) {
    constexpr auto kNames = NamesOf(T{});
    return {FieldDescriptor::CPPTYPE_ENUM, false, {kNames.begin(), kNames.end()}};
  } else if constexpr (std::is_same_v<T, DType>) {
    Needs needs{FieldDescriptor::CPPTYPE_ENUM};
    for (const DTypeInfo& info : kOpDTypes) needs.names.push_back(info.name);
    return needs;
  } else {
    return {std::is_same_v<T, bool>    ? FieldDescriptor::CPPTYPE_BOOL
            : std::is_same_v<T, float> ? FieldDescriptor::CPPTYPE_FLOAT
                                       : FieldDescriptor::CPPTYPE_INT32,
            by_default != T{}};
  }
}

template <class T>
Needs NeedsOf(const std::optional<T>& /*by_default*/) {
  Needs needs = NeedsOf(T{});
  needs.presence = true;
  return needs;
}

}  // namespace options

// In the order of the options' Visit. It fails if the message cannot carry one of them.
template <class Options>
absl::StatusOr<std::vector<OptionField>> MatchOptions(const google::protobuf::Descriptor& message,
                                                      const std::string& prefix = "") {
  std::vector<OptionField> fields;
  absl::Status status;
  Options defaults;
  VisitOptions(defaults, [&](const char* name, auto& member, Scope scope) {
    OptionField& option = fields.emplace_back();
    if (scope == Scope::kLibrary) return;
    option = {message.FindFieldByName(name), prefix + name};
    status.Update(options::Check(option, options::NeedsOf(member)));
    using T = std::remove_reference_t<decltype(internal::Present(member))>;
    if constexpr (OptionGroup<T>) {
      if (!status.ok()) return;
      auto members = MatchOptions<T>(*option.field->message_type(), option.path + ".");
      status.Update(members.status());
      if (members.ok()) option.members = *std::move(members);
    }
  });
  if (!status.ok()) return status;
  return fields;
}

// A field that is not set leaves the option's default. The op checks the values.
template <class Options>
absl::Status ReadOptions(std::span<const OptionField> fields,
                         const google::protobuf::Message& message, Options& options) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  absl::Status status;
  const OptionField* next = fields.data();
  VisitOptions(options, [&](const char* /*name*/, auto& member, Scope /*scope*/) {
    const OptionField& option = *next++;
    if (option.field == nullptr || !reflection.HasField(message, option.field)) return;
    auto& value = internal::Present(member);
    using T = std::remove_reference_t<decltype(value)>;
    if constexpr (OptionGroup<T>) {
      status.Update(
          ReadOptions(option.members, reflection.GetMessage(message, option.field), value));
    } else if constexpr (std::is_enum_v<T>) {
      const int number = reflection.GetEnumValue(message, option.field);
      if (number < 0 || number >= option.field->enum_type()->value_count()) {
        status.Update(options::UnknownValue(option, number));
      } else if (number > 0) {
        // DType has a value of its own, kNone, where the API has UNSPECIFIED.
        value = static_cast<T>(std::is_same_v<T, DType> ? number : number - 1);
      }
    } else if constexpr (std::is_same_v<T, bool>) {
      value = reflection.GetBool(message, option.field);
    } else if constexpr (std::is_same_v<T, float>) {
      // Adding 0 turns -0 into 0. They compare equal, so they would share a graph.
      value = reflection.GetFloat(message, option.field) + 0.0F;
    } else {
      value = reflection.GetInt32(message, option.field);
    }
  });
  return status;
}

}  // namespace moed::server
