#include "moed/server/transport/conversation.h"

#include <algorithm>
#include <new>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/runtime.h"

namespace moed::server {
namespace {

// An exchange that waits for its client checks this often whether the server is stopping.
constexpr std::chrono::milliseconds kStopInterval(200);
// Checking whether the client has left takes a few µs, and so does starting to receive its next
// message. Both are done only for requests above this size, where that time does not matter.
constexpr size_t kLargeRequestBytes = 64 << 10;
constexpr size_t kMaxRequestIdBytes = 128;

std::string RequestIdOf(const RawCall& call, ServiceState& state) {
  const std::string_view given = call.Header(kRequestIdHeader);
  if (!given.empty() && given.size() <= kMaxRequestIdBytes &&
      std::ranges::all_of(given, absl::ascii_isgraph)) {
    return std::string(given);
  }
  return absl::StrCat(state.runtime.id(), "-", ++state.ids_made);
}

class Conversation {
 public:
  Conversation(ServiceState& state, size_t method, RawCall& call)
      : state_(state), method_(method), call_(call) {
    call_.set_request_id(RequestIdOf(call, state));
  }

  void Run() {
    absl::Status status = CheckToken();
    try {
      if (status.ok()) {
        ClientSocket& socket = call_.socket();
        ++socket.calls;
        const absl::Cleanup leave = [&] {
          socket.last_used = Clock::now();
          --socket.calls;
        };
        status = state_.handlers.methods()[method_].is_exchange ? ServeExchange() : ServeOne();
      }
    } catch (const std::bad_alloc&) {
      status = HostIsFull();
    }
    if (finished_) return;
    Record({.method = method_, .status = status}, 0, 0);
    call_.Finish(status);
  }

  bool had_large_request() const { return received_ > kLargeRequestBytes; }

  void Refuse(const absl::Status& status) {
    Record({.method = method_, .status = status}, 0, 0);
    call_.Abort(status);
  }

 private:
  absl::Status CheckToken() const {
    return state_.access.CheckToken(call_.Header("authorization"));
  }

  absl::Status ServeOne() {
    RawMessage request = state_.access.needs_token() ? AwaitMessage() : call_.TakeFirstMessage();
    if (request == nullptr) {
      return call_.Cancelled() ? ClientLeft()
                               : absl::InvalidArgumentError("request: no message was received");
    }
    MOED_RETURN_IF_ERROR(CheckWanted(*request));
    Answer answer = Serve(std::move(request));
    // This status may reach the client before its own timer fires.
    if (absl::IsCancelled(answer.status) && call_.Expired()) answer.status = DeadlinePassed();
    const size_t sent = answer.status.ok() ? answer.message.size() : 0;
    Record(answer, received_, sent);
    finished_ = true;
    if (answer.status.ok()) {
      call_.Finish(answer.status, std::move(answer.message));
    } else {
      call_.Finish(answer.status);
    }
    return absl::OkStatus();
  }

  absl::Status ServeExchange() {
    MOED_ASSIGN_OR_RETURN(const Quota::Share open, state_.runtime.exchanges().Take("exchange", 1));
    pipeline_ = std::make_shared<Pipeline>();
    bool heard = call_.SendHeaders();
    while (heard) {
      RawMessage request = NextOfExchange();
      if (state_.stopping) {
        return absl::UnavailableError("the server is stopping; unanswered messages have not run");
      }
      if (request == nullptr) break;
      MOED_RETURN_IF_ERROR(CheckToken());  // which a reload may have withdrawn
      MOED_RETURN_IF_ERROR(CheckWanted(*request));
      if (IsLarge(*request)) call_.StartReceiving();
      Answer answer = Serve(std::move(request));
      Record(answer, received_, answer.message.size());
      heard = call_.Send(std::move(answer.message));
    }
    return heard && !call_.Cancelled() ? absl::OkStatus() : ClientLeft();
  }

