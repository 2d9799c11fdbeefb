#include "moed/client/cpp/transport/placed_call.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "google/protobuf/util/field_mask_util.h"
#include "moed/client/cpp/tensors.h"
#include "moed/client/cpp/transport/narrow_ids.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::transport {
namespace {

namespace pb = google::protobuf;

// Staged tensors are aligned for the kernels' widest loads.
size_t Aligned(size_t size) { return (size + 255) / 256 * 256; }

bool CarriesBytes(const FieldDescriptor& field) {
  return IsTensor(field) || field.name() == "data";
}

absl::StatusOr<const FieldDescriptor*> FieldForBytes(const pb::Descriptor& type,
                                                     const std::string& name) {
  const FieldDescriptor* field = type.FindFieldByName(name);
  if (field != nullptr && CarriesBytes(*field)) return field;
  return absl::InvalidArgumentError(absl::StrCat(name, ": is not a tensor of ", type.name()));
}

bool IsReadable(const v1::Tensor& tensor) {
  return !tensor.floats().empty() || !tensor.ints().empty();
}

bool HasTensor(const Message& message, absl::FunctionRef<bool(const v1::Tensor&)> wanted) {
  return std::ranges::any_of(FieldsSetIn(message), [&](const FieldDescriptor* field) {
    return IsTensor(*field) && wanted(TensorIn(message, *field));
  });
}

// ApplyModel leaves an empty tensor for each that the caller must give. A server refuses it too.
absl::Status CheckNoInputIsOwed(const Message& request) {
  for (const FieldDescriptor* field : FieldsSetIn(request)) {
    if (!IsTensor(*field)) continue;
    const v1::Tensor& tensor = TensorIn(request, *field);
    if (tensor.dtype() != v1::DTYPE_UNSPECIFIED || tensor.ByteSizeLong() > 0) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        field->name(), ": is set but empty; give the tensor, or clear the field to go without it"));
  }
  return absl::OkStatus();
}

// What the message itself holds in that field, and whether it holds elements in any other way.
std::pair<Attachment, bool> OwnContent(const Message& request, const FieldDescriptor& field) {
  if (!IsTensor(field)) {
    const std::string& data = request.GetReflection()->GetStringReference(request, &field, nullptr);
    return {{.field = &field, .bytes = std::as_bytes(std::span(data))}, false};
  }
  const v1::Tensor& tensor = TensorIn(request, field);
  return {{&field, EmptyTensor(tensor.dtype(), tensor.shape()),
           std::as_bytes(std::span(tensor.data()))},
          IsReadable(tensor) || tensor.has_buffer()};
}

// The inputs in the caller's memory, and the large ones in the request.
absl::StatusOr<std::vector<Attachment>> CollectInputs(const Message& request,
                                                      const CallOptions& options) {
  std::vector<Attachment> inputs;
  for (const auto& [name, bytes] : options.inputs) {
    MOED_ASSIGN_OR_RETURN(const FieldDescriptor* field,
                          FieldForBytes(*request.GetDescriptor(), name));
    auto [input, elsewhere] = OwnContent(request, *field);
    if (elsewhere || !input.bytes.empty()) {
      return absl::InvalidArgumentError(name +
                                        ": has elements both in the request and in `inputs`");
    }
    input.bytes = bytes;
    inputs.push_back(std::move(input));
  }
  for (const FieldDescriptor* field : FieldsSetIn(request)) {
    if (!CarriesBytes(*field)) continue;
    auto [input, elsewhere] = OwnContent(request, *field);
    if (!elsewhere && input.bytes.size() >= kMinBorrowedBytes) inputs.push_back(std::move(input));
  }
  return inputs;
}

std::unique_ptr<Message> CopyWithout(const Message& request,
                                     const std::vector<Attachment>& inputs) {
  pb::FieldMask kept;
  for (const FieldDescriptor* field : FieldsSetIn(request)) {
    if (std::ranges::find(inputs, field, &Attachment::field) == inputs.end()) {
      kept.add_paths(field->name());
    }
  }
  std::unique_ptr<Message> rest(request.New());
  pb::util::FieldMaskUtil::MergeMessageTo(request, kept, {}, rest.get());
  return rest;
}

absl::Status Want(Message& request, const std::string& name) {
  const pb::Reflection& reflection = *request.GetReflection();
  const FieldDescriptor* into = request.GetDescriptor()->FindFieldByName("into");
  for (int i = 0; i < reflection.FieldSize(request, into); ++i) {
    const Message& entry = reflection.GetRepeatedMessage(request, into, i);
    if (entry.GetReflection()->GetString(entry, into->message_type()->map_key()) == name) {
      return absl::InvalidArgumentError(name + ": is both in `into` and in `outputs`");
    }
  }
  reflection.AddString(&request, request.GetDescriptor()->FindFieldByName("want"), name);
  return absl::OkStatus();
}

void PlaceOutput(Message& request, const std::string& name, const v1::BufferSlice& slice) {
  const FieldDescriptor* into = request.GetDescriptor()->FindFieldByName("into");
  Message& entry = *request.GetReflection()->AddMessage(&request, into);
  entry.GetReflection()->SetString(&entry, into->message_type()->map_key(), name);
  entry.GetReflection()->MutableMessage(&entry, into->message_type()->map_value())->CopyFrom(slice);
}

}  // namespace

PlacedCall::PlacedCall(Server& server, const Method& method, Terms terms,
                       std::optional<Envelope> envelope)
    : server_(server), method_(method), terms_(std::move(terms)), envelope_(envelope) {}

PlacedCall::~PlacedCall() {
  if (block_ != nullptr) server_.staging.Give(std::move(block_), block_is_free_);
}

