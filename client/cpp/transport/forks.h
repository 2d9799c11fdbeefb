// gRPC's threads and connections stay with the parent of a fork, so a child can use no client.
#pragma once

#include "absl/status/status.h"

namespace moed::transport {

// Starts gRPC, once for the process.
void StartGrpc();

// Whether this process was forked after StartGrpc. It must then neither use nor destroy what it
// has inherited, which would wait for threads that it lacks, or free the parent's buffers.
bool IsForkedChild();
absl::Status CheckNotForked();

}  // namespace moed::transport
