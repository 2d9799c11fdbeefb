#include "moed/client/cpp/transport/forks.h"

#include <pthread.h>

#include <mutex>

#include "grpc/grpc.h"

namespace moed::transport {
namespace {

bool is_forked_child = false;  // set while the child has only one thread

}  // namespace

void StartGrpc() {
  static std::once_flag started;
  std::call_once(started, [] {
    // There is no matching grpc_shutdown. Otherwise destroying the last client would shut gRPC
    // down, which can wait 10 s for a poller that a large message has started.
    grpc_init();
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
  });
}

bool IsForkedChild() { return is_forked_child; }

absl::Status CheckNotForked() {
  if (!is_forked_child) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process was forked from one that had made a client, and gRPC does not survive that; "
      "fork before making the first client, or exec");
}

}  // namespace moed::transport