absl::StatusOr<grpc::ByteBuffer> PlacedCall::Encode(const Message& request,
                                                    const CallOptions& options) {
  if (HasNarrowIds(method_, request)) {
    CallOptions rest = options;
    MOED_ASSIGN_OR_RETURN(widened_, WidenIds(method_, request, rest));
    return Encode(*widened_, rest);
  }
  MOED_RETURN_IF_ERROR(CheckNoInputIsOwed(request));
  if (options.inputs.empty() && options.outputs.empty() &&
      request.ByteSizeLong() < kMinBorrowedBytes) {
    return transport::Encode(request, {}, envelope_);
  }
  MOED_ASSIGN_OR_RETURN(std::vector<Attachment> inputs, CollectInputs(request, options));
  const std::unique_ptr<Message> rest = CopyWithout(request, inputs);
  for (const auto& [name, bytes] : options.outputs) {
    MOED_ASSIGN_OR_RETURN(const FieldDescriptor* field, FieldForBytes(*method_.response, name));
    if (method_.is_op) MOED_RETURN_IF_ERROR(Want(*rest, name));
    inline_outputs_.push_back({field, bytes});
  }
  // The server answers with readable values only if no input uses `data`. So when some inputs are
  // readable, the others must stay in `data`.
  if (!HasTensor(*rest, IsReadable)) {
    if (method_.is_op) MOED_RETURN_IF_ERROR(Failed(Stage(*rest, inputs)));
  } else if (!options.outputs.empty()) {
    return absl::InvalidArgumentError(
        "outputs: take bytes, so no tensor of the request may be in `floats` or `ints`");
  }
  return transport::Encode(*rest, inputs, envelope_);
}

absl::Status PlacedCall::Stage(Message& rest, std::vector<Attachment>& inputs) {
  const size_t threshold = server_.staging.Threshold();
  // An input that does not fit its shape stays inline, where the server says so.
  const auto stages_input = [&](const Attachment& input) {
    return input.bytes.size() >= threshold &&
           std::cmp_equal(input.bytes.size(), ByteSize(input.description));
  };
  // In a buffer, `expert_load` would be added to whatever the block holds.
  const auto stages_output = [&](const Destination& out) {
    return out.bytes.size() >= threshold && out.field->name() != "expert_load";
  };
  size_t total = 0;
  for (const Attachment& input : inputs) {
    if (stages_input(input)) total += Aligned(input.bytes.size());
  }
  for (const Destination& output : inline_outputs_) {
    if (stages_output(output)) total += Aligned(output.bytes.size());
  }
  if (total == 0) return absl::OkStatus();
  MOED_ASSIGN_OR_RETURN(block_, server_.staging.Take(total, terms_));
  if (block_ == nullptr) return absl::OkStatus();

  size_t used = 0;
  const auto carve = [&](size_t size) {
    v1::BufferSlice slice;
    slice.set_handle(block_->handle());
    slice.set_offset(std::exchange(used, used + Aligned(size)));
    slice.set_size(size);
    return slice;
  };
  std::vector<Extent<const std::byte>> sources;
  for (const Attachment& input : inputs) {
    if (!stages_input(input)) continue;
    v1::Tensor& tensor = MutableTensorIn(rest, *input.field) = input.description;
    *tensor.mutable_buffer() = carve(input.bytes.size());
    sources.push_back({input.bytes, tensor.buffer().offset()});
  }
  for (const Destination& output : inline_outputs_) {
    if (!stages_output(output)) continue;
    staged_outputs_.push_back({output, used});
    PlaceOutput(rest, std::string(output.field->name()), carve(output.bytes.size()));
  }
  std::erase_if(inputs, stages_input);
  std::erase_if(inline_outputs_, stages_output);
  return server_.staging.Fill(*block_, sources, terms_);
}

absl::Status PlacedCall::Decode(grpc::ByteBuffer& answer, Message& response) {
  MOED_RETURN_IF_ERROR(Failed(transport::Decode(answer, response, inline_outputs_, envelope_)));
  if (block_ == nullptr) return absl::OkStatus();
  std::vector<Extent<std::byte>> targets;
  for (const auto& [destination, offset] : staged_outputs_) {
    v1::Tensor& tensor = MutableTensorIn(response, *destination.field);
    tensor.clear_buffer();
    const auto size = static_cast<size_t>(ByteSize(tensor));
    if (size > destination.bytes.size()) {
      return absl::InternalError(
          absl::StrCat(destination.field->name(), ": is larger than its slice"));
    }
    if (size > 0) targets.push_back({destination.bytes.first(size), offset});
  }
  absl::Status status = server_.staging.Drain(*block_, targets, terms_);
  block_is_free_ = status.ok();
  if (!absl::IsNotFound(status) && !NeverArrived(status)) return status;
  // The op has already run, but both of those errors would tell the caller that it has not.
  return absl::UnavailableError(absl::StrCat("the answer was lost: ", status.message()));
}

absl::Status PlacedCall::Failed(const absl::Status& status) const {
  if (!absl::IsNotFound(status) || block_ == nullptr) return status;
  // If the staging block still exists, the missing buffer is one of the caller's own.
  if (Touch(server_.endpoint, block_->handle(), terms_).ok()) return status;
  server_.staging.DropIdle();
  return absl::AbortedError("the server has restarted, and the call has not run");
}

absl::Status CallUnary(Server& server, const Method& method, const Message& request,
                       Message& response, const CallOptions& options, const Terms& terms) {
  PlacedCall call(server, method, terms);
  MOED_ASSIGN_OR_RETURN(const grpc::ByteBuffer sent, call.Encode(request, options));
  absl::StatusOr<grpc::ByteBuffer> answer = server.endpoint.Call(method.path, sent, terms);
  return answer.ok() ? call.Decode(*answer, response) : call.Failed(answer.status());
}

}  // namespace moed::transport
