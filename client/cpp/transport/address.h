// What a gRPC target says about where its servers are.
#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "absl/time/time.h"

namespace moed::transport {

// The addresses in a list with commas, where a socket's path has gained its "unix:".
std::vector<std::string> SplitAddresses(const std::string& list);

bool IsUnixSocket(const std::string& address);
// Whether gRPC spreads the calls to this address over all that it stands for.
bool IsBalanced(const std::string& address);
// Whether nothing that is sent to this address leaves the host. It goes by the text alone.
bool StaysOnHost(const std::string& address);

struct HostAndPort {
  std::string host;  // without brackets
  std::string port;
};
// None for a Unix socket, or where the address names a resolver of its own.
std::vector<HostAndPort> HostsOf(const std::string& address);

// Whether the address refuses connections, or names a socket that does not exist. A host that is
// silent for all of `patience` may still have a server, and so may one whose handshake fails.
bool NobodyListens(const std::string& address, absl::Duration patience);

// Each IP:PORT that a TCP address stands for now.
std::vector<std::string> Resolve(const std::string& address);
// Spelled as Resolve spells it.
std::string IpAndPort(const sockaddr& address, socklen_t size);

}  // namespace moed::transport
