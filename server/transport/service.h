#pragma once

#include <memory>

#include "moed/server/log.h"
#include "moed/server/metrics.h"
#include "moed/server/rpc/handlers.h"
#include "moed/server/transport/access.h"
#include "moed/server/transport/connections.h"
#include "moed/server/transport/health.h"

namespace grpc {
class Server;
class ServerBuilder;
}  // namespace grpc

namespace moed::server {

// moed.v1.Moe, health and reflection on threads of their own: a call runs on the thread that
// received it.
class Service {
 public:
  // All must outlive the service.
  struct Parts {
    Runtime& runtime;
    Handlers& handlers;
    const Access& access;
    const Connections& connections;
    Health& health;
    const Log& log;
    Metrics* metrics;  // may be null
    int spin_threads;
  };

  // The service must outlive the server that is built.
  static std::unique_ptr<Service> Create(const Parts& parts, grpc::ServerBuilder& builder);
  virtual ~Service() = default;

  virtual absl::Status Start(grpc::Server& server) = 0;
  // Ends each exchange after its current message, and cancels all sending after `time`.
  virtual void Drain(Clock::duration time) = 0;
  // After the server has shut down, and before it is destroyed.
  virtual void Stop() = 0;
};

}  // namespace moed::server
