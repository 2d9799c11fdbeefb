#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>

#include "absl/status/status.h"

namespace moed::server {

class PublicCall;

// Serves grpc.health.v1.Health. gRPC's own version uses the callback API. Its threads would then
// read most requests of every method, and would have to wake another thread to serve each. Safe
// from any thread.
class Health {
 public:
  // It is NOT_SERVING until this is called.
  void StartServing() { Reach(Phase::kServing); }
  // Turns NOT_SERVING for good, and ends each Watch after telling it.
  void StopServing() { Reach(Phase::kStopped); }

  absl::Status Check(PublicCall& call);
  absl::Status Watch(PublicCall& call);

 private:
  enum class Phase : uint8_t { kStarting, kServing, kStopped };

  void Reach(Phase phase);
  // Returns the phase as soon as it differs from `known`, or else after a second.
  Phase AwaitPhase(std::optional<Phase> known);

  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::kStarting;
};

}  // namespace moed::server
