#include "moed/server/transport/service.h"

#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <new>
#include <optional>

#include "moed/server/runtime/runtime.h"
#include "moed/server/transport/conversation.h"
#include "moed/server/transport/pollers.h"
#include "moed/server/transport/public_call.h"
#include "moed/server/transport/reflection.h"

namespace moed::server {
namespace {

using grpc::internal::RpcMethod;
using grpc::internal::RpcServiceMethod;

constexpr int kAwaitedCallsOfEachMethod = 4;
// Threads for calls that are sending their response, which no limit counts.
constexpr int kSpareThreads = 1024;

class RawService final : public Service, private grpc::Service {
 public:
  RawService(const Parts& parts, grpc::ServerBuilder& builder)
      : state_{parts}, arrivals_(builder.AddCompletionQueue()) {
    for (const Handlers::Method& method : parts.handlers.methods()) {
      if (method.path.empty()) break;
      // gRPC receives a unary method's whole request before the server sees its token. So with
      // tokens, each method is registered as a streaming one, and a stranger's request is never
      // read.
      const bool receives_later = method.is_exchange || parts.access.needs_token();
      registered_.push_back(new RpcServiceMethod(
          method.path.c_str(), receives_later ? RpcMethod::BIDI_STREAMING : RpcMethod::NORMAL_RPC,
          nullptr));
      AddMethod(registered_.back());
    }
    builder.RegisterService(this);
    // Without this, gRPC would answer unregistered methods itself, and put its own tags on our
    // queue.
    builder.RegisterAsyncGenericService(&unregistered_);
  }

  absl::Status Start(grpc::Server& server) override {
    server_ = server.c_server();
    const Limits& limits = state_.runtime.limits();
    pollers_.emplace(arrivals_->cq(),
                     state_.runtime.MostCalls() + limits.max_exchanges + PublicCall::kMostWaiting +
                         kSpareThreads,
                     state_.spinning, std::bind_front(&RawService::OnArrival, this));
    if (!pollers_->Start()) return NoThread();
    for (size_t method = 0; method <= registered_.size(); ++method) {
      for (int i = 0; i < kAwaitedCallsOfEachMethod; ++i) Await(method);
    }
    return absl::OkStatus();
  }

  void Drain(Clock::duration time) override {
    send_limits_.end = Clock::now() + time;
    state_.stopping = true;
  }

  void Stop() override { pollers_.reset(); }

 private:
  struct Arrival {
    size_t method;  // past the registered ones, any other
    RawCall call;
  };

  static absl::Status NoThread() {
    return absl::ResourceExhaustedError("queue: the server can start no more threads");
  }

  void Await(size_t method) {
    if (method == registered_.size()) {
      auto* const arrival = new Arrival{method, RawCall(send_limits_, /*reads_sockets=*/false)};
      if (!arrival->call.AwaitUnregistered(server_, arrivals_->cq(), arrival)) delete arrival;
      return;
    }
    const RpcServiceMethod& registered = *registered_[method];
    // gRPC hands the job of polling from one sleeping thread to the next. Many sleeping exchanges
    // would make that slow, so they take no part in it.
    const bool reads_sockets = !state_.handlers.methods()[method].is_exchange;
    // OnArrival deletes it.
    auto* const arrival = new Arrival{method, RawCall(send_limits_, reads_sockets)};
    if (!arrival->call.Await(server_, registered.server_tag(),
                             registered.method_type() == RpcMethod::NORMAL_RPC, arrivals_->cq(),
                             arrival)) {
      delete arrival;
    }
  }

  Pollers::Last OnArrival(const grpc_event& event, bool may_block) {
    using enum Pollers::Last;
    const std::unique_ptr<Arrival> arrival(static_cast<Arrival*>(event.tag));
    if (event.success == 0) return kNothing;  // the server is shutting down
    Await(arrival->method);
    RawCall& call = arrival->call;
    call.FindSocket(state_.connections);
    if (!may_block) ++thread_shortages_;
    if (arrival->method == registered_.size()) {
      may_block ? ServeUnregistered(call) : call.Abort(NoThread());
    } else if (may_block) {
      return Converse(state_, arrival->method, call) ? kLargeRequest : kSmallRequest;
    } else {
      Refuse(state_, arrival->method, call, NoThread());
    }
    return kNothing;
  }

  void ServeUnregistered(RawCall& raw) {
    PublicCall call(raw, public_calls_, state_.stopping);
    const std::string_view path = raw.Path();
    try {
      if (path == "/grpc.health.v1.Health/Check") {
        call.Finish(state_.health.Check(call));
      } else if (path == "/grpc.health.v1.Health/Watch") {
        call.Finish(state_.health.Watch(call));
      } else if (path == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" ||
                 path == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo") {
        call.Finish(ServeReflection(call));
      } else {
        raw.Abort(absl::UnimplementedError("method: is not one that this server knows"));
      }
    } catch (const std::bad_alloc&) {
      raw.Abort(HostIsFull());
    }
  }

  ServiceState state_;
  Quota public_calls_{"the open calls of health and reflection", PublicCall::kMostWaiting};
  std::atomic<uint64_t> thread_shortages_ = 0;
  SendLimits send_limits_{
      std::chrono::seconds(state_.runtime.limits().send_timeout_seconds),
      [this] { return thread_shortages_ + state_.runtime.host_bytes().shortages(); }};
  grpc::AsyncGenericService unregistered_;
  const std::unique_ptr<grpc::ServerCompletionQueue> arrivals_;
  std::vector<RpcServiceMethod*> registered_;  // by index in Handlers::methods()
  grpc_server* server_ = nullptr;
  std::optional<Pollers> pollers_;
};

}  // namespace

std::unique_ptr<Service> Service::Create(const Parts& parts, grpc::ServerBuilder& builder) {
  return std::make_unique<RawService>(parts, builder);
}

}  // namespace moed::server
