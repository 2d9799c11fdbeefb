#pragma once

#include <atomic>
#include <chrono>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "moed/server/runtime/base/quota.h"
#include "moed/server/transport/raw_call.h"

namespace moed::server {

// A call of health or reflection. These need no token, so their messages must be small, and the
// number that may wait is limited.
class PublicCall {
 public:
  // Each waiting call holds a thread.
  static constexpr int kMostWaiting = 4096;
  static constexpr int kMostWaitingOfOneConnection = 16;

  PublicCall(RawCall& call, Quota& waiting, const std::atomic<bool>& stopping)
      : call_(call), waiting_(waiting), stopping_(stopping) {}
  ~PublicCall();
  PublicCall(const PublicCall&) = delete;
  PublicCall& operator=(const PublicCall&) = delete;

  // Counts this call against the limits. Call it before any long wait.
  absl::Status ReserveWaiting();
  // False when the client sends no more.
  absl::StatusOr<bool> Receive(google::protobuf::Message& message, std::chrono::seconds patience);
  absl::Status Send(const google::protobuf::Message& message);
  bool Cancelled() { return call_.Cancelled(); }
  void Finish(const absl::Status& status);

 private:
  absl::StatusOr<RawMessage> AwaitMessage(std::chrono::seconds patience);

  RawCall& call_;
  Quota& waiting_;
  const std::atomic<bool>& stopping_;
  Quota::Share place_;
  bool has_sent_ = false;
  bool receiving_ = false;
};

}  // namespace moed::server
