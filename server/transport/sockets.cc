#include "moed/server/transport/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "moed/server/transport/address.h"

namespace moed::server {
namespace {

constexpr int kSocketType = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

absl::Status CannotBind(const char* flag, const std::string& address, const std::string& cause) {
  return absl::FailedPreconditionError(absl::StrCat(flag, ": cannot bind ", address, ": ", cause));
}

in_port_t& PortOf(const addrinfo& place) {
  return place.ai_family == AF_INET ? reinterpret_cast<sockaddr_in*>(place.ai_addr)->sin_port
                                    : reinterpret_cast<sockaddr_in6*>(place.ai_addr)->sin6_port;
}

// Connections inherit the options. On success, `place` has the port that was chosen.
bool BindAndListen(int socket, addrinfo& place) {
  const auto set = [&](int level, int option, int value) {
    return setsockopt(socket, level, option, &value, sizeof(value)) == 0;
  };
  return set(SOL_SOCKET, SO_REUSEADDR, 1) && set(IPPROTO_TCP, TCP_NODELAY, 1) &&
         (place.ai_family == AF_INET || set(IPPROTO_IPV6, IPV6_V6ONLY, 0)) &&
         bind(socket, place.ai_addr, place.ai_addrlen) == 0 && listen(socket, SOMAXCONN) == 0 &&
         getsockname(socket, place.ai_addr, &place.ai_addrlen) == 0;
}

const sockaddr* AsGeneric(const sockaddr_un& address) {
  return reinterpret_cast<const sockaddr*>(&address);
}

bool IsAbandonedSocket(const sockaddr_un& address) {
  struct stat file = {};
  const FileDescriptor probe(socket(AF_UNIX, kSocketType, 0));
  return lstat(address.sun_path, &file) == 0 && S_ISSOCK(file.st_mode) &&
         connect(probe.get(), AsGeneric(address), sizeof(address)) != 0 && errno == ECONNREFUSED;
}

std::pair<dev_t, ino_t> FileAt(const std::string& path) {
  struct stat file = {};
  lstat(path.c_str(), &file);
  return {file.st_dev, file.st_ino};
}

}  // namespace

absl::StatusOr<TcpSockets> ListenOnTcp(const std::string& address, const char* flag) {
  const size_t colon = address.rfind(':');
  std::string host(absl::StripSuffix(absl::StripPrefix(address.substr(0, colon), "["), "]"));
  if (host == "0.0.0.0" || host == "::") {
    host = FileDescriptor(socket(AF_INET6, kSocketType, 0)) ? "::" : "0.0.0.0";
  }
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* places = nullptr;
  if (const int error = getaddrinfo(host.c_str(), &address[colon + 1], &hints, &places)) {
    return CannotBind(flag, address, gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(places, freeaddrinfo);
  TcpSockets bound;
  in_port_t port = PortOf(*places);
  std::string cause;
  std::set<std::string> seen;  // a hosts file may list an address twice
  for (addrinfo* place = places; place != nullptr; place = place->ai_next) {
    if (!seen.emplace(reinterpret_cast<char*>(place->ai_addr), place->ai_addrlen).second) continue;
    PortOf(*place) = port;
    FileDescriptor listening(socket(place->ai_family, kSocketType, 0));
    if (listening && BindAndListen(listening.get(), *place)) {
      port = PortOf(*place);
      bound.sockets.push_back(std::move(listening));
      continue;
    }
    // A name such as localhost may have an IPv6 address on a host without IPv6.
    const bool absent = errno == EADDRNOTAVAIL || errno == EAFNOSUPPORT;
    cause = LastSystemError();
    if (!absent) return CannotBind(flag, address, cause);
  }
  if (bound.sockets.empty()) return CannotBind(flag, address, cause);
  bound.address = BoundAddress(address, ntohs(port));
  return bound;
}

absl::StatusOr<std::unique_ptr<UnixSocket>> UnixSocket::Listen(const std::string& address) {
  std::string path(absl::StripPrefix(absl::StripPrefix(address, kUnixScheme), "//"));
  sockaddr_un name{.sun_family = AF_UNIX};
  constexpr size_t kLongestPath = sizeof(name.sun_path) - 1;
  if (path.empty() || path.size() > kLongestPath) {
    return absl::InvalidArgumentError(
        absl::StrCat("--listen: ", address, " needs a path of 1 to ", kLongestPath, " bytes"));
  }
  path.copy(name.sun_path, path.size());
  if (IsAbandonedSocket(name)) unlink(name.sun_path);
  FileDescriptor bound(socket(AF_UNIX, kSocketType, 0));
  if (!bound || bind(bound.get(), AsGeneric(name), sizeof(name)) != 0 ||
      listen(bound.get(), SOMAXCONN) != 0) {
    return CannotBind("--listen", address, LastSystemError());
  }
  return std::unique_ptr<UnixSocket>(new UnixSocket(std::move(bound), std::move(path)));
}

UnixSocket::UnixSocket(FileDescriptor socket, std::string path)
    : socket_(std::move(socket)), path_(std::move(path)), file_(FileAt(path_)) {}

// The open socket keeps its inode, so no other file can have that number.
UnixSocket::~UnixSocket() {
  if (FileAt(path_) == file_) unlink(path_.c_str());
}

}  // namespace moed::server
