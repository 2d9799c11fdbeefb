#pragma once

#include <map>
#include <string>

#include "moed/client/cpp/transport/servers.h"
#include "moed/v1/info.pb.h"

namespace moed::transport {

// By address. It leaves out the servers that SumLoad does.
absl::StatusOr<std::map<std::string, v1::GetInfoResponse>> InfoOfEach(Servers& servers,
                                                                      const Terms& terms);

// Calls are spread over the servers, so a counter is the sum over all of them. A server that
// refuses connections has lost its counts and is left out. Any other failure fails the call,
// because the sum would be too small.
absl::Status SumLoad(Servers& servers, const v1::GetLoadRequest& request,
                     v1::GetLoadResponse& response, const Terms& terms);

}  // namespace moed::transport
