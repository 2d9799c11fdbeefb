#pragma once

#include <memory>
#include <string>
#include <utility>

#include "moed/client/cpp/transport/endpoint.h"
#include "moed/client/cpp/transport/staging.h"
#include "moed/client/cpp/transport/watchdog.h"

namespace moed::transport {

// All that a client keeps for one address. It is shared, because a name may stop leading to a
// server while calls still use it.
struct Server : std::enable_shared_from_this<Server> {
  Server(std::string address, const ClientOptions& options, bool has_peers, TaskPool& task_pool)
      : endpoint(std::move(address), options, has_peers),
        staging(endpoint, task_pool),
        watchdog(endpoint) {}

  Endpoint endpoint;
  Staging staging;
  Watchdog watchdog;
};

}  // namespace moed::transport
