#include "moed/server/transport/health.h"

#include <algorithm>
#include <chrono>

#include "moed/kernels/core/status_macros.h"
#include "moed/server/transport/health.pb.h"
#include "moed/server/transport/public_call.h"

namespace moed::server {
namespace {

using grpc::health::v1::HealthCheckResponse;

absl::StatusOr<bool> AsksForOurService(PublicCall& call) {
  grpc::health::v1::HealthCheckRequest request;
  MOED_ASSIGN_OR_RETURN(const bool received, call.Receive(request, std::chrono::seconds(10)));
  if (!received) return absl::InvalidArgumentError("request: no message was received");
  return request.service().empty() || request.service() == "moed.v1.Moe";
}

HealthCheckResponse HealthAnswer(bool known, bool serving) {
  HealthCheckResponse response;
  response.set_status(!known    ? HealthCheckResponse::SERVICE_UNKNOWN
                      : serving ? HealthCheckResponse::SERVING
                                : HealthCheckResponse::NOT_SERVING);
  return response;
}

}  // namespace

absl::Status Health::Check(PublicCall& call) {
  MOED_ASSIGN_OR_RETURN(const bool known, AsksForOurService(call));
  if (!known) return absl::NotFoundError("service: is neither empty nor moed.v1.Moe");
  return call.Send(HealthAnswer(known, AwaitPhase(std::nullopt) == Phase::kServing));
}

absl::Status Health::Watch(PublicCall& call) {
  MOED_RETURN_IF_ERROR(call.ReserveWaiting());
  MOED_ASSIGN_OR_RETURN(const bool known, AsksForOurService(call));
  HealthCheckResponse told;
  for (std::optional<Phase> phase; phase != Phase::kStopped;) {
    if (call.Cancelled()) return absl::CancelledError();
    phase = AwaitPhase(phase);
    const HealthCheckResponse answer = HealthAnswer(known, phase == Phase::kServing);
    if (answer.status() != told.status()) MOED_RETURN_IF_ERROR(call.Send(told = answer));
  }
  return absl::UnavailableError("the server is stopping");
}

// The phase only moves forward, so a model that finishes loading cannot make a stopping server
// healthy again.
void Health::Reach(Phase phase) {
  const std::lock_guard lock(mutex_);
  phase_ = std::max(phase_, phase);
  changed_.notify_all();
}

Health::Phase Health::AwaitPhase(std::optional<Phase> known) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::seconds(1), [&] { return phase_ != known; });
  return phase_;
}

}  // namespace moed::server
