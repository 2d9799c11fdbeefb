#include "moed/server/transport/public_call.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/rpc/wire.h"

namespace moed::server {
namespace {

constexpr size_t kMostPublicBytes = 4096;

absl::Status TooLargeForPublicCall() {
  return absl::ResourceExhaustedError(
      absl::StrCat("request: health and reflection take at most ", kMostPublicBytes, " bytes"));
}

}  // namespace

PublicCall::~PublicCall() {
  if (place_ != nullptr) --call_.socket().public_calls;
}

absl::Status PublicCall::ReserveWaiting() {
  if (place_ != nullptr) return absl::OkStatus();
  MOED_ASSIGN_OR_RETURN(place_, waiting_.Take("call", 1));
  if (++call_.socket().public_calls <= kMostWaitingOfOneConnection) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("call: a connection may have ",
                                                   kMostWaitingOfOneConnection,
                                                   " open calls of health and reflection"));
}

absl::StatusOr<bool> PublicCall::Receive(google::protobuf::Message& message,
                                         std::chrono::seconds patience) {
  receiving_ = true;
  MOED_ASSIGN_OR_RETURN(const RawMessage request, AwaitMessage(patience));
  receiving_ = false;
  if (request == nullptr) return false;
  if (grpc_byte_buffer_length(request.get()) > kMostPublicBytes) return TooLargeForPublicCall();
  std::string bytes;
  for (const std::string_view piece : PiecesOf(*request)) bytes.append(piece);
  if (message.ParseFromString(bytes)) return true;
  return absl::InvalidArgumentError(absl::StrCat("request: is not a ", message.GetTypeName()));
}

// gRPC tells a message's size only when it has all of it, so this watches the socket meanwhile.
absl::StatusOr<RawMessage> PublicCall::AwaitMessage(std::chrono::seconds patience) {
  constexpr std::chrono::milliseconds kInterval(10);
  constexpr uint64_t kMostArrivingBytes = 1 << 20;
  const ClientSocket& socket = call_.socket();
  uint64_t start = socket.ReceivedBytes();
  Clock::time_point last_used = socket.last_used;
  for (auto waited = kInterval; waited < patience; waited += kInterval) {
    if (std::optional<RawMessage> message = call_.Receive(kInterval)) return *std::move(message);
    if (stopping_) return absl::UnavailableError("the server is stopping");
    MOED_RETURN_IF_ERROR(ReserveWaiting());
    const uint64_t received = socket.ReceivedBytes();
    // While an authorized call uses the same connection, the bytes may be its own, so the count
    // starts again.
    const Clock::time_point used_before = std::exchange(last_used, socket.last_used.load());
    if (last_used != used_before || socket.calls > 0) {
      start = received;
    }
    if (received > start + kMostArrivingBytes) return TooLargeForPublicCall();
  }
  return absl::DeadlineExceededError(
      absl::StrCat("request: none came within ", patience.count(), " seconds"));
}

absl::Status PublicCall::Send(const google::protobuf::Message& message) {
  if ((std::exchange(has_sent_, true) || call_.SendHeaders()) && call_.Send(Serialize(message))) {
    return absl::OkStatus();
  }
  return absl::CancelledError("the client has left or stopped reading");
}

void PublicCall::Finish(const absl::Status& status) {
  if (receiving_) {
    call_.Abort(status);
  } else {
    call_.Finish(status);
  }
}

}  // namespace moed::server
