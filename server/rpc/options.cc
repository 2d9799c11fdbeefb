#include "moed/server/rpc/options.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace moed::server::options {

absl::Status Check(const OptionField& option, const Needs& needs) {
  const auto mismatch = [&](const auto&... cause) {
    return absl::InternalError(absl::StrCat("the API's field for ", option.path, " ", cause...));
  };
  const FieldDescriptor* field = option.field;
  if (field == nullptr) return mismatch("is missing");
  if (field->cpp_type() != needs.type || field->is_repeated()) return mismatch("has another type");
  if (needs.presence && !field->has_presence()) return mismatch("must be optional");
  const google::protobuf::EnumDescriptor* values = field->enum_type();
  if (values == nullptr) return absl::OkStatus();
  if (values->value_count() != std::ssize(needs.names) + 1) {
    return mismatch("must have ", needs.names.size(), " values after UNSPECIFIED");
  }
  for (int number = 1; number < values->value_count(); ++number) {
    const std::string suffix = "_" + std::string(needs.names[number - 1]);
    const auto* value = values->FindValueByNumber(number);
    if (value == nullptr || !absl::EndsWithIgnoreCase(value->name(), suffix)) {
      return mismatch("must have a value ", number, " that ends in ", suffix);
    }
  }
  return absl::OkStatus();
}

absl::Status UnknownValue(const OptionField& option, int number) {
  return absl::InvalidArgumentError(absl::StrCat(option.path, ": ", number, " is not a value of ",
                                                 option.field->enum_type()->name()));
}

}  // namespace moed::server::options
