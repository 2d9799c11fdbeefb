#include "moed/client/cpp/pool/forward_calls.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "moed/client/cpp/tensors.h"
#include "moed/client/cpp/transport/forks.h"
#include "moed/client/cpp/transport/placed_call.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::pool {
namespace {

using transport::LayerPart;
using transport::SharedMap;

constexpr int kRemaps = 2;
constexpr absl::Duration kRemapInterval = absl::Milliseconds(100);  // with wait_for_server

absl::Status BufferOnShards(int layer) {
  return absl::InvalidArgumentError(
      absl::StrCat("handle: a buffer belongs to one server, but layer ", layer,
                   " is split among shards; use `inputs` and `outputs` instead"));
}

absl::Status AskOne(Servers& servers, Server& server, const v1::ForwardRequest& request,
                    v1::ForwardResponse& response, const CallOptions& options, const Terms& terms) {
  MOED_RETURN_IF_ERROR(transport::CallUnary(server, *transport::FindMethod(request), request,
                                            response, options, terms));
  return CheckAnswer(servers, server, Asked(request), response, terms);
}

absl::Status TryPart(const LayerPart& part, uint32_t turn, const v1::ForwardRequest& request,
                     const Terms& terms,
                     absl::FunctionRef<absl::Status(Server&, const Terms&)> attempt) {
  const std::vector<Server*> replicas = ReplicasInOrder(part, turn, [](auto&) { return false; });
  return transport::TryEach(replicas, request, terms, [&](Server& server) {
    return Guarded(part, server, terms,
                   [&](const Terms& guarded) { return attempt(server, guarded); });
  });
}

absl::Status CallShards(Servers& servers, SplitCall& call, uint32_t turn,
                        v1::ForwardResponse& response, const Terms& terms) {
  if (Leg* gate = call.gate()) {
    CallLeg(servers, *gate, turn, terms);
    MOED_RETURN_IF_ERROR(FailureOf({gate, 1}));
  }
  MOED_RETURN_IF_ERROR(call.Divide());
  std::vector<Leg>& legs = call.legs();
  servers.task_pool().ForEach(static_cast<int>(legs.size()),
                              [&](int i) { CallLeg(servers, legs[i], turn, terms); });
  MOED_RETURN_IF_ERROR(FailureOf(legs));
  return call.Sum(response);
}

}  // namespace

bool MayBeOutdated(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsFailedPrecondition(status);
}

absl::Status WithMap(Servers& servers, const v1::ForwardRequest& request,
                     const CallOptions& options, const Terms& terms,
                     absl::FunctionRef<absl::Status(const SharedMap&)> run) {
  MOED_RETURN_IF_ERROR(transport::CheckNotForked());
  transport::Survey& survey = servers.survey();
  if (!survey.has_choice() || !request.has_layer() || Asked(request).takes_part)
    return run(nullptr);
  absl::StatusOr<SharedMap> map = survey.Find(request.layer(), terms);
  if (!transport::HandleIn(request).empty()) {
    const bool is_split = map.ok() && *map != nullptr && (*map)->is_split();
    return is_split && WantsAnswer(request, options) ? BufferOnShards(request.layer())
                                                     : run(nullptr);
  }
  for (int remaps = 0;; ++remaps) {
    absl::Status status = map.ok() ? run(*map) : map.status();
    if (terms.wait_for_server && absl::IsUnavailable(status)) {
      MOED_RETURN_IF_ERROR(transport::PauseAfter(status, kRemapInterval, terms));
    } else if (!MayBeOutdated(status) || !map.ok() || remaps >= kRemaps) {
      return status;
    }
    map = survey.Refresh(request.layer(), terms);
  }
}

std::vector<Server*> ReplicasInOrder(const LayerPart& part, uint32_t turn,
                                     absl::FunctionRef<bool(const Server&)> preferred) {
  std::vector<Server*> up;
  std::vector<Server*> down;
  for (const LayerPart::Replica& replica : part.replicas) {
    (replica.server->endpoint.is_down() ? down : up).push_back(replica.server.get());
  }
  if (up.size() > 1) {
    const auto first = std::ranges::find_if(up, [&](Server* each) { return preferred(*each); });
    std::ranges::rotate(up, first != up.end() ? first : up.begin() + turn % up.size());
  }
  up.insert(up.end(), down.begin(), down.end());
  return up;
}

absl::Status Guarded(const LayerPart& part, Server& server, const Terms& terms,
                     absl::FunctionRef<absl::Status(const Terms&)> attempt) {
  if (part.replicas.size() == 1) return attempt(terms);
  const auto another_is_up = [&] {
    return std::ranges::any_of(part.replicas, [&](const LayerPart::Replica& replica) {
      return replica.server.get() != &server && !replica.server->endpoint.is_down();
    });
  };
  return server.watchdog.Guard(terms, another_is_up, attempt);
}

void AimAt(const Server& server, Leg& leg) {
  for (const LayerPart::Replica& replica : leg.part.replicas) {
    if (replica.server.get() == &server) leg.request.set_holding(replica.holding);
  }
}

absl::Status CheckAnswer(Servers& servers, const Server& server, Asked asked,
                         v1::ForwardResponse& response, const Terms& terms) {
  MOED_RETURN_IF_ERROR(servers.survey().CheckSameCheckpoint(server, response.fingerprint()));
  if (!response.partial() || asked.takes_part) return absl::OkStatus();
  response.set_partial(false);
  if (ByteSize(response.x()) == 0) return absl::OkStatus();  // no experts were needed
  response.Clear();
  MOED_RETURN_IF_ERROR(servers.survey().Refresh(asked.layer, terms).status());
  return absl::FailedPreconditionError(
      absl::StrCat("layer: is ", asked.layer, ", but the server at ", server.endpoint.address(),
                   " now holds only a part of it"));
}

void CallLeg(Servers& servers, Leg& leg, uint32_t turn, const Terms& terms) {
  leg.status = TryPart(leg.part, turn, leg.request, terms, [&](Server& server, const Terms& own) {
    AimAt(server, leg);
    return AskOne(servers, server, leg.request, leg.response, leg.options, own);
  });
}

absl::Status FailureOf(std::span<const Leg> legs) {
  for (const Leg& leg : legs) {
    if (leg.status.ok()) continue;
    return {leg.status.code(), absl::StrCat(leg.status.message(), " (", leg.part.Name(), ")")};
  }
  return absl::OkStatus();
}

absl::Status Forward(Servers& servers, const v1::ForwardRequest& request,
                     v1::ForwardResponse& response, const CallOptions& options,
                     const Terms& terms) {
  const auto ask = [&](Server& server, const Terms& own) {
    return AskOne(servers, server, request, response, options, own);
  };
  return WithMap(servers, request, options, terms, [&](const SharedMap& map) {
    if (map == nullptr) {
      return servers.Try(request, transport::Choice::kNextInTurn, terms,
                         [&](Server& server) { return ask(server, terms); });
    }
    if (!SplitCall::Applies(*map, request, options)) {
      return TryPart(map->parts.front(), map->turn++, request, terms, ask);
    }
    SplitCall call(map, request, options);
    return CallShards(servers, call, map->turn++, response, terms);
  });
}

}  // namespace moed::pool
