#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "moed/client/cpp/pool/forward_calls.h"
#include "moed/client/cpp/transport/lines.h"

namespace moed::pool {

// A SplitCall on a stream. Writing to all shards before reading from any makes them work at once,
// without threads. Whatever has to be sent again goes as a unary call, because a pipe answers in
// order and may have later calls in it.
class StreamedSplit {
 public:
  // With `keep_copy`, the request and its inputs are free again when Send returns.
  StreamedSplit(Servers& servers, const v1::ForwardRequest& request, CallOptions options,
                Terms terms, bool keep_copy);

  // `lines_are_idle` says that no earlier call is pending, so that the gate can use them too.
  absl::Status Send(const transport::SharedMap& map, transport::Lines& lines, bool lines_are_idle);
  absl::Status Receive(v1::ForwardResponse& response);

 private:
  std::optional<transport::SentCall> SendLeg(Leg& leg, transport::Lines& lines);
  void ReceiveLeg(Leg& leg, const std::optional<transport::SentCall>& sent);

  Servers& servers_;
  v1::ForwardRequest copy_;
  const v1::ForwardRequest& request_;
  CallOptions options_;
  const Terms terms_;
  uint32_t turn_ = 0;
  std::unique_ptr<SplitCall> call_;
  std::vector<std::optional<transport::SentCall>> sent_;  // for each leg
};

}  // namespace moed::pool
