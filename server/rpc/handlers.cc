#include "moed/server/rpc/handlers.h"

#include <array>
#include <functional>
#include <new>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/kernels.h"
#include "moed/server/rpc/buffer_requests.h"
#include "moed/server/rpc/forward_request.h"
#include "moed/server/rpc/info_requests.h"
#include "moed/server/rpc/op_request.h"
#include "moed/server/rpc/typed_call.h"
#include "moed/v1/moe.pb.h"

namespace moed::server {
namespace {

const google::protobuf::ServiceDescriptor& MoeService() {
  return *v1::ExchangeRequest::descriptor()->file()->service(0);
}

// An ExchangeResponse around the answer. Its field has the same number as the request's op.
void WrapForExchange(uint64_t id, int op_number, Answer& answer) {
  Bytes wrapped;
  AppendVarintField(v1::ExchangeResponse::kIdFieldNumber, id, wrapped);
  if (!answer.status.ok()) {
    v1::Error error;
    error.set_code(static_cast<int32_t>(answer.status.code()));
    error.set_message(std::string(answer.status.message().substr(0, Answer::kMaxStatusBytes)));
    AppendField(v1::ExchangeResponse::kErrorFieldNumber, Serialize(error), wrapped);
  } else if (op_number != 0) {
    AppendField(op_number, std::move(answer.message), wrapped);
  }
  answer.message = std::move(wrapped);
}

void MarkOutputsUnwritten(const v1::ExchangeRequest& request, const Serving& serving) {
  const auto* op_field = request.GetDescriptor()->FindFieldByNumber(request.op_case());
  if (!serving.request().parsed() || op_field == nullptr) {
    serving.caller().pipeline->lost_track = true;
    return;
  }
  if (request.has_write_buffer()) {
    v1::BufferSlice slice = request.write_buffer().slice();
    slice.set_size(TotalSize(serving.request().Data(request.write_buffer().data())));
    serving.MarkUnwritten(slice);
    return;
  }
  const google::protobuf::Message& op = request.GetReflection()->GetMessage(request, op_field);
  const auto* into = op.GetDescriptor()->FindFieldByName("into");
  for (int i = 0; into != nullptr && i < op.GetReflection()->FieldSize(op, into); ++i) {
    const google::protobuf::Message& entry = op.GetReflection()->GetRepeatedMessage(op, into, i);
    serving.MarkUnwritten(static_cast<const v1::BufferSlice&>(
        entry.GetReflection()->GetMessage(entry, into->message_type()->map_value())));
  }
}

template <class Op, class Request>
absl::Status ServeTyped(const OpSchema& schema, const Request& request, Serving& serving) {
  TypedCall<Op> call;
  MOED_RETURN_IF_ERROR(ReadOptions(schema.options, request, call.options()));
  OpRequest op{schema, call, request, request.want(), request.into(), request.timed()};
  if constexpr (requires { request.load_counter(); }) op.load_counter = request.load_counter();
  if constexpr (std::is_same_v<Op, Forward>) {
    return ServeForward(op, request, call, serving);
  } else {
    return ServeOp(op, serving);
  }
}

}  // namespace

class Handlers::Bindings {
 public:
  using Message = google::protobuf::Message;

  Bindings(Runtime& runtime, const ServedModel* model)
      : runtime_(runtime), model_(model), bound_(MoeService().method_count()) {}

  absl::Status BindAll() {
    absl::Status status;
#define MOED_BIND(Op, ...) status.Update(BindOp<Op, v1::Op##Request>());
    MOED_FOR_EACH_SERVED_OP(MOED_BIND)
#undef MOED_BIND
    Bind<v1::GetInfoRequest, v1::GetLoadRequest, v1::CreateBufferRequest, v1::ReadBufferRequest,
         v1::WriteBufferRequest, v1::ExportBufferRequest, v1::ImportBufferRequest,
         v1::DeleteBufferRequest>();
    BindingOf<v1::ExchangeRequest>();
    status.Update(CheckComplete());
    return status;
  }

