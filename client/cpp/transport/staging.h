#pragma once

#include <atomic>
#include <memory>

#include "absl/status/statusor.h"
#include "moed/client/cpp/transport/stripes.h"

namespace moed::transport {

// The buffers through which large tensors bypass a call's own messages: shared memory where the
// server can map it, and else the server's own, filled over several connections. A block is reused
// by later calls, and freed when it has been idle for some seconds.
class Staging {
 public:
  Staging(Endpoint& endpoint, TaskPool& task_pool);

  // The size from which a tensor is worth staging.
  size_t Threshold() const;

  // Null where the server has no room for one, so that the tensors go inline.
  absl::StatusOr<std::unique_ptr<Lease>> Take(size_t size, const Terms& terms);
  // A block is not `reusable` while the server may still be working on it.
  void Give(std::unique_ptr<Lease> block, bool reusable);
  void DropIdle();

  absl::Status Fill(const Lease& block, Sources from, const Terms& terms);
  absl::Status Drain(const Lease& block, Targets to, const Terms& terms);

 private:
  class Idle;

  Endpoint& endpoint_;
  TaskPool& task_pool_;
  std::atomic<bool> can_share_;
  std::shared_ptr<Idle> idle_;
};

}  // namespace moed::transport
