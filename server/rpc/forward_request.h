// Forward's way to the path that all ops share: it finds the layer that the request names.
#pragma once

#include "absl/status/status.h"
#include "moed/server/rpc/op_request.h"
#include "moed/server/rpc/serving.h"
#include "moed/v1/forward.pb.h"

namespace moed::server {

absl::Status ServeForward(const OpSchema& schema, const v1::ForwardRequest& request,
                          Serving& serving);

}  // namespace moed::server
