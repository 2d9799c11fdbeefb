#pragma once

#include "absl/status/status.h"
#include "moed/server/transport/public_call.h"

namespace moed::server {

// Serves one call of grpc.reflection.v1 or v1alpha. gRPC 1.51's own service has only v1alpha, and
// takes messages of any size.
absl::Status ServeReflection(PublicCall& call);

}  // namespace moed::server
