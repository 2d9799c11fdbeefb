// The one way from any op's request to its response: decode, check, run, encode.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/map.h"
#include "google/protobuf/message.h"
#include "moed/server/rpc/options.h"
#include "moed/server/rpc/serving.h"
#include "moed/server/runtime/lanes/op_call.h"

namespace moed::server {

// Where an op's fields are in its two messages. Names are looked up once, at start-up.
struct OpSchema {
  using Descriptor = google::protobuf::Descriptor;
  using FieldDescriptor = google::protobuf::FieldDescriptor;

  // Fails if the messages lack one of the call's tensors.
  static absl::StatusOr<OpSchema> Resolve(OpCall& call, const Descriptor& request,
                                          const Descriptor& response);

  std::vector<const FieldDescriptor*> inputs;  // in the order of the call's fields
  std::vector<const FieldDescriptor*> outputs;
  const FieldDescriptor* timing = nullptr;
  std::vector<OptionField> options;
};

struct OpRequest {
  const OpSchema& schema;
  OpCall& call;  // with its options set
  const google::protobuf::Message& message;

  // The fields that all ops' requests have.
  const google::protobuf::RepeatedPtrField<std::string>& want;
  const google::protobuf::Map<std::string, v1::BufferSlice>& into;
  bool timed = false;
  std::string_view load_counter;  // empty for an op that does not route
};

absl::Status ServeOp(const OpRequest& op, Serving& serving);
// `run` takes the place of Runtime::Run, once the call has been checked.
absl::Status ServeOp(const OpRequest& op, Serving& serving,
                     absl::FunctionRef<absl::Status(AcceptOutputs)> run);

}  // namespace moed::server
