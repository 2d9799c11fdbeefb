#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/client/cpp/call_options.h"
#include "moed/client/cpp/transport/address.h"
#include "moed/client/cpp/transport/spinner.h"
#include "moed/client/cpp/transport/task_pool.h"
#include "moed/client/cpp/transport/wire.h"

namespace grpc {
class Channel;
class ClientContext;
class CompletionQueue;
}  // namespace grpc

namespace moed::transport {

// What all the RPCs of one call have in common.
struct Terms {
  absl::Duration timeout;
  std::stop_token stop;
  std::string request_id;
  bool wait_for_server = false;
  absl::Time deadline = absl::InfiniteFuture();
};

Terms TermsWithin(absl::Duration timeout, std::stop_token stop = {});

// Each UNAVAILABLE is one of two kinds: the call was never sent, or it was sent and may have run.
bool NeverArrived(const absl::Status& status);
bool WasInterrupted(const absl::Status& status);

struct Connection {
  std::shared_ptr<grpc::Channel> channel;
  std::string authorization;
};

// The connections to one address. A failure discards them all, so that the next call connects at
// once instead of waiting out gRPC's back-off.
class Endpoint {
 public:
  // With `has_peers`, an endpoint that is down is asked in the background until it serves again.
  Endpoint(std::string address, const ClientOptions& options, bool has_peers);
  ~Endpoint();

  const std::string& address() const { return address_; }
  const ClientOptions& options() const { return options_; }
  bool is_unix_socket() const { return IsUnixSocket(address_); }
  bool is_balanced() const { return IsBalanced(address_); }
  bool is_down() const { return down_; }
  // Whether the last call to end has timed out.
  bool is_silent() const { return silent_; }
  // Asks a server that counts as down, and waits only for a quick answer.
  void Recheck();

  // How many connections lead to the same server.
  int connections() const { return connections_to_use_; }
  void UseOneConnection() { connections_to_use_ = 1; }

  absl::StatusOr<grpc::ByteBuffer> Call(const std::string& path, const grpc::ByteBuffer& request,
                                        const Terms& terms, int connection = 0);
  absl::Status Call(const Message& request, Message& response, const Terms& terms);
  absl::Status CheckHealth(const Terms& terms);

  // The steps of Call, for streams. Start connects, and adds the headers to `context`.
  absl::StatusOr<std::shared_ptr<const Connection>> Start(grpc::ClientContext& context,
                                                          const Terms& terms, int connection = 0);
  absl::Status Conclude(const grpc::Status& status, const Connection& used, const Terms& terms);

  // Takes the next event of a call that has passed its deadline or has been cancelled.
  void AwaitEnd(grpc::CompletionQueue& queue, void*& tag, bool& ok) const;
  // The error for a call whose time is up. Later calls go elsewhere until the server answers again.
  absl::Status TimedOut(const Terms& terms, const Connection* used = nullptr);

  // Runs a chore on the endpoint's own thread, unless the endpoint is destroyed first.
  void Later(absl::Duration delay, std::function<void()> chore);
  // For a chore's RPC.
  Terms ChoreTerms() const;
  // Runs an RPC that must outlast its caller on a thread of the endpoint's, with terms for that.
  void Detach(const Terms& callers, std::function<void(const Terms&)> errand);

 private:
  grpc::Status Unary(const Connection& used, grpc::ClientContext& context, const std::string& path,
                     const grpc::ByteBuffer& request, grpc::ByteBuffer& response,
                     const Terms& terms);
  absl::StatusOr<std::shared_ptr<const Connection>> Open(int index);
  absl::Status Connect(const Connection& used, const Terms& terms);
  void Discard(const Connection& failed);
  void MarkDown();
  void Probe();

  const std::string address_;
  const ClientOptions options_;
  const bool has_peers_;
  std::atomic<int> connections_to_use_;
  std::atomic<bool> down_ = false;
  std::atomic<bool> probing_ = false;
  std::atomic<bool> silent_ = false;
  Spinner spinner_{options_};
  std::mutex mutex_;
  std::vector<std::shared_ptr<const Connection>> connections_;
  std::stop_source closing_;
  // Last, so that they stop first.
  TaskPool chores_{1};
  TaskPool errands_{64};
};

// For calling the servers of a balanced address one by one. Their certificates have its name.
ClientOptions OptionsForMembersOf(const Endpoint& balanced);

}  // namespace moed::transport
