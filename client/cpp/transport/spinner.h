#pragma once

#include <atomic>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "moed/client/cpp/call_options.h"

namespace moed::transport {

// Waking a thread takes a large part of a quick call. So a wait first polls without sleeping,
// unless the previous wait was longer than the polling time or many threads are waiting.
class Spinner {
 public:
  explicit Spinner(const ClientOptions& options);

  // Calls `poll` until it returns true, or else `block` once.
  void Wait(absl::FunctionRef<bool()> poll, absl::FunctionRef<void()> block);

 private:
  const absl::Duration limit_;
  const int max_waiting_;
  std::atomic<bool> last_was_quick_ = false;
};

}  // namespace moed::transport
