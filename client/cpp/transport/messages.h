// What the transport needs to know of a request, found by reflection so that it knows no op.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "google/protobuf/message.h"
#include "moed/v1/tensor.pb.h"

namespace moed::transport {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

struct Method {
  std::string path;  // such as "/moed.v1.Moe/Route"
  const google::protobuf::Descriptor* request = nullptr;
  const google::protobuf::Descriptor* response = nullptr;
  int exchange_field = 0;  // of ExchangeRequest and ExchangeResponse; 0 for none
  bool is_op = false;
  std::vector<const FieldDescriptor*> id_fields;  // the request's tensors of experts' ids
};

// The unary method that takes this request, or null.
const Method* FindMethod(const Message& request);
// The same among those that Exchange carries. google.protobuf.Empty is its message without an op.
const Method* FindExchangeMethod(const Message& request);

// Whether the input of this name holds experts' ids.
bool HoldsIds(std::string_view name);

bool IsTensor(const FieldDescriptor& field);
const v1::Tensor& TensorIn(const Message& message, const FieldDescriptor& field);
v1::Tensor& MutableTensorIn(Message& message, const FieldDescriptor& field);
std::vector<const FieldDescriptor*> FieldsSetIn(const Message& message);

// Any one of the buffers that the request names, or "".
std::string HandleIn(const Message& request);

// When it is harmless to send again a request that may have run, or may still be running.
enum class Repeatable : uint8_t {
  kAlways,
  kIfServerIsGone,  // it counts load, and a server's counts end with it
  kNever,
};
Repeatable RepeatabilityOf(const Message& request);

}  // namespace moed::transport
