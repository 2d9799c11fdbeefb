#include "moed/client/cpp/options.h"

#include <memory>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"
#include "moed/kernels/core/options.h"
#include "moed/v1/ops.pb.h"
#include "moed/v1/options.pb.h"
#include "moed/v1/tensor.pb.h"

namespace moed {
namespace {

namespace pb = google::protobuf;

absl::StatusOr<pb::Struct> ParseObject(const std::string& json) {
  pb::Value value;
  if (const auto status = pb::util::JsonStringToMessage(json, &value); !status.ok()) {
    const std::string cause(status.message());
    return absl::InvalidArgumentError("not JSON: " + cause);
  }
  if (!value.has_struct_value()) return absl::InvalidArgumentError("expected a JSON object");
  return value.struct_value();
}

std::string ToJson(const pb::Value& value) {
  std::string json;
  return pb::util::MessageToJsonString(value, &json).ok() ? json : "?";
}

const pb::FieldDescriptor* FindField(const pb::Descriptor& type, const std::string& name) {
  const pb::FieldDescriptor* field = type.FindFieldByName(name);
  return field != nullptr ? field : type.FindFieldByCamelcaseName(name);
}

std::string OptionNames(const pb::Descriptor& type) {
  std::vector<std::string> names;
  for (int i = 0; i < type.field_count(); ++i) {
    const pb::FieldDescriptor& field = *type.field(i);
    if (field.message_type() != v1::Tensor::descriptor()) names.emplace_back(field.name());
  }
  return names.empty() ? "none" : absl::StrJoin(names, ", ");
}

// "sigmoid" for SCORE_SIGMOID. Every enum starts with PREFIX_UNSPECIFIED.
std::string ShortName(const pb::EnumValueDescriptor& value) {
  const size_t prefix = value.type()->value(0)->name().rfind('_') + 1;
  return absl::AsciiStrToLower(value.name().substr(prefix));
}

pb::Value WithFullEnumName(const pb::EnumDescriptor& type, pb::Value value) {
  const std::string given =
      absl::StrReplaceAll(absl::AsciiStrToLower(value.string_value()), {{"-", "_"}});
  for (int i = 0; i < type.value_count(); ++i) {
    const pb::EnumValueDescriptor& known = *type.value(i);
    if (given == ShortName(known) || given == absl::AsciiStrToLower(known.name())) {
      value.set_string_value(std::string(known.name()));
    }
  }
  return value;
}

std::string Expected(const pb::FieldDescriptor& field) {
  if (const pb::EnumDescriptor* type = field.enum_type()) {
    std::vector<std::string> names;
    for (int i = 1; i < type->value_count(); ++i) names.push_back(ShortName(*type->value(i)));
    return "one of " + absl::StrJoin(names, ", ");
  }
  if (field.message_type() != nullptr) return "an object";
  return absl::StrCat(field.is_repeated() ? "a list of " : "a value of type ", field.type_name());
}

// Protobuf's own parser reads the value, into a message that has nothing else.
bool Replace(const pb::FieldDescriptor& field, const pb::Value& value, pb::Message& message) {
  const pb::EnumDescriptor* enum_type = field.enum_type();
  pb::Value object;
  (*object.mutable_struct_value()->mutable_fields())[std::string(field.name())] =
      enum_type ? WithFullEnumName(*enum_type, value) : value;
  const std::unique_ptr<pb::Message> parsed(message.New());
  if (value.has_list_value() && !field.is_repeated()) return false;
  if (!pb::util::JsonStringToMessage(ToJson(object), parsed.get()).ok()) return false;
  message.GetReflection()->ClearField(&message, &field);
  message.MergeFrom(*parsed);
  return true;
}

absl::Status Merge(const pb::Struct& object, const std::string& path, pb::Message& message) {
  const pb::Descriptor& type = *message.GetDescriptor();
  for (const auto& [name, value] : object.fields()) {
    const pb::FieldDescriptor* field = FindField(type, name);
    if (field == nullptr) {
      return absl::InvalidArgumentError(absl::StrCat(path, name, ": is not a field of ",
                                                     type.name(), ", whose options are ",
                                                     OptionNames(type)));
    }
    if (value.has_struct_value() && field->message_type() != nullptr && !field->is_repeated()) {
      pb::Message& nested = *message.GetReflection()->MutableMessage(&message, field);
      absl::Status status = Merge(value.struct_value(), absl::StrCat(path, name, "."), nested);
      if (!status.ok()) return status;
    } else if (!Replace(*field, value, message)) {
      return absl::InvalidArgumentError(
          absl::StrCat(path, name, ": is ", ToJson(value), ", expected ", Expected(*field)));
    }
  }
  return absl::OkStatus();
}

// Null where the request has no such field.
template <typename Field>
Field* MutableField(pb::Message& request, const std::string& name) {
  const pb::FieldDescriptor* field = request.GetDescriptor()->FindFieldByName(name);
  if (field == nullptr) return nullptr;
  return dynamic_cast<Field*>(request.GetReflection()->MutableMessage(&request, field));
}

// What the model leaves at its default stays as the caller set it.
void SetRouter(const RouterOptions& options, v1::Router& message) {
  const pb::Reflection& reflection = *v1::Router::GetReflection();
  static constexpr RouterOptions kDefaults;
  std::vector<double> defaults;
  VisitOptions(kDefaults, [&](const char*, auto value, Scope) {
    defaults.push_back(static_cast<double>(value));
  });
  auto by_default = defaults.begin();
  VisitOptions(options, [&]<class T>(const char* name, T value, Scope) {
    const pb::FieldDescriptor* field = v1::Router::descriptor()->FindFieldByName(name);
    const bool is_default = static_cast<double>(value) == *by_default++;
    if constexpr (std::is_enum_v<T>) {
      reflection.SetEnumValue(&message, field, static_cast<int>(value) + 1);  // 0 is UNSPECIFIED
    } else if (is_default) {
      return;
    } else if constexpr (std::is_same_v<T, bool>) {
      reflection.SetBool(&message, field, value);
    } else if constexpr (std::is_same_v<T, float>) {
      reflection.SetFloat(&message, field, value);
    } else {
      reflection.SetInt32(&message, field, value);
    }
  });
}

}  // namespace

absl::Status ApplyOptions(const std::string& json, pb::Message& request) {
  const absl::StatusOr<pb::Struct> object = ParseObject(json);
  return object.ok() ? Merge(*object, "", request) : object.status();
}

absl::Status ApplyModel(const ModelOptions& model, pb::Message& request) {
  const pb::Reflection& reflection = *request.GetReflection();
  const pb::Descriptor& type = *request.GetDescriptor();
  if (v1::Router* router = MutableField<v1::Router>(request, "router")) {
    SetRouter(model.router, *router);
  }
  if (v1::Layout* layout = MutableField<v1::Layout>(request, "layout")) {
    layout->set_num_experts(model.num_experts);
  }
  const pb::FieldDescriptor* weigh_input = type.FindFieldByName("weigh_input");
  if (model.weigh_input && weigh_input != nullptr) reflection.SetBool(&request, weigh_input, true);
  if (auto* unpermute = dynamic_cast<v1::UnpermuteRequest*>(&request)) {
    if (model.weigh_input) unpermute->clear_weights();
  }
  // A model that lacks its bias would still route, but wrongly. An empty tensor makes the call fail
  // until the caller supplies the real one.
  const pb::FieldDescriptor* forced_ids = type.FindFieldByName("forced_ids");
  const bool chooses = forced_ids != nullptr && !reflection.HasField(request, forced_ids);
  for (const std::string& name : model.inputs) {
    if (name != "bias" || chooses) MutableField<v1::Tensor>(request, name);
  }
  return absl::OkStatus();
}

}  // namespace moed
