#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/server/log.h"
#include "moed/server/runtime/base/server_limits.h"
#include "moed/server/runtime/devices/device.h"
#include "moed/server/runtime/layers/served_model.h"
#include "moed/server/transport/access.h"

namespace moed::server {

struct ServerOptions {
  std::vector<std::string> listen = {"127.0.0.1:50051"};
  Limits limits;
  // How long stopping waits for running calls and for clients to hang up.
  std::chrono::seconds drain{5};
  // Called when the device is lost or the weights cannot be loaded, after the cause has been logged
  // and health has turned NOT_SERVING. It must not stop the server, which would wait for it.
  std::function<void()> on_failure;
  AccessOptions access;
  std::string metrics_listen;       // HOST:PORT, or empty for no metrics
  std::optional<int> spin_threads;  // by default, a quarter of the CPUs
  ModelChoice model;
  // The age after which a connection takes no new calls, or 0 for never. By default it is five
  // minutes on a server that listens beyond loopback.
  std::optional<std::chrono::seconds> connection_age;
};

std::chrono::seconds ConnectionAge(const ServerOptions& options);

// Refuses an address that is malformed, or open to other hosts without protection.
absl::Status CheckAddresses(const ServerOptions& options);

// moed.v1.Moe, health and reflection on one device. It serves until it is destroyed.
class Server {
 public:
  // Returns when it listens. A model's weights are loaded after that, and health then turns
  // SERVING.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options,
                                                       std::unique_ptr<Device> device,
                                                       const Log& log);
  // Refuses new calls, drains, and returns when no call is running.
  virtual ~Server() = default;

  // As in `listen`, with the chosen ports.
  virtual const std::vector<std::string>& addresses() const = 0;
  // The metrics' address with its chosen port, or empty if they are off.
  virtual std::string metrics_address() const = 0;
  // Reads the tokens and certificates again. After a failure, the old ones stay in use.
  virtual absl::Status Reload() = 0;
};

}  // namespace moed::server
