#include "moed/server/transport/health.h"

#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/method_handler.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>

#include "moed/server/transport/health.pb.h"

namespace moed::server {
namespace {

using grpc::internal::RpcMethod;
using grpc::internal::RpcServiceMethod;
using Request = grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;

class HealthService final : public Health, private grpc::Service {
 public:
  HealthService() {
    AddMethod(new RpcServiceMethod(
        "/grpc.health.v1.Health/Check", RpcMethod::NORMAL_RPC,
        new grpc::internal::RpcMethodHandler<HealthService, grpc::ByteBuffer, Response>(
            &HealthService::Check, this)));
    AddMethod(new RpcServiceMethod(
        "/grpc.health.v1.Health/Watch", RpcMethod::SERVER_STREAMING,
        new grpc::internal::ServerStreamingHandler<HealthService, grpc::ByteBuffer, Response>(
            &HealthService::Watch, this)));
  }

  grpc::Service& methods() override { return *this; }
  void StartServing() override { Reach(Phase::kServing); }
  void StopServing() override { Reach(Phase::kStopped); }

 private:
  enum class Phase : uint8_t { kStarting, kServing, kStopped };

  // Never goes back, so that a model which finishes loading cannot revive a server that stops.
  void Reach(Phase phase) {
    const std::lock_guard lock(mutex_);
    phase_ = std::max(phase_, phase);
    changed_.notify_all();
  }

  // At once if it is not `known`, and otherwise when it changes or after a second.
  Phase AwaitPhase(std::optional<Phase> known) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::seconds(1), [&] { return phase_ != known; });
    return phase_;
  }

  // Anyone may call, so a large request is not copied.
  static bool NamesOurService(grpc::ByteBuffer bytes) {
    constexpr size_t kMostBytes = 4096;
    Request request;
    return bytes.Length() <= kMostBytes &&
           grpc::SerializationTraits<Request>::Deserialize(&bytes, &request).ok() &&
           (request.service().empty() || request.service() == "moed.v1.Moe");
  }

  static Response Answer(const grpc::ByteBuffer& request, Phase phase) {
    Response response;
    const bool known = NamesOurService(request);
    response.set_status(!known                     ? Response::SERVICE_UNKNOWN
                        : phase == Phase::kServing ? Response::SERVING
                                                   : Response::NOT_SERVING);
    return response;
  }

  grpc::Status Check(grpc::ServerContext* /*context*/, const grpc::ByteBuffer* request,
                     Response* response) {
    *response = Answer(*request, AwaitPhase(std::nullopt));
    if (response->status() != Response::SERVICE_UNKNOWN) return grpc::Status::OK;
    return {grpc::StatusCode::NOT_FOUND, "service: is neither empty nor moed.v1.Moe"};
  }

  grpc::Status Watch(grpc::ServerContext* context, const grpc::ByteBuffer* request,
                     grpc::ServerWriter<Response>* writer) {
    Response told;
    for (std::optional<Phase> phase; phase != Phase::kStopped;) {
      if (context->IsCancelled()) return grpc::Status::CANCELLED;
      phase = AwaitPhase(phase);
      const Response answer = Answer(*request, *phase);
      if (answer.status() != told.status()) writer->Write(told = answer);
    }
    return {grpc::StatusCode::UNAVAILABLE, "the server is stopping"};
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::kStarting;
};

}  // namespace

std::unique_ptr<Health> Health::Create() { return std::make_unique<HealthService>(); }

}  // namespace moed::server
