// How moed sets up gRPC.
#pragma once

#include <chrono>
#include <memory>

#include "moed/server/log.h"
#include "moed/server/runtime/base/server_limits.h"
#include "moed/server/transport/access.h"

namespace grpc {
class ServerBuilder;
class ServerCredentials;
}  // namespace grpc

namespace moed::server {

// A `connection_age` of 0 is none.
std::unique_ptr<grpc::ServerBuilder> NewServerBuilder(const Limits& limits,
                                                      std::chrono::seconds connection_age);

// Each handshake uses the certificates that `access` has then. It must outlive the server.
std::shared_ptr<grpc::ServerCredentials> TcpCredentials(const Access& access);

// Sends gRPC's and protobuf's own messages to `log`, for the rest of the process.
void AdoptLibraryLogs(const Log& log);

}  // namespace moed::server
