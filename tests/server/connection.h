#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace moed::test {

struct ConnectionOptions {
  // In PEM. TLS is used when there are roots.
  std::string roots;
  std::string certificate;
  std::string key;
  std::map<std::string, std::string> headers;
  bool fixed_window = false;  // gRPC then takes little of a response that nobody reads
  bool pings_often = false;
};

// A gRPC connection that calls methods by name, which keeps gRPC's headers out of the tests.
class Connection {
 public:
  using Message = google::protobuf::Message;
  static constexpr std::chrono::minutes kPatience{3};

  explicit Connection(const std::string& address, ConnectionOptions options = {});

  // `method` is one of moed.v1.Moe, or a full path. A stream gets one message each way.
  absl::Status Call(const std::string& method, const Message& request, Message& response,
                    std::chrono::microseconds timeout = kPatience,
                    std::string* request_id = nullptr) const;
  absl::StatusOr<std::string> CallRaw(const std::string& path, const std::string& request) const;

 private:
  friend class Exchange;

  ConnectionOptions options_;
  std::shared_ptr<grpc::Channel> channel_;
};

// A stream of serialized messages. Destroying it cancels it.
class Exchange {
 public:
  explicit Exchange(const Connection& connection, const char* path = "/moed.v1.Moe/Exchange");
  ~Exchange();

  // One thread may send while another receives. False when the stream has ended.
  bool Send(const std::string& message);
  bool Receive(google::protobuf::Message& message);
  // Sends no more, skips what is unread, and gives the stream's status.
  absl::Status Finish();

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

// "SERVING", "NOT_SERVING", or what went wrong.
std::string Health(const Connection& connection, const std::string& service = "");

}  // namespace moed::test
