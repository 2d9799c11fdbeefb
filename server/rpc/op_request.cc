#include "moed/server/rpc/op_request.h"

#include <algorithm>
#include <cstring>
#include <forward_list>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/rpc/tensors.h"
#include "moed/v1/tensor.pb.h"

namespace moed::server {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Reflection;

absl::StatusOr<const FieldDescriptor*> FindByName(const Descriptor& message,
                                                  std::string_view name) {
  const FieldDescriptor* field = message.FindFieldByName(std::string(name));
  if (field != nullptr) return field;
  return absl::InternalError(absl::StrCat(message.name(), " has no field ", std::string(name)));
}

absl::StatusOr<std::vector<const FieldDescriptor*>> FindTensors(const Descriptor& message,
                                                                const Fields& fields) {
  std::vector<const FieldDescriptor*> found;
  for (const Field& field : fields) {
    MOED_ASSIGN_OR_RETURN(found.emplace_back(), FindByName(message, field.name));
    if (found.back()->message_type() != v1::Tensor::descriptor()) {
      return absl::InternalError(absl::StrCat(found.back()->full_name(), " is not a Tensor"));
    }
  }
  return found;
}

// One request's steps, and what they share.
class Handling {
 public:
  Handling(const OpRequest& op, Serving& serving)
      : op_(op), serving_(serving), runtime_(serving.runtime()) {}

  absl::Status Serve(absl::FunctionRef<absl::Status(AcceptOutputs)> run) {
    MOED_RETURN_IF_ERROR(ReadInputs());
    MOED_RETURN_IF_ERROR(Describe());
    MOED_RETURN_IF_ERROR(ChooseOutputs());
    MOED_RETURN_IF_ERROR(AskForLoad());
    MOED_RETURN_IF_ERROR(CheckOutputBytes());
    MOED_RETURN_IF_ERROR(CheckLeastResponse());
    MOED_RETURN_IF_ERROR(run([this] { return ReserveResponse(); }));
    MOED_RETURN_IF_ERROR(serving_.CheckBuffers());
    MOED_RETURN_IF_ERROR(CountLoad());  // after every other step that can fail
    Encode();
    return absl::OkStatus();
  }

 private:
  // An output that the response names.
  struct Reply {
    int field_number;
    const Tensor* tensor;
    const v1::BufferSlice* slice;  // null when the bytes go into the response
    Bytes* data;
  };

  absl::Status ReadInputs() {
    const Reflection& reflection = *op_.message.GetReflection();
    bool any_readable = false;
    bool any_data = false;
    for (size_t i = 0; i < op_.schema.inputs.size(); ++i) {
      if (!reflection.HasField(op_.message, op_.schema.inputs[i])) continue;
      const auto& message =
          static_cast<const v1::Tensor&>(reflection.GetMessage(op_.message, op_.schema.inputs[i]));
      Field& input = op_.call.inputs()[i];
      MOED_RETURN_IF_ERROR(
          ReadTensor(message, serving_.request(), converted_.emplace_front(), input));
      if (message.has_buffer()) {
        MOED_RETURN_IF_ERROR(Open(message.buffer(), {.suffix = ".buffer"}, input));
      }
      any_readable = any_readable || IsReadable(message);
      any_data = any_data || !message.data().empty();
    }
    readable_ = any_readable && !any_data;
    return absl::OkStatus();
  }

  absl::Status Open(const v1::BufferSlice& slice, Serving::SliceUse use, Field& field) {
    use.name = field.name;
    use.bytes = field.tensor->bytes();
    use.alignment = SizeOf(field.tensor->dtype);
    MOED_ASSIGN_OR_RETURN(field.buffer, serving_.Open(slice, use));
    return absl::OkStatus();
  }

  absl::Status Describe() {
    const std::vector<std::string_view> want(op_.want.begin(), op_.want.end());
    MOED_RETURN_IF_ERROR(op_.call.Describe(want));
    for (const auto& [name, slice] : op_.into) {
      if (op_.call.AddOutput(name) != nullptr) continue;
      constexpr size_t kMostShown = 64;
      return absl::InvalidArgumentError(absl::StrCat("into: \"",
                                                     absl::CHexEscape(name.substr(0, kMostShown)),
                                                     "\" is not an output of this call"));
    }
    return absl::OkStatus();
  }

  absl::Status ChooseOutputs() {
    for (size_t i = 0; i < op_.schema.outputs.size(); ++i) {
      Field& output = op_.call.outputs()[i];
      if (!*output.tensor) continue;
      const auto found =
          op_.into.empty() ? op_.into.end() : op_.into.find(op_.schema.outputs[i]->name());
      const v1::BufferSlice* slice = found == op_.into.end() ? nullptr : &found->second;
      if (slice == nullptr) {
        output.sink = &fetched_.emplace_front();
      } else {
        MOED_RETURN_IF_ERROR(Open(
            *slice, {.prefix = "into[", .suffix = "]", .access = Serving::Access::kWrite}, output));
      }
      replies_.push_back({op_.schema.outputs[i]->number(), output.tensor, slice, output.sink});
    }
    return absl::OkStatus();
  }

