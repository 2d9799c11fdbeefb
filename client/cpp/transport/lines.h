#pragma once

#include <map>
#include <memory>

#include "moed/client/cpp/transport/pipe.h"
#include "moed/client/cpp/transport/placed_call.h"

namespace moed::transport {

// A call that has been written to a pipe. Each pipe's calls must be received in the order sent.
struct SentCall {
  absl::Status Receive(Message& response, const Terms& terms) const;

  std::shared_ptr<Server> server;
  std::shared_ptr<Pipe> pipe;  // which may have ended, with the answer already in it
  std::unique_ptr<PlacedCall> call;
};

// A stream's pipes: one to each server that it has called.
class Lines {
 public:
  absl::StatusOr<SentCall> Send(Server& server, const Method& method, const Message& request,
                                const CallOptions& options, const Terms& terms);
  // Whether the last call to that server could be sent.
  bool Reaches(const Server& server) const { return lines_.contains(&server); }

 private:
  struct Line {
    std::shared_ptr<Server> server;
    std::shared_ptr<Pipe> pipe;
  };

  absl::StatusOr<std::shared_ptr<Pipe>> PipeTo(Server& server, const Terms& terms);

  std::map<const Server*, Line> lines_;
  uint64_t last_id_ = 0;
};

}  // namespace moed::transport