  RawMessage NextOfExchange() {
    const Clock::time_point soon = Clock::now() + Spinning::kAfterCall;
    RawMessage message;
    bool received = false;
    if (prompt_ && !state_.spinning.Busy()) {
      call_.StartReceiving();
      state_.spinning.Until(Spinning::Role::kEager, [&] {
        call_.ReadSockets();
        std::optional<RawMessage> polled = call_.Receive({});
        received = polled.has_value();
        if (received) message = *std::move(polled);
        return received || Clock::now() > soon;
      });
    }
    if (!received) message = AwaitMessage();
    prompt_ = Clock::now() < soon;
    return message;
  }

  // Null when there are no more for this call.
  RawMessage AwaitMessage() {
    while (pipeline_ == nullptr || !state_.stopping) {
      if (std::optional<RawMessage> message = call_.Receive(kStopInterval)) {
        return *std::move(message);
      }
    }
    return nullptr;
  }

  static absl::Status ClientLeft() {
    return absl::CancelledError("the client has left or stopped reading");
  }

  static absl::Status DeadlinePassed() {
    return absl::DeadlineExceededError("the deadline has passed");
  }

  static bool IsLarge(grpc_byte_buffer& request) {
    return grpc_byte_buffer_length(&request) > kLargeRequestBytes;
  }

  absl::Status CheckWanted(grpc_byte_buffer& request) {
    if (call_.Expired()) return DeadlinePassed();
    return IsLarge(request) && call_.Cancelled() ? ClientLeft() : absl::OkStatus();
  }

  // Frees the request before the response is sent, which may take long.
  Answer Serve(RawMessage request) {
    const auto abandoned = [this] { return call_.Expired() || call_.Cancelled(); };
    const auto region_user = [this] { return state_.access.RegionUser(call_.Peer()); };
    received_ = grpc_byte_buffer_length(request.get());
    state_.spinning.CallBegins();
    const absl::Cleanup ended = [this] { state_.spinning.CallEnds(); };
    return state_.handlers.Serve(method_, PiecesOf(*request), {abandoned, region_user, pipeline_});
  }

  void Record(const Answer& answer, size_t received, size_t sent) const {
    if (state_.metrics != nullptr) state_.metrics->Record(answer, received, sent);
    const absl::Status& status = answer.status;
    // Clients' mistakes must not be able to flood the log, nor to hide the server's own.
    const bool internal = absl::IsInternal(status);
    const bool notable =
        !status.ok() && (internal ? state_.errors_logged : state_.refusals_logged).Allows();
    const LogLevel level = !notable   ? LogLevel::kDebug
                           : internal ? LogLevel::kError
                                      : LogLevel::kInfo;
    if (!state_.log.Shows(level)) return;
    const std::string peer = call_.Peer();
    const std::optional<uid_t> user = UserOfUnixPeer(peer);
    state_.log.Write(
        level,
        status.ok() ? "served" : std::string(status.message().substr(0, Answer::kMaxStatusBytes)),
        {{"request_id", call_.request_id()},
         {"method", state_.handlers.methods()[answer.method].name},
         {"code", absl::StatusCodeToString(status.code())},
         {"peer", user.has_value() ? absl::StrCat("unix:uid=", *user) : peer}});
  }

  ServiceState& state_;
  const size_t method_;
  RawCall& call_;
  size_t received_ = 0;
  std::shared_ptr<Pipeline> pipeline_;  // null unless it is an exchange
  bool prompt_ = false;                 // whether the last message came soon enough to spin for
  bool finished_ = false;
};

}  // namespace

bool Converse(ServiceState& state, size_t method, RawCall& call) {
  Conversation conversation(state, method, call);
  conversation.Run();
  return conversation.had_large_request();
}

void Refuse(ServiceState& state, size_t method, RawCall& call, const absl::Status& status) {
  Conversation(state, method, call).Refuse(status);
}

}  // namespace moed::server
