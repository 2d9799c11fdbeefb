#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/client/cpp/transport/server.h"

namespace moed::transport {

// One attempt at a call. It decides how each tensor travels: in the message, borrowed instead of
// copied if it is large, or through a staging block.
class PlacedCall {
 public:
  PlacedCall(Server& server, const Method& method, Terms terms,
             std::optional<Envelope> envelope = std::nullopt);
  ~PlacedCall();

  const Terms& terms() const { return terms_; }
  void set_terms(const Terms& terms) { terms_ = terms; }

  // These three return ABORTED if the server has restarted and lost the staging block. The op has
  // not run in that case.

  // Stages the large inputs, and gives the message to send, which points into the others.
  absl::StatusOr<grpc::ByteBuffer> Encode(const Message& request, const CallOptions& options);
  // Parses the answer, and fills the caller's outputs.
  absl::Status Decode(grpc::ByteBuffer& answer, Message& response);
  // The error for the caller, given the RPC's.
  absl::Status Failed(const absl::Status& status) const;

 private:
  struct StagedOutput {
    Destination destination;
    size_t offset;
  };

  absl::Status Stage(Message& rest, std::vector<Attachment>& inputs);

  Server& server_;
  const Method& method_;
  Terms terms_;
  const std::optional<Envelope> envelope_;
  std::unique_ptr<Message> widened_;  // the request that is sent, if it is not the caller's
  std::vector<Destination> inline_outputs_;
  std::vector<StagedOutput> staged_outputs_;
  std::unique_ptr<Lease> block_;
  bool block_is_free_ = false;
};

absl::Status CallUnary(Server& server, const Method& method, const Message& request,
                       Message& response, const CallOptions& options, const Terms& terms);

}  // namespace moed::transport
