#include "moed/client/cpp/stream.h"

#include <deque>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "google/protobuf/empty.pb.h"
#include "moed/client/cpp/client.h"
#include "moed/client/cpp/transport/forks.h"
#include "moed/client/cpp/transport/messages.h"
#include "moed/client/cpp/transport/pipe.h"
#include "moed/client/cpp/transport/placed_call.h"
#include "moed/client/cpp/transport/servers.h"
#include "moed/kernels/core/status_macros.h"

namespace moed {

using google::protobuf::Message;
using transport::Server;
using transport::Terms;

class Stream::State {
 public:
  explicit State(std::shared_ptr<transport::Servers> servers) : servers_(std::move(servers)) {}

  size_t pending() const { return pending_.size(); }

  // With a `response`, each attempt also waits for the answer.
  absl::Status Send(const Message& request, const CallOptions& options, Message* response) {
    const transport::Method* method = transport::FindExchangeMethod(request);
    if (method == nullptr) {
      return absl::InvalidArgumentError(
          absl::StrCat("a stream cannot carry ", request.GetTypeName()));
    }
    if (response != nullptr && method->response != response->GetDescriptor()) {
      return absl::InvalidArgumentError(
          absl::StrCat(request.GetTypeName(), " is not answered by a ", response->GetTypeName()));
    }
    const Terms terms = servers_->TermsFor(options);
    const auto attempt = [&](Server& server) {
      MOED_RETURN_IF_ERROR(TurnTo(server, terms));
      const transport::Envelope envelope = {method->exchange_field, ++last_id_};
      auto call = std::make_unique<transport::PlacedCall>(server, *method, terms, envelope);
      MOED_ASSIGN_OR_RETURN(const grpc::ByteBuffer message, call->Encode(request, options));
      MOED_RETURN_IF_ERROR(pipe_->Write(message, terms));
      pending_.push_back({std::move(call), &server, pipe_});
      return response != nullptr ? Receive(*response) : absl::OkStatus();
    };
    using enum transport::Choice;
    return servers_->Try(request, server_ == nullptr ? kNextInTurn : kHome, terms, attempt,
                         server_);
  }

  absl::Status Receive(Message& response) {
    MOED_RETURN_IF_ERROR(transport::CheckNotForked());
    if (pending_.empty()) return absl::FailedPreconditionError("no call is pending");
    const google::protobuf::Descriptor* expected = pending_.front().call->method().response;
    if (response.GetDescriptor() != expected) {
      return absl::InvalidArgumentError(absl::StrCat("the next answer is a ", expected->full_name(),
                                                     ", not a ", response.GetTypeName()));
    }
    const Pending oldest = std::move(pending_.front());
    pending_.pop_front();
    MOED_ASSIGN_OR_RETURN(grpc::ByteBuffer message, oldest.pipe->Read(oldest.call->terms()));
    MOED_RETURN_IF_ERROR(oldest.call->Decode(message, response));
    return servers_->CheckSameCheckpoint(response);
  }

 private:
  struct Pending {
    std::unique_ptr<transport::PlacedCall> call;
    const Server* server;
    std::shared_ptr<transport::Pipe> pipe;  // which may have ended, with the answer already in it
  };

  // Makes sure that pipe_ is open to this server. Pending calls keep their pipe, so that the order
  // of calls is preserved.
  absl::Status TurnTo(Server& server, const Terms& terms) {
    if (std::exchange(server_, &server) != &server) {
      pipe_ = nullptr;
      for (const Pending& earlier : pending_) {
        if (earlier.server == &server) pipe_ = earlier.pipe;
      }
    }
    if (pipe_ != nullptr && pipe_->IsOpen()) return absl::OkStatus();
    // The server may have restarted, and a call that was only sent cannot be retried.
    server.staging.DropIdle();
    MOED_ASSIGN_OR_RETURN(pipe_, transport::Pipe::Open(server.endpoint, terms));
    return absl::OkStatus();
  }

  std::shared_ptr<transport::Servers> servers_;
  Server* server_ = nullptr;
  std::shared_ptr<transport::Pipe> pipe_;
  std::deque<Pending> pending_;
  uint64_t last_id_ = 0;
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
