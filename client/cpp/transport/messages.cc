#include "moed/client/cpp/transport/messages.h"

#include "absl/strings/str_cat.h"
#include "google/protobuf/empty.pb.h"
#include "moed/v1/moe.pb.h"

namespace moed::transport {
namespace {

namespace pb = google::protobuf;

std::vector<Method> ListMethods() {
  const pb::Descriptor& exchange = *v1::ExchangeRequest::descriptor();
  const pb::ServiceDescriptor& service = *exchange.file()->service(0);
  std::vector<Method> methods;
  for (int i = 0; i < service.method_count(); ++i) {
    const pb::MethodDescriptor& described = *service.method(i);
    if (described.client_streaming()) continue;
    Method method = {absl::StrCat("/", service.full_name(), "/", described.name()),
                     described.input_type(), described.output_type()};
    method.is_op = method.request->FindFieldByName("into") != nullptr;
    for (int j = 0; j < exchange.field_count(); ++j) {
      const FieldDescriptor& field = *exchange.field(j);
      if (field.message_type() == method.request) method.exchange_field = field.number();
    }
    for (int j = 0; j < method.request->field_count(); ++j) {
      const FieldDescriptor& field = *method.request->field(j);
      if (HoldsIds(field.name())) method.id_fields.push_back(&field);
    }
    methods.push_back(std::move(method));
  }
  return methods;
}

}  // namespace

const Method* FindMethod(const Message& request) {
  static const auto& methods = *new std::vector<Method>(ListMethods());
  const pb::Descriptor* type = request.GetDescriptor();
  for (const Method& method : methods) {
    if (method.request == type) return &method;
  }
  return nullptr;
}

const Method* FindExchangeMethod(const Message& request) {
  static const auto& echo = *new Method{"", pb::Empty::descriptor(), pb::Empty::descriptor()};
  if (request.GetDescriptor() == echo.request) return &echo;
  const Method* method = FindMethod(request);
  return method != nullptr && method->exchange_field != 0 ? method : nullptr;
}

bool HoldsIds(std::string_view name) {
  return name == "ids" || name == "forced_ids" || name == "replicas" || name == "expert_map";
}

bool IsTensor(const FieldDescriptor& field) {
  return field.message_type() == v1::Tensor::descriptor();
}

const v1::Tensor& TensorIn(const Message& message, const FieldDescriptor& field) {
  return static_cast<const v1::Tensor&>(message.GetReflection()->GetMessage(message, &field));
}

v1::Tensor& MutableTensorIn(Message& message, const FieldDescriptor& field) {
  return *static_cast<v1::Tensor*>(message.GetReflection()->MutableMessage(&message, &field));
}

std::vector<const FieldDescriptor*> FieldsSetIn(const Message& message) {
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  return fields;
}

std::string HandleIn(const Message& request) {
  const pb::Reflection& reflection = *request.GetReflection();
  for (const FieldDescriptor* field : FieldsSetIn(request)) {
    if (field->name() == "handle") return reflection.GetString(request, field);
    if (field->message_type() == nullptr) continue;
    std::string handle =
        HandleIn(field->is_repeated() ? reflection.GetRepeatedMessage(request, field, 0)
                                      : reflection.GetMessage(request, field));
    if (!handle.empty()) return handle;
  }
  return "";
}

Repeatable RepeatabilityOf(const Message& request) {
  if (request.GetDescriptor() == v1::ReadBufferRequest::descriptor()) return Repeatable::kAlways;
  // If it were repeated, the first attempt could still be writing to a buffer after the caller has
  // had the second one's answer.
  if (!HandleIn(request).empty()) return Repeatable::kNever;
  for (const FieldDescriptor* field : FieldsSetIn(request)) {
    if (field->name() == "reset" || field->name() == "remove") return Repeatable::kNever;
    if (field->name() == "load_counter") return Repeatable::kIfServerIsGone;
  }
  return Repeatable::kAlways;  // a buffer that was made twice goes when its lease runs out
}

}  // namespace moed::transport
