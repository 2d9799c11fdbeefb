#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "moed/server/rpc/handlers.h"

namespace moed::server {

// Prometheus metrics, served over HTTP until this is destroyed. docs/monitoring.md lists them.
class Metrics {
 public:
  // `address` is HOST:PORT. The others must outlive the metrics. `model` may be null.
  static absl::StatusOr<std::unique_ptr<Metrics>> Start(const std::string& address,
                                                        Runtime& runtime, const ServedModel* model,
                                                        const Handlers& handlers);
  virtual ~Metrics() = default;

  // With the chosen port.
  virtual std::string address() const = 0;
  // For a call, or a message on an exchange. Safe from any thread.
  virtual void Record(const Answer& answer, size_t received_bytes, size_t sent_bytes) = 0;
};

}  // namespace moed::server
