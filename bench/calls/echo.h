// The floor under any call: gRPC alone moves as many raw bytes over one connection, with no
// protobuf, no deadline and no work.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/bench/calls/loops.h"

namespace moed::bench {

enum class Rpc : uint8_t {
  kUnary,
  kStream,
  kPipelined,  // on a stream, with all of a step's requests sent before any answer is read
};

// The bytes of one call's messages.
struct Trip {
  size_t sent = 0;
  size_t received = 0;
};

// The echo server runs in a child process, because moed is a separate process too. It listens on
// loopback TCP and on a Unix socket.
class EchoServer {
 public:
  static absl::StatusOr<std::unique_ptr<EchoServer>> Start();

  EchoServer(pid_t child, int port) : child_(child), port_(port) {}
  EchoServer(const EchoServer&) = delete;
  EchoServer& operator=(const EchoServer&) = delete;
  ~EchoServer();

  // A client with a connection of its own.
  Step Connect(bool unix_socket, Rpc rpc, const std::vector<Trip>& trips) const;

 private:
  pid_t child_;
  int port_;
};

}  // namespace moed::bench
