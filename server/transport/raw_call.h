// One RPC through gRPC's C API. Unlike the C++ one, it lets a handler's own thread receive while it
// works, and stop waiting for a client at a time of its choosing.
#pragma once

#include <grpc/grpc.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "moed/server/runtime/base/job.h"
#include "moed/server/runtime/memory/bytes.h"
#include "moed/server/transport/connections.h"

namespace moed::server {

constexpr const char* kRequestIdHeader = "x-request-id";

struct DestroyRawMessage {
  void operator()(grpc_byte_buffer* message) const { grpc_byte_buffer_destroy(message); }
};
using RawMessage = std::unique_ptr<grpc_byte_buffer, DestroyRawMessage>;

Pieces PiecesOf(const grpc_byte_buffer& message);

gpr_timespec DeadlineAfter(std::chrono::microseconds time);

// A send is cancelled after `timeout` plus a second for each MiB, or at `end`. If `shortages` grows
// meanwhile, other calls lack the memory or the thread that the send holds, and it gets only a
// tenth of that time.
struct SendLimits {
  std::chrono::seconds timeout;
  std::function<uint64_t()> shortages;
  std::atomic<Clock::time_point> end = Clock::time_point::max();
};

class RawCall {
 public:
  // With `reads_sockets`, a thread that waits for this call also helps to poll all of the server's
  // sockets.
  RawCall(const SendLimits& send_limits, bool reads_sockets);
  ~RawCall();
  RawCall(const RawCall&) = delete;
  RawCall& operator=(const RawCall&) = delete;

  // Asks gRPC for the next call of a registered method. gRPC puts `tag` on `arrivals` when one
  // comes, and only then may the other methods be used.
  bool Await(grpc_server* server, void* method, bool with_message, grpc_completion_queue* arrivals,
             void* tag);

  // The same for a call of any other method.
  bool AwaitUnregistered(grpc_server* server, grpc_completion_queue* arrivals, void* tag);
  // Call this first, because gRPC forgets a call's peer when the call is cancelled.
  void FindSocket(const Connections& connections) { socket_ = connections.Find(Peer()); }

  ClientSocket& socket() const { return *socket_; }
  // The path of a call whose method is not registered.
  std::string_view Path() const;
  // The message that arrived with the call. Null unless Await asked for one.
  RawMessage TakeFirstMessage() { return RawMessage(std::exchange(received_, nullptr)); }
  std::string_view Header(std::string_view name) const;
  std::string Peer() const;
  bool Expired() const;
  bool Cancelled();

  const std::string& request_id() const { return request_id_; }
  void set_request_id(std::string id) { request_id_ = std::move(id); }

  // Reads what the sockets have now, for any call, unless another thread is waiting at them.
  void ReadSockets();
  // Lets the next message arrive while the thread does something else.
  void StartReceiving();
  // Returns nullopt if the time runs out, and a later Receive then still gets the message. Returns
  // null when the client has ended or left.
  std::optional<RawMessage> Receive(std::chrono::microseconds patience);

  // False when the client has left or stopped reading.
  bool SendHeaders();
  bool Send(Bytes message);
  // Ends the call, with a last message if there is one.
  void Finish(const absl::Status& status, std::optional<Bytes> message = std::nullopt);
  // Ends the call at once, without waiting for the client to take the status.
  void Abort(const absl::Status& status);

 private:
  class Batch;

  bool Run(Batch& batch);

  const SendLimits& send_limits_;
  grpc_completion_queue* const queue_;            // the call's own, for plucking
  grpc_completion_queue* empty_queue_ = nullptr;  // for ReadSockets
  grpc_call* call_ = nullptr;
  std::shared_ptr<ClientSocket> socket_;
  grpc_call_details details_{};
  grpc_metadata_array headers_{};
  std::string request_id_;
  bool sent_headers_ = false;

  // The addresses of `received_` and `cancelled_` are the tags of the operations that set them.
  bool receiving_ = false;
  grpc_byte_buffer* received_ = nullptr;
  enum class End : uint8_t { kUnasked, kAwaited, kSeen } end_ = End::kUnasked;
  int cancelled_ = 0;
};

}  // namespace moed::server
