#pragma once

#include <list>
#include <mutex>
#include <stop_token>

#include "absl/functional/function_ref.h"
#include "moed/client/cpp/transport/endpoint.h"

namespace moed::transport {

// Tells a frozen server from a slow one, which still answers health checks. Calls then leave a
// frozen server while they have time for a replica, and a long prefill is never cut short.
class Watchdog {
 public:
  explicit Watchdog(Endpoint& endpoint) : endpoint_(endpoint) {}
  ~Watchdog() { closing_.request_stop(); }

  // Makes the attempt, which ends with UNAVAILABLE if the server freezes while `may_leave` holds.
  // That is called on another thread.
  absl::Status Guard(const Terms& terms, absl::FunctionRef<bool()> may_leave,
                     absl::FunctionRef<absl::Status(const Terms&)> attempt);

 private:
  struct Wait {
    absl::Time start;
    absl::FunctionRef<bool()> may_leave;
    std::stop_source stop;
  };

  void Check();

  Endpoint& endpoint_;
  std::mutex mutex_;
  std::list<Wait> waits_;  // the oldest first
  bool check_is_due_ = false;
  std::stop_source closing_;
  TaskPool thread_{1};  // last, so that it stops first
};

}  // namespace moed::transport