  absl::Status AskForLoad() {
    if (op_.load_counter.empty()) return absl::OkStatus();
    Field& load = *op_.call.AddOutput(Role::kLoad);
    if (load.sink == nullptr) load.sink = &fetched_.emplace_front();
    load_ = load.sink;
    return runtime_.load_counters().Check(std::string(op_.load_counter),
                                          load.tensor->shape.elements());
  }

  absl::Status CountLoad() {
    if (load_ == nullptr) return absl::OkStatus();
    std::vector<int64_t> counts(load_->size() / sizeof(int64_t));
    std::memcpy(counts.data(), load_->ToString().data(), load_->size());
    return runtime_.load_counters().Add(std::string(op_.load_counter), counts);
  }

  // This runs before any memory is taken, so it counts outputs at their untrimmed size.
  absl::Status CheckOutputBytes() {
    uint64_t total = 0;
    for (const Field& output : op_.call.outputs()) total += BytesOutsideBuffers(output);
    return CheckTotal(total, "max_output_bytes", runtime_.limits().max_output_bytes);
  }

  // Refuses, before the op runs, a response that would be too large even when trimmed to no rows.
  absl::Status CheckLeastResponse() {
    if (CheckResponse(ResponseBytes()).ok()) return absl::OkStatus();
    std::vector<Tensor> untrimmed;
    const bool trims = op_.call.AddOutput(Role::kRowCount) != nullptr;
    for (const Field& output : op_.call.outputs()) untrimmed.push_back(*output.tensor);
    if (trims) op_.call.Trim(0);
    absl::Status status = CheckResponse(ResponseBytes());
    for (size_t i = 0; i < untrimmed.size(); ++i) *op_.call.outputs()[i].tensor = untrimmed[i];
    return status;
  }

  absl::Status CheckResponse(uint64_t total) {
    MOED_RETURN_IF_ERROR(
        CheckTotal(total, "max_message_bytes", runtime_.limits().max_message_bytes));
    return CheckTotal(total, "max_host_bytes", runtime_.limits().max_host_bytes);
  }

  absl::Status ReserveResponse() {
    constexpr int kCopiesOfReadable = 4;
    const uint64_t total = ResponseBytes();
    MOED_RETURN_IF_ERROR(CheckResponse(total));
    return serving_.ReserveResponse("response", total * (readable_ ? kCopiesOfReadable : 1));
  }

  uint64_t ResponseBytes() const {
    uint64_t total = kResponseOverhead;
    for (const Reply& reply : replies_) {
      total += reply.slice == nullptr ? WireBytes(*reply.tensor, readable_)
                                      : kResponseOverhead + reply.slice->ByteSizeLong();
    }
    return total;
  }

  static uint64_t BytesOutsideBuffers(const Field& output) {
    return output.buffer.data == nullptr ? output.tensor->bytes() : 0;
  }

  // Blames the largest output.
  absl::Status CheckTotal(uint64_t total, const char* limit_name, uint64_t limit) {
    if (total <= limit) return absl::OkStatus();
    const Field& largest = *std::ranges::max_element(op_.call.outputs(), {}, BytesOutsideBuffers);
    return absl::ResourceExhaustedError(absl::StrCat(
        std::string(largest.name), ": with its shape of ", largest.tensor->shape.ToString(),
        ", the outputs take ", total, " bytes, but ", limit_name, " is ", limit));
  }

  void Encode() {
    for (const Reply& reply : replies_) {
      AppendField(reply.field_number,
                  reply.slice == nullptr
                      ? EncodeTensor(*reply.tensor, std::move(*reply.data), readable_)
                      : EncodeTensor(*reply.tensor, *reply.slice),
                  serving_.response());
    }
    if (op_.timed) serving_.AppendTiming(op_.schema.timing->number());
  }

  const OpRequest& op_;
  Serving& serving_;
  Runtime& runtime_;

  std::forward_list<std::string> converted_;
  std::forward_list<Bytes> fetched_;
  absl::InlinedVector<Reply, internal::kMaxOutputs> replies_;
  bool readable_ = false;
  const Bytes* load_ = nullptr;
};

}  // namespace

absl::StatusOr<OpSchema> OpSchema::Resolve(OpCall& call, const Descriptor& request,
                                           const Descriptor& response) {
  OpSchema schema;
  MOED_ASSIGN_OR_RETURN(schema.inputs, FindTensors(request, call.inputs()));
  MOED_ASSIGN_OR_RETURN(schema.outputs, FindTensors(response, call.outputs()));
  MOED_ASSIGN_OR_RETURN(schema.timing, FindByName(response, "timing"));
  return schema;
}

absl::Status ServeOp(const OpRequest& op, Serving& serving) {
  return ServeOp(op, serving, [&](AcceptOutputs accept_outputs) {
    return serving.runtime().Run(serving.job(), op.call, accept_outputs);
  });
}

absl::Status ServeOp(const OpRequest& op, Serving& serving,
                     absl::FunctionRef<absl::Status(AcceptOutputs)> run) {
  return Handling(op, serving).Serve(run);
}

}  // namespace moed::server
