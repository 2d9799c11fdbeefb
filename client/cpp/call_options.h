#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <stop_token>
#include <string>

#include "absl/time/time.h"

namespace moed {

struct ClientOptions {
  // For each call that sets none of its own.
  absl::Duration timeout = absl::Minutes(1);
  // A server that has not accepted the connection by then is UNAVAILABLE.
  absl::Duration connect_timeout = absl::Seconds(3);

  // The most connections to one server, and threads, that a large tensor is spread over.
  int connections = 8;
  // Sends large tensors in the call's messages, instead of through shared memory or extra
  // connections.
  bool always_inline = false;
  // How long a thread polls for an answer before it sleeps, which makes quick calls quicker. By
  // default 2.5 ms, or 0 in a process with fewer than four CPUs.
  std::optional<absl::Duration> spin;

  // Paths of PEM files, any of which turns TLS on for TCP; a Unix socket is always plain. They
  // and the token are read again for each new connection.
  std::string tls_ca;    // what signed the server's certificate; by default the system's roots
  std::string tls_cert;  // this client's certificate and key, for mutual TLS
  std::string tls_key;
  // The name to expect in the server's certificate, where it is not the address's host.
  std::string tls_server_name;
  // A file whose first token is sent as the bearer token.
  std::string token_file;
  // Lets the token go without TLS to an address that is neither loopback nor a Unix socket.
  bool insecure = false;
};

struct CallOptions {
  // For the whole call, with its transfers and retries.
  std::optional<absl::Duration> timeout;
  // Waits until the timeout for a server that is not up yet, instead of failing at once.
  bool wait_for_server = false;
  // Cancels the call, from any thread.
  std::stop_token stop;
  // Sent as x-request-id, which the server logs.
  std::string request_id;

  // The elements of the request's tensors, by field name, where they lie in the caller's memory.
  // The request then gives only shape and dtype; see EmptyTensor.
  std::map<std::string, std::span<const std::byte>> inputs;
  // Memory for the elements of the response's tensors. Each needs room for the most rows that the
  // call could produce. The names are added to the request's `want`, and the response gives only
  // shape and dtype.
  std::map<std::string, std::span<std::byte>> outputs;
};

struct BufferOptions {
  // How long the buffer outlives a client that dies. By default, the server's lease.
  std::optional<absl::Duration> lease;
  // For a client's own memory: the server will not write to it.
  bool read_only = false;
  // For the call that makes the buffer.
  CallOptions call;
};

}  // namespace moed
