#include "moed/client/cpp/stream.h"

#include <deque>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "google/protobuf/empty.pb.h"
#include "moed/client/cpp/client.h"
#include "moed/client/cpp/pool/streamed_split.h"
#include "moed/client/cpp/transport/forks.h"
#include "moed/client/cpp/transport/lines.h"
#include "moed/client/cpp/transport/messages.h"
#include "moed/client/cpp/transport/servers.h"
#include "moed/kernels/core/status_macros.h"

namespace moed {

using google::protobuf::Message;
using transport::Method;
using transport::Server;
using transport::Terms;

class Stream::State {
 public:
  explicit State(std::shared_ptr<transport::Servers> servers) : servers_(std::move(servers)) {}

  size_t pending() const { return pending_.size(); }

  // With a `response`, each attempt also waits for the answer.
  absl::Status Send(const Message& request, const CallOptions& options, Message* response) {
    const Method* method = transport::FindExchangeMethod(request);
    if (method == nullptr) {
      return absl::InvalidArgumentError(
          absl::StrCat("a stream cannot carry ", request.GetTypeName()));
    }
    if (response != nullptr && method->response != response->GetDescriptor()) {
      return absl::InvalidArgumentError(
          absl::StrCat(request.GetTypeName(), " is not answered by a ", response->GetTypeName()));
    }
    const Outgoing call = {*method,
                           request,
                           dynamic_cast<const v1::ForwardRequest*>(&request),
                           options,
                           servers_->TermsFor(options),
                           response};
    if (call.forward == nullptr) return SendToAny(call);
    bool is_split = false;
    MOED_RETURN_IF_ERROR(pool::WithMap(
        *servers_, *call.forward, options, call.terms, [&](const transport::SharedMap& map) {
          is_split = map != nullptr && pool::SplitCall::Applies(*map, *call.forward, options);
          if (is_split) return SendToShards(call, map);
          return map == nullptr ? SendToAny(call) : SendToFirstPart(call, *map);
        }));
    return is_split && response != nullptr ? Receive(*response) : absl::OkStatus();
  }

  absl::Status Receive(Message& response) {
    MOED_RETURN_IF_ERROR(transport::CheckNotForked());
    if (pending_.empty()) return absl::FailedPreconditionError("no call is pending");
    const google::protobuf::Descriptor* expected = pending_.front().method->response;
    if (response.GetDescriptor() != expected) {
      return absl::InvalidArgumentError(absl::StrCat("the next answer is a ", expected->full_name(),
                                                     ", not a ", response.GetTypeName()));
    }
    const Pending oldest = std::move(pending_.front());
    pending_.pop_front();
    if (oldest.split != nullptr) return oldest.split->Receive(AsForward(response));
    const Terms terms = oldest.sent.call->terms();
    absl::Status status = oldest.sent.Receive(response, terms);
    if (!oldest.asked.has_value()) return status;
    const Server& server = *oldest.sent.server;
    if (status.ok()) {
      status = pool::CheckAnswer(*servers_, server, *oldest.asked, AsForward(response), terms);
    }
    // A pipelined call is not sent again, but the next one must not repeat its mistake.
    if (absl::IsFailedPrecondition(status)) servers_->survey().Doubt();
    return status;
  }

 private:
  struct Outgoing {
    const Method& method;
    const Message& request;
    const v1::ForwardRequest* forward;  // the request, if it is one
    const CallOptions& options;
    Terms terms;
    Message* response;
  };

  // It has either `sent` or `split`.
  struct Pending {
    const Method* method;
    transport::SentCall sent;
    std::optional<pool::Asked> asked;  // for a Forward
    std::unique_ptr<pool::StreamedSplit> split;
  };

  static v1::ForwardResponse& AsForward(Message& response) {
    return dynamic_cast<v1::ForwardResponse&>(response);
  }

  absl::Status Attempt(const Outgoing& call, Server& server, const Terms& terms) {
    Pending pending = {&call.method};
    MOED_ASSIGN_OR_RETURN(pending.sent,
                          lines_.Send(server, call.method, call.request, call.options, terms));
    if (call.forward != nullptr) pending.asked.emplace(*call.forward);
    pending_.push_back(std::move(pending));
    return call.response != nullptr ? Receive(*call.response) : absl::OkStatus();
  }

  absl::Status SendToAny(const Outgoing& call) {
    using enum transport::Choice;
    const auto attempt = [&](Server& server) {
      server_ = &server;
      return Attempt(call, server, call.terms);
    };
    return servers_->Try(call.request, server_ == nullptr ? kNextInTurn : kHome, call.terms,
                         attempt, server_);
  }

  absl::Status SendToFirstPart(const Outgoing& call, const transport::LayerMap& map) {
    const transport::LayerPart& part = map.parts.front();
    const auto in_use = [&](const Server& server) { return lines_.Reaches(server); };
    const auto attempt = [&](Server& server) {
      // A pipelined call must keep the caller's own terms for when it is received.
      if (call.response == nullptr) return Attempt(call, server, call.terms);
      return pool::Guarded(part, server, call.terms,
                           [&](const Terms& terms) { return Attempt(call, server, terms); });
    };
    return transport::TryEach(pool::ReplicasInOrder(part, map.turn++, in_use), call.request,
                              call.terms, attempt);
  }

  absl::Status SendToShards(const Outgoing& call, const transport::SharedMap& map) {
    auto split = std::make_unique<pool::StreamedSplit>(*servers_, *call.forward, call.options,
                                                       call.terms, call.response == nullptr);
    MOED_RETURN_IF_ERROR(split->Send(map, lines_, pending_.empty()));
    pending_.push_back({.method = &call.method, .split = std::move(split)});
    return absl::OkStatus();
  }

  std::shared_ptr<transport::Servers> servers_;
  Server* server_ = nullptr;  // of the last call that any server could have had
  transport::Lines lines_;
  std::deque<Pending> pending_;
};

Stream::Stream(const Client& client) : state_(std::make_unique<State>(client.servers_)) {}
Stream::Stream(Stream&& other) noexcept = default;

Stream& Stream::operator=(Stream&& other) noexcept {
  const Stream replaced(std::move(*this));
  state_ = std::move(other.state_);
  return *this;
}

Stream::~Stream() {
  if (transport::IsForkedChild()) std::ignore = state_.release();  // the parent's
}

absl::Status Stream::Send(const Message& request, const CallOptions& options) {
  return state_->Send(request, options, nullptr);
}

absl::Status Stream::Receive(Message& response) { return state_->Receive(response); }

absl::Status Stream::Call(const Message& request, Message& response, const CallOptions& options) {
  if (pending() > 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("receive the ", pending(), " pending answers before Call"));
  }
  return state_->Send(request, options, &response);
}

absl::Status Stream::Ping(const CallOptions& options) {
  google::protobuf::Empty nothing;
  return Call(nothing, nothing, options);
}

size_t Stream::pending() const { return state_->pending(); }

}  // namespace moed