  void Serve(const Pieces& bytes, const Caller& caller, Answer& answer) {
    alignas(std::max_align_t) std::array<char, 4096> first_block;  // holds a usual request
    google::protobuf::Arena arena(first_block.data(), first_block.size());
    const Binding& binding = bound_[answer.method];
    Message& request = *binding.prototype->New(&arena);
    Incoming incoming(bytes);
    Serving serving(runtime_, model_, caller, incoming, answer);
    try {
      answer.status = incoming.Parse(request, runtime_.host_bytes());
      if (answer.status.ok()) answer.status = Run(request, serving, answer.method);
    } catch (const std::bad_alloc&) {
      answer.status = HostIsFull();
    }
    if (answer.status.ok()) serving.MarkWritten();
    if (binding.serve != nullptr) return;
    const auto& message = static_cast<const v1::ExchangeRequest&>(request);
    if (!answer.status.ok() && caller.pipeline != nullptr) MarkOutputsUnwritten(message, serving);
    const uint64_t id = message.id() != 0
                            ? message.id()
                            : incoming.LeadingVarint(v1::ExchangeRequest::kIdFieldNumber);
    WrapForExchange(id, message.op_case(), answer);
  }

 private:
  struct Binding {
    const Message* prototype = nullptr;
    std::function<absl::Status(const Message&, Serving&)> serve;  // null for Exchange
  };

  // For a message on an exchange, `method` becomes that of its op.
  absl::Status Run(const Message& request, Serving& serving, size_t& method) {
    if (bound_[method].serve != nullptr) return bound_[method].serve(request, serving);
    const int op_number = static_cast<const v1::ExchangeRequest&>(request).op_case();
    if (op_number == v1::ExchangeRequest::OP_NOT_SET) {
      method = bound_.size();
      if (request.GetReflection()->GetUnknownFields(request).empty()) return absl::OkStatus();
      return absl::InvalidArgumentError("op: is not one that this server knows");
    }
    const auto* field = request.GetDescriptor()->FindFieldByNumber(op_number);
    method = MethodOf(field->message_type());
    return bound_[method].serve(request.GetReflection()->GetMessage(request, field), serving);
  }

  // Each method has a request type of its own.
  size_t MethodOf(const google::protobuf::Descriptor* request) const {
    int method = 0;
    while (service_.method(method)->input_type() != request) ++method;
    return method;
  }

  template <class Request>
  Binding& BindingOf() {
    Binding& binding = bound_[MethodOf(Request::descriptor())];
    binding.prototype = &Request::default_instance();
    return binding;
  }

  template <class... Requests>
  void Bind() {
    ((BindingOf<Requests>().serve =
          [](const Message& request, Serving& serving) {
            return server::Serve(static_cast<const Requests&>(request), serving);
          }),
     ...);
  }

  template <class Op, class Request>
  absl::Status BindOp() {
    TypedCall<Op> example;
    const auto& method = *service_.method(static_cast<int>(MethodOf(Request::descriptor())));
    MOED_ASSIGN_OR_RETURN(OpSchema schema,
                          OpSchema::Resolve(example, *method.input_type(), *method.output_type()));
    MOED_ASSIGN_OR_RETURN(schema.options, MatchOptions<typename Op::Options>(*method.input_type()));
    BindingOf<Request>().serve = [schema = std::move(schema)](const Message& message,
                                                              Serving& serving) {
      return ServeTyped<Op>(schema, static_cast<const Request&>(message), serving);
    };
    return absl::OkStatus();
  }

  absl::Status CheckComplete() const {
    for (int method = 0; method < service_.method_count(); ++method) {
      if (bound_[method].prototype != nullptr) continue;
      return absl::InternalError(
          absl::StrCat(service_.method(method)->full_name(), " has no handler"));
    }
    return absl::OkStatus();
  }

  const google::protobuf::ServiceDescriptor& service_ = MoeService();
  Runtime& runtime_;
  const ServedModel* const model_;
  std::vector<Binding> bound_;  // in the service's order
};

absl::StatusOr<std::unique_ptr<Handlers>> Handlers::Create(Runtime& runtime,
                                                           const ServedModel* model) {
  std::unique_ptr<Handlers> handlers(new Handlers(runtime, model));
  MOED_RETURN_IF_ERROR(handlers->bindings_->BindAll());
  return handlers;
}

Handlers::Handlers(Runtime& runtime, const ServedModel* model)
    : bindings_(std::make_unique<Bindings>(runtime, model)) {
  for (int i = 0; i < MoeService().method_count(); ++i) {
    const auto& method = *MoeService().method(i);
    methods_.push_back({std::string(method.name()),
                        absl::StrCat("/", MoeService().full_name(), "/", method.name()),
                        method.client_streaming()});
  }
  methods_.push_back({"Echo"});
}

Handlers::~Handlers() = default;

Answer Handlers::Serve(size_t method, const Pieces& request, const Caller& caller) {
  Answer answer{.method = method};
  bindings_->Serve(request, caller, answer);
  answer.clock.End(Stage::kEncode);
  return answer;
}

}  // namespace moed::server
