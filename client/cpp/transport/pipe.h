#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "moed/client/cpp/transport/endpoint.h"

namespace moed::transport {

// One Exchange RPC, driven by the thread that calls it. Any failure, a timeout included, ends it.
class Pipe {
 public:
  static absl::StatusOr<std::shared_ptr<Pipe>> Open(Endpoint& endpoint, const Terms& terms);
  virtual ~Pipe() = default;

  // Returns when gRPC is done with the message. Meanwhile it collects answers, or a server that
  // waits to send one would never read on.
  virtual absl::Status Write(const grpc::ByteBuffer& message, const Terms& terms) = 0;
  // Answers that arrived before the stream ended can still be read afterwards.
  virtual absl::StatusOr<grpc::ByteBuffer> Read(const Terms& terms) = 0;
  // If the stream has been idle, this first checks whether the server has hung up.
  virtual bool IsOpen() = 0;
};

}  // namespace moed::transport
