// The way of a Forward to the servers that hold its layer, which unary calls and streams share.
#pragma once

#include "absl/functional/function_ref.h"
#include "moed/client/cpp/pool/split_call.h"
#include "moed/client/cpp/transport/servers.h"

namespace moed::pool {

using transport::Server;
using transport::Servers;
using transport::Terms;

// What an answer is checked against. It outlives a pipelined call's request.
struct Asked {
  explicit Asked(const v1::ForwardRequest& request)
      : layer(request.layer()), takes_part(!request.holding().empty()) {}

  int layer;
  bool takes_part;  // the call is meant for one shard
};

// Gives `run` the layer's map, and again a fresh one after a failure that changed servers could
// explain. The map is null where the call should take the way of any other op.
absl::Status WithMap(Servers& servers, const v1::ForwardRequest& request,
                     const CallOptions& options, const Terms& terms,
                     absl::FunctionRef<absl::Status(const transport::SharedMap&)> run);
// Whether servers that were replaced, or are gone, could explain this failure.
bool MayBeOutdated(const absl::Status& status);

// The replicas that are up in turn, but `preferred` ones first, and then those that are down.
std::vector<Server*> ReplicasInOrder(const transport::LayerPart& part, uint32_t turn,
                                     absl::FunctionRef<bool(const Server&)> preferred);
// Makes an attempt that leaves the server for another replica if it freezes.
absl::Status Guarded(const transport::LayerPart& part, Server& server, const Terms& terms,
                     absl::FunctionRef<absl::Status(const Terms&)> attempt);
// Has the leg refused unless this server still holds what it did.
void AimAt(const Server& server, Leg& leg);

// Refuses an answer from another checkpoint, and a part where the whole layer was asked for.
absl::Status CheckAnswer(Servers& servers, const Server& server, Asked asked,
                         v1::ForwardResponse& response, const Terms& terms);

// A unary call to one of the leg's replicas, which sets its status.
void CallLeg(Servers& servers, Leg& leg, uint32_t turn, const Terms& terms);
// The first failure among the legs, which names its shard.
absl::Status FailureOf(std::span<const Leg> legs);

// Unary calls for the whole layer.
absl::Status Forward(Servers& servers, const v1::ForwardRequest& request,
                     v1::ForwardResponse& response, const CallOptions& options, const Terms& terms);

}  // namespace moed::pool
