// Forward's way to the path that all ops share: it finds the layer that the request names.
#pragma once

#include "absl/status/status.h"
#include "moed/kernels/forward/forward.h"
#include "moed/server/rpc/op_request.h"
#include "moed/server/rpc/typed_call.h"
#include "moed/v1/forward.pb.h"

namespace moed::server {

absl::Status ServeForward(const OpRequest& op, const v1::ForwardRequest& request,
                          TypedCall<Forward>& call, Serving& serving);

}  // namespace moed::server
