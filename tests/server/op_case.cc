#include "moed/tests/server/op_case.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/text_format.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/rpc/options.h"
#include "moed/tests/reference/random.h"
#include "moed/tests/reference/reference.h"

namespace moed::test {
namespace {

namespace protobuf = google::protobuf;
using reference::Answer;
using reference::HostTensor;
using reference::Load;
using reference::Random;
using reference::Tensors;

constexpr int kExperts = 256;
constexpr int kTopK = 8;
constexpr const char* kDeepSeekRouter =
    "router { top_k: 8 score: SCORE_SIGMOID groups: 8 top_groups: 4 renormalize: true scale: 2.5 }";

MessagePointer NewMessage(const std::string& name) {
  const protobuf::Descriptor* type =
      protobuf::DescriptorPool::generated_pool()->FindMessageTypeByName("moed.v1." + name);
  return MessagePointer(protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
}

absl::StatusOr<HostTensor> FromMessage(const std::string& name, const v1::Tensor& message,
                                       std::string_view buffer) {
  const auto dtype = static_cast<DType>(message.dtype());
  const std::vector<int64_t> dims(message.shape().begin(), message.shape().end());
  const int64_t bytes = Tensor(dtype, Shape(dims)).bytes();
  const std::string_view data =
      message.has_buffer() ? buffer.substr(message.buffer().offset(), bytes) : message.data();
  const Tensor view(data.data(), dtype, Shape(dims));
  if (bytes == static_cast<int64_t>(data.size())) return HostTensor(view);
  return absl::DataLossError(
      absl::StrCat(name, ": ", data.size(), " bytes for ", view.shape.ToString()));
}

// Route's weights are only close to the reference's, so all else is worked out from those received.
template <class Op>
absl::StatusOr<Answer> RoutedAnswer(const typename Op::Options& options,
                                    const typename Op::Inputs& inputs, const Tensors& got) {
  const reference::Selection selection{
      inputs.replicas ? reference::Select(options.router, inputs).ids : got.at("ids"),
      got.at("weights")};
  MOED_RETURN_IF_ERROR(reference::CheckSelection(options.router, inputs, selection));
  if constexpr (std::is_same_v<Op, Route>) {
    return reference::Compute(options, inputs, selection, reference::Rows::kTrimmed);
  } else {
    return reference::Compute(options, inputs, selection);
  }
}

template <class Op>
absl::Status CheckNames(const typename Op::Options& options, const typename Op::Inputs& inputs,
                        const protobuf::RepeatedPtrField<std::string>& want, const Tensors& got) {
  MOED_ASSIGN_OR_RETURN(const auto outputs, Op::Describe(options, inputs));
  std::set<std::string> expected(want.begin(), want.end());
  Op::Outputs::Visit(outputs, [&](std::string_view name, const Tensor& tensor, Role role) {
    if (want.empty() && tensor && !Has(role, Role::kOnRequest)) expected.emplace(name);
  });
  std::set<std::string> received;
  for (const auto& [name, tensor] : got) received.insert(name);
  if (received == expected) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("got the outputs ", absl::StrJoin(received, " "),
                                          "; expected ", absl::StrJoin(expected, " ")));
}

template <class Op, class Request>
absl::Status CheckOp(const OpCase& call, const Tensors& got) {
  Request request;
  MOED_RETURN_IF_ERROR(MergeText(call.text, request));
  typename Op::Options options;
  MOED_ASSIGN_OR_RETURN(const auto fields,
                        server::MatchOptions<typename Op::Options>(*Request::descriptor()));
  MOED_RETURN_IF_ERROR(server::ReadOptions(fields, request, options));
  const typename Op::Inputs inputs = reference::InputsOf<Op>(call.inputs);
  if constexpr (requires { options.unused_rows; }) options.unused_rows = UnusedRows::kTrimmed;
  if constexpr (requires { inputs.mask; }) {
    if (inputs.mask) options.layout.max_choices = inputs.mask.bytes();
  }
  MOED_RETURN_IF_ERROR(CheckNames<Op>(options, inputs, request.want(), got));
  if constexpr (requires { options.router; }) {
    MOED_ASSIGN_OR_RETURN(const Answer answer, RoutedAnswer<Op>(options, inputs, got));
    return reference::Compare(answer, got);
  } else if constexpr (std::is_same_v<Op, Plan>) {
    return reference::Compare(reference::Compute(options, inputs, reference::Rows::kTrimmed), got);
  } else {
    return reference::Compare(reference::Compute(options, inputs), got);
  }
}

OpCase UnpermuteCase(int tokens, int width, Random& random) {
  const int rows = tokens + 3;
  return {"Unpermute",
          "",
          {{"y", random.Normal(DType::kBF16, {rows, width})},
           {"slot_rows", random.Ids(DType::kI32, tokens, 2, rows, Load::kEven)},
           {"weights", random.Uniform(DType::kF32, {tokens, 2}, 0, 1)}}};
}

OpCase SortChunksCase(int tokens, int width, Random& random) {
  const double first = random.Int(0, tokens);
  return {"SortChunks",
          "",
          {{"x", random.Normal(DType::kBF16, {tokens, width})},
           {"sizes", HostTensor::Of(DType::kI32, {3}, {first, 0, tokens - first})},
           {"order", random.Permutation(DType::kI32, 3)},
           {"weights", random.Normal(DType::kF32, {tokens})}}};
}

}  // namespace

std::string OpCase::ToString() const {
  std::string description = absl::StrCat(method, " {", text, "}");
  for (const auto& [name, tensor] : inputs) {
    absl::StrAppend(&description, " ", name, ":", std::string(NameOf(tensor.dtype())),
                    tensor.shape().ToString());
  }
  return description;
}

absl::Status MergeText(const std::string& text, protobuf::Message& message) {
  if (protobuf::TextFormat::MergeFromString(text, &message)) return absl::OkStatus();
  return absl::DataLossError("the test's request does not parse: " + text);
}

absl::StatusOr<MessagePointer> RequestOf(const OpCase& call) {
  MessagePointer request = NewMessage(call.method + "Request");
  MOED_RETURN_IF_ERROR(MergeText(call.text, *request));
  for (const auto& [name, tensor] : call.inputs) {
    const protobuf::FieldDescriptor* field = request->GetDescriptor()->FindFieldByName(name);
    if (field == nullptr) return absl::FailedPreconditionError("the request has no " + name);
    auto& message =
        static_cast<v1::Tensor&>(*request->GetReflection()->MutableMessage(request.get(), field));
    message.set_dtype(static_cast<v1::Dtype>(tensor.dtype()));
    message.mutable_shape()->Assign(tensor.shape().begin(), tensor.shape().end());
    message.set_data(tensor.bytes());
  }
  return request;
}

absl::StatusOr<MessagePointer> Respond(const Connection& connection, const OpCase& call,
                                       std::chrono::microseconds timeout) {
  MOED_ASSIGN_OR_RETURN(const MessagePointer request, RequestOf(call));
  MessagePointer response = NewMessage(call.method + "Response");
  MOED_RETURN_IF_ERROR(connection.Call(call.method, *request, *response, timeout));
  return response;
}

absl::StatusOr<Tensors> TensorsOf(const protobuf::Message& response, std::string_view buffer) {
  std::vector<const protobuf::FieldDescriptor*> fields;
  response.GetReflection()->ListFields(response, &fields);
  Tensors tensors;
  for (const protobuf::FieldDescriptor* field : fields) {
    if (field->message_type() != v1::Tensor::descriptor()) continue;
    const auto& message =
        static_cast<const v1::Tensor&>(response.GetReflection()->GetMessage(response, field));
    const std::string name(field->name());
    MOED_ASSIGN_OR_RETURN(tensors[name], FromMessage(name, message, buffer));
  }
  return tensors;
}

absl::StatusOr<Tensors> Send(const Connection& connection, const OpCase& call) {
  MOED_ASSIGN_OR_RETURN(const MessagePointer response, Respond(connection, call));
  return TensorsOf(*response);
}

absl::Status CheckAnswer(const OpCase& call, const Tensors& got) {
  if (call.method == "Route") return CheckOp<Route, v1::RouteRequest>(call, got);
  if (call.method == "Plan") return CheckOp<Plan, v1::PlanRequest>(call, got);
  if (call.method == "Permute") return CheckOp<Permute, v1::PermuteRequest>(call, got);
  if (call.method == "Unpermute") return CheckOp<Unpermute, v1::UnpermuteRequest>(call, got);
  if (call.method == "Quantize") return CheckOp<Quantize, v1::QuantizeRequest>(call, got);
  if (call.method == "Dispatch") return CheckOp<Dispatch, v1::DispatchRequest>(call, got);
  return CheckOp<SortChunks, v1::SortChunksRequest>(call, got);
}

absl::Status SendAndCheck(const Connection& connection, const OpCase& call) {
  const absl::StatusOr<Tensors> got = Send(connection, call);
  const absl::Status status = got.ok() ? CheckAnswer(call, *got) : got.status();
  return {status.code(), absl::StrCat(status.message(), "\n  in ", call.ToString())};
}

OpCase RouteCase(int tokens, uint64_t seed, const std::string& more_text) {
  Random random(seed);
  return {"Route",
          absl::StrCat(kDeepSeekRouter, " ", more_text),
          {{"logits", random.Normal(DType::kF32, {tokens, kExperts})},
           {"bias", random.Normal(DType::kF32, {kExperts}, 0.1)}}};
}

OpCase PermuteCase(int tokens, int width, uint64_t seed, const std::string& more_text) {
  Random random(seed);
  return {"Permute",
          "layout { num_experts: 256 align: 4 } " + more_text,
          {{"x", random.Normal(DType::kBF16, {tokens, width})},
           {"ids", random.Ids(DType::kI32, tokens, kTopK, kExperts, Load::kSkewed)},
           {"weights", random.Uniform(DType::kF32, {tokens, kTopK}, 0, 1)}}};
}

OpCase EveryInputAndOutput(int tokens) {
  Random random(tokens);
  return {"Dispatch",
          std::string(kEveryPlanOutput) + R"(
            want: ["ids", "weights", "residual_weights", "packed", "dense_weights", "mask",
                   "expert_load", "y", "row_weights", "row_scales"]
            router { top_k: 2 zero_experts: 1 } ids_dtype: DTYPE_I64 transpose_scales: true
            layout { num_experts: 12 local_experts: 3 align: 4 ranks: 2 })",
          {{"logits", random.Normal(DType::kBF16, {tokens, 6})},
           {"bias", random.Normal(DType::kF32, {6})},
           {"forced_ids", random.Ids(DType::kI64, tokens, 2, 6, Load::kEven)},
           {"active_tokens", HostTensor::Filled(DType::kI32, {1}, tokens - 1)},
           {"expert_scales", random.Uniform(DType::kF32, {6}, 1, 2)},
           {"replicas", random.Ids(DType::kI32, 6, 2, 12, Load::kEven)},
           {"expert_map",
            HostTensor::Of(DType::kI32, {12}, {-1, 2, -1, -1, 0, -1, -1, -1, 1, -1, -1, -1})},
           {"x", random.AnyBits(DType::kF8E4M3, {tokens, 40})},
           {"x_scales", random.Normal(DType::kF32, {tokens, 3})}}};
}

OpCase FixedRows(int rows) {
  return {"Permute",
          absl::StrCat("layout { num_experts: 1 rows: ", rows, " }"),
          {{"x", HostTensor(DType::kF32, {1, 256})}, {"ids", HostTensor(DType::kI32, {1, 1})}}};
}

std::vector<OpCase> EachOp(int tokens, int width, uint64_t seed) {
  Random random(seed);
  OpCase permute = PermuteCase(tokens, width, random.Bits());
  OpCase plan{"Plan", "layout { num_experts: 256 align: 16 }", {{"ids", permute.inputs["ids"]}}};
  OpCase quantize{"Quantize", "", {{"x", permute.inputs["x"]}}};
  OpCase dispatch =
      RouteCase(tokens, random.Bits(),
                "layout { align: 2 } quantization { scale_layout: SCALE_LAYOUT_TRANSPOSED }");
  dispatch.method = "Dispatch";
  dispatch.inputs["x"] = permute.inputs["x"];
  return {RouteCase(tokens, random.Bits()),     plan,     permute,
          UnpermuteCase(tokens, width, random), quantize, dispatch,
          SortChunksCase(tokens, width, random)};
}

}  // namespace moed::test
