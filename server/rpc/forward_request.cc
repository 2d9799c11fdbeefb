#include "moed/server/rpc/forward_request.h"

namespace moed::server {

absl::Status Serve(const v1::ForwardRequest& /*request*/, Serving& /*serving*/) {
  return absl::FailedPreconditionError("layer: this server has no model");
}

}  // namespace moed::server
