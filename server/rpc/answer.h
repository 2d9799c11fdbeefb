// What a handler is told of its client, and what it gives back. No protobuf or gRPC type is here.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "moed/server/runtime/base/job.h"
#include "moed/server/runtime/base/quota.h"
#include "moed/server/runtime/buffers/stale_ranges.h"
#include "moed/server/runtime/memory/bytes.h"

namespace moed::server {

struct Caller {
  // Whether it has left.
  absl::FunctionRef<bool()> abandoned;
  // The user whose memory it may import, or why it may use no regions.
  absl::FunctionRef<absl::StatusOr<uid_t>()> region_user;
  // Null unless the request is a message on an exchange.
  std::shared_ptr<Pipeline> pipeline;
};

struct Answer {
  // Clients drop a status that passes their limit on metadata, by default 8 KiB once escaped.
  static constexpr size_t kMaxStatusBytes = 1024;

  size_t method = 0;  // in Handlers::methods(): for a message on an exchange, its op
  absl::Status status;
  Bytes message;        // on an exchange, also after a failure
  Quota::Share memory;  // to be kept until the message is sent
  StageClock clock;
};

}  // namespace moed::server
