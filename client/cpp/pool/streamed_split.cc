#include "moed/client/cpp/pool/streamed_split.h"

#include <utility>

#include "moed/kernels/core/status_macros.h"

namespace moed::pool {

using transport::SentCall;

StreamedSplit::StreamedSplit(Servers& servers, const v1::ForwardRequest& request,
                             CallOptions options, Terms terms, bool keep_copy)
    : servers_(servers),
      request_(keep_copy ? copy_ : request),
      options_(std::move(options)),
      terms_(std::move(terms)) {
  if (!keep_copy) return;
  copy_ = request;
  for (const auto& [name, bytes] : std::exchange(options_.inputs, {})) {
    transport::MutableTensorIn(copy_, *v1::ForwardRequest::descriptor()->FindFieldByName(name))
        .set_data(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
}

absl::Status StreamedSplit::Send(const transport::SharedMap& map, transport::Lines& lines,
                                 bool lines_are_idle) {
  turn_ = map->turn++;
  call_ = std::make_unique<SplitCall>(map, request_, options_);
  if (Leg* gate = call_->gate()) {
    if (lines_are_idle) {
      ReceiveLeg(*gate, SendLeg(*gate, lines));
    } else {
      CallLeg(servers_, *gate, turn_, terms_);
    }
    MOED_RETURN_IF_ERROR(FailureOf({gate, 1}));
  }
  MOED_RETURN_IF_ERROR(call_->Divide());
  for (Leg& leg : call_->legs()) sent_.push_back(SendLeg(leg, lines));
  return absl::OkStatus();
}

absl::Status StreamedSplit::Receive(v1::ForwardResponse& response) {
  // Every answer is read, even after a failure, or the next call would find it in the pipe.
  std::vector<Leg>& legs = call_->legs();
  for (size_t i = 0; i < legs.size(); ++i) ReceiveLeg(legs[i], sent_[i]);
  absl::Status status = FailureOf(legs);
  if (status.ok()) return call_->Sum(response);
  return MayBeOutdated(status) ? Forward(servers_, request_, response, options_, terms_) : status;
}

std::optional<SentCall> StreamedSplit::SendLeg(Leg& leg, transport::Lines& lines) {
  const auto in_use = [&](const Server& server) { return lines.Reaches(server); };
  Server& server = *ReplicasInOrder(leg.part, turn_, in_use).front();
  AimAt(server, leg);
  std::optional<SentCall> sent;
  leg.status = Guarded(leg.part, server, terms_, [&](const Terms& terms) {
    MOED_ASSIGN_OR_RETURN(sent, lines.Send(server, *transport::FindMethod(leg.request), leg.request,
                                           leg.options, terms));
    return absl::OkStatus();
  });
  return sent;
}

void StreamedSplit::ReceiveLeg(Leg& leg, const std::optional<SentCall>& sent) {
  if (sent.has_value()) {
    leg.status = Guarded(leg.part, *sent->server, terms_, [&](const Terms& terms) {
      MOED_RETURN_IF_ERROR(sent->Receive(leg.response, terms));
      return CheckAnswer(servers_, *sent->server, Asked(leg.request), leg.response, terms);
    });
  }
  if (absl::IsUnavailable(leg.status) || absl::IsAborted(leg.status)) {
    CallLeg(servers_, leg, turn_, terms_);
  }
}

}  // namespace moed::pool
