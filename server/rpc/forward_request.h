#pragma once

#include "absl/status/status.h"
#include "moed/server/rpc/serving.h"
#include "moed/v1/forward.pb.h"

namespace moed::server {

absl::Status Serve(const v1::ForwardRequest& request, Serving& serving);

}  // namespace moed::server
