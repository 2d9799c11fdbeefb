// One RPC, from its headers to its status.
#pragma once

#include <atomic>

#include "moed/server/runtime/runtime.h"
#include "moed/server/transport/raw_call.h"
#include "moed/server/transport/service.h"
#include "moed/server/transport/spinning.h"

namespace moed::server {

// What all calls share.
struct ServiceState : Service::Parts {
  Spinning spinning{spin_threads, runtime.calls_on_all_cpus()};
  std::atomic<bool> stopping = false;
  std::atomic<uint64_t> ids_made = 0;
  RateLimit refusals_logged{10};
  RateLimit errors_logged{10};
};

// `method` is an index in Handlers::methods(). Says whether the last request was large.
bool Converse(ServiceState& state, size_t method, RawCall& call);
// Ends the call without blocking.
void Refuse(ServiceState& state, size_t method, RawCall& call, const absl::Status& status);

}  // namespace moed::server
