#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "moed/client/cpp/call_options.h"

namespace moed {

class Client;

// Calls over one Exchange stream, which cost less than unary ones and can be pipelined. They run
// and are answered in the order sent. Use a stream from one thread at a time; it starts no threads.
//
// A call that the server refuses fails only those that would read its outputs. One that times out
// or is cancelled ends the stream, as a lost connection does: the pending calls get UNAVAILABLE,
// and the next Send opens a new stream.
class Stream {
 public:
  // The first call connects.
  explicit Stream(const Client& client);
  Stream(Stream&& other) noexcept;
  Stream& operator=(Stream&& other) noexcept;
  // Cancels the calls that are pending.
  ~Stream();

  // Sends the request of any op, of ReadBuffer or of WriteBuffer. The request and the memory of
  // `options.inputs` are free again on return. After OK, the call is pending until it is received.
  absl::Status Send(const google::protobuf::Message& request, const CallOptions& options = {});
  // Waits for the answer to the oldest pending call, until that call's timeout.
  absl::Status Receive(google::protobuf::Message& response);

  // Sends and receives, while no other call is pending. A call that is safe to repeat is retried.
  absl::Status Call(const google::protobuf::Message& request, google::protobuf::Message& response,
                    const CallOptions& options = {});
  // Sends a message without an op, and waits for the empty answer.
  absl::Status Ping(const CallOptions& options = {});

  size_t pending() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace moed
