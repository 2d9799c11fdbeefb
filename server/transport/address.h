// The addresses that a server listens on: HOST:PORT or unix:PATH.
#pragma once

#include <string>

namespace moed::server {

constexpr const char* kUnixScheme = "unix:";

// Puts unix: before what can only be a socket's path, and leaves anything else as it is.
std::string WithUnixScheme(const std::string& address);

bool IsHostAndPort(const std::string& address);

// Whether a HOST:PORT is out of other machines' reach.
bool IsLoopback(const std::string& address);

// The address at which clients reach a HOST:PORT that was bound to `port`.
std::string BoundAddress(const std::string& address, int port);

}  // namespace moed::server
