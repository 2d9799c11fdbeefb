#pragma once

#include "moed/client/cpp/transport/servers.h"
#include "moed/v1/info.pb.h"

namespace moed::transport {

// Calls take turns, so a counter is the sum over all servers. One that refuses connections has lost
// its counts and is left out. Any other failure fails the call, since the sum would be short.
absl::Status SumLoad(Servers& servers, const v1::GetLoadRequest& request,
                     v1::GetLoadResponse& response, const Terms& terms);

}  // namespace moed::transport
