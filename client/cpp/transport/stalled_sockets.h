#pragma once

#include <string>

namespace moed::transport {

// gRPC cannot cancel a write that its socket has half taken, and until the write ends it reads the
// caller's memory. It has no way to close a connection either. So this shuts down the process's
// sockets to `address` that are full and send nothing during a short wait.
void CutStalledSockets(const std::string& address);

}  // namespace moed::transport
