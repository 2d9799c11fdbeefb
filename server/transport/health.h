#pragma once

#include <memory>

namespace grpc {
class Service;
}  // namespace grpc

namespace moed::server {

// grpc.health.v1.Health on the synchronous server. gRPC's own is on the callback API, whose threads
// would read most requests, and have to wake another thread to serve each.
class Health {
 public:
  static std::unique_ptr<Health> Create();
  virtual ~Health() = default;

  virtual grpc::Service& methods() = 0;
  // It is NOT_SERVING until this is called. Both are safe from any thread.
  virtual void StartServing() = 0;
  // Turns NOT_SERVING for good, and ends each Watch after telling it.
  virtual void StopServing() = 0;
};

}  // namespace moed::server
