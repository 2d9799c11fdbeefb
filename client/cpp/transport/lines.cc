#include "moed/client/cpp/transport/lines.h"

#include <utility>

#include "moed/kernels/core/status_macros.h"

namespace moed::transport {

absl::Status SentCall::Receive(Message& response, const Terms& terms) const {
  call->set_terms(terms);
  MOED_ASSIGN_OR_RETURN(grpc::ByteBuffer message, pipe->Read(terms));
  return call->Decode(message, response);
}

absl::StatusOr<SentCall> Lines::Send(Server& server, const Method& method, const Message& request,
                                     const CallOptions& options, const Terms& terms) {
  SentCall sent = {server.shared_from_this()};
  MOED_ASSIGN_OR_RETURN(sent.pipe, PipeTo(server, terms));
  const Envelope envelope = {method.exchange_field, ++last_id_};
  sent.call = std::make_unique<PlacedCall>(server, method, terms, envelope);
  MOED_ASSIGN_OR_RETURN(const grpc::ByteBuffer message, sent.call->Encode(request, options));
  MOED_RETURN_IF_ERROR(sent.pipe->Write(message, terms));
  return sent;
}

absl::StatusOr<std::shared_ptr<Pipe>> Lines::PipeTo(Server& server, const Terms& terms) {
  const auto found = lines_.find(&server);
  if (found != lines_.end() && found->second.pipe->IsOpen()) return found->second.pipe;
  std::erase_if(lines_, [](const auto& line) { return !line.second.pipe->IsOpen(); });
  // The server may have restarted, and a call that was only sent cannot be retried.
  server.staging.DropIdle();
  MOED_ASSIGN_OR_RETURN(std::shared_ptr<Pipe> pipe, Pipe::Open(server.endpoint, terms));
  lines_[&server] = {server.shared_from_this(), pipe};
  return pipe;
}

}  // namespace moed::transport
