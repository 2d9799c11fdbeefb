#include "moed/client/cpp/transport/address.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace moed::transport {
namespace {

bool IsIpList(const std::string& address) {
  return address.starts_with("ipv4:") || address.starts_with("ipv6:");
}

bool IsPath(const std::string& address) {
  if (address.starts_with('/') || address.starts_with('.')) return true;
  if (absl::StrContains(address, ':')) return false;
  std::error_code missing;
  return absl::StrContains(address, '/') || address.ends_with(".sock") ||
         std::filesystem::is_socket(address, missing);
}

HostAndPort SplitPort(absl::string_view text) {
  const size_t colon = text.rfind(':');
  const bool has_port = absl::StartsWith(text, "[")
                            ? !absl::EndsWith(text, "]")
                            : colon != absl::string_view::npos && colon == text.find(':');
  if (!has_port) return {std::string(absl::StripSuffix(absl::StripPrefix(text, "["), "]")), "443"};
  const absl::string_view host = text.substr(0, colon);
  return {std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]")),
          std::string(text.substr(colon + 1))};
}

bool IsLoopback(const HostAndPort& place) {
  in_addr v4{};
  in6_addr v6{};
  const char* host = place.host.c_str();
  if (inet_pton(AF_INET, host, &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  if (inet_pton(AF_INET6, host, &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  // gRPC would read "localhost:NAME" as a name of its own to look up.
  return absl::EqualsIgnoreCase(host, "localhost") &&
         std::ranges::all_of(place.port, absl::ascii_isdigit);
}

using VisitSocket = absl::FunctionRef<void(const sockaddr&, socklen_t)>;

// Returns false if a TCP address does not resolve.
bool ForEachSocket(const std::string& address, VisitSocket visit) {
  const std::vector<HostAndPort> hosts = HostsOf(address);
  for (const auto& [host, port] : hosts) {
    addrinfo hints{};
    hints.ai_flags = AI_ADDRCONFIG;
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* found = nullptr;
    if (getaddrinfo(host.c_str(), port.c_str(), &hints, &found) != 0) return false;
    for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
      visit(*each->ai_addr, each->ai_addrlen);
    }
    freeaddrinfo(found);
  }
  return !hosts.empty();
}

// The bytes of sockaddr_un::sun_path, where an abstract socket's name follows a zero.
std::string SocketPath(const std::string& address) {
  std::string path(address.starts_with("unix:") ? 0 : 1, '\0');
  for (size_t i = address.find(':') + 1; i < address.size(); ++i) {
    const std::string code = address.substr(i + 1, 2);
    const bool escaped =
        address[i] == '%' && code.size() == 2 && std::ranges::all_of(code, absl::ascii_isxdigit);
    path += escaped ? static_cast<char>(std::stoi(code, nullptr, 16)) : address[i];
    if (escaped) i += 2;
  }
  return path;
}

bool Refuses(const sockaddr& address, socklen_t size, absl::Duration patience) {
  const int probe = socket(address.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (probe < 0) return false;
  int error = connect(probe, &address, size) == 0 ? 0 : errno;
  pollfd writable = {.fd = probe, .events = POLLOUT};
  const auto wait_ms = std::clamp<int64_t>(absl::ToInt64Milliseconds(patience), 0, 60'000);
  if (error == EINPROGRESS && poll(&writable, 1, static_cast<int>(wait_ms)) == 1) {
    socklen_t error_size = sizeof(error);
    getsockopt(probe, SOL_SOCKET, SO_ERROR, &error, &error_size);
  }
  close(probe);
  return error == ECONNREFUSED || error == ENOENT;
}

}  // namespace

std::vector<std::string> SplitAddresses(const std::string& list) {
  // gRPC's own lists, ipv4:A,B and ipv6:A,B, are one address to us.
  if (IsIpList(list)) return {list};
  std::vector<std::string> addresses = absl::StrSplit(list, ',', absl::SkipWhitespace());
  for (std::string& address : addresses) {
    absl::StripAsciiWhitespace(&address);
    if (!IsPath(address)) continue;
    // gRPC reads the address as a URI.
    address = "unix:" + absl::StrReplaceAll(address, {{"%", "%25"}, {"?", "%3F"}, {"#", "%23"}});
  }
  if (addresses.empty()) addresses.emplace_back();
  return addresses;
}

bool IsUnixSocket(const std::string& address) {
  return address.starts_with("unix:") || address.starts_with("unix-abstract:");
}

bool IsBalanced(const std::string& address) {
  return address.starts_with("dns:") || (IsIpList(address) && absl::StrContains(address, ','));
}

bool StaysOnHost(const std::string& address) {
  const std::vector<HostAndPort> hosts = HostsOf(address);
  return IsUnixSocket(address) || (!hosts.empty() && std::ranges::all_of(hosts, IsLoopback));
}

std::vector<HostAndPort> HostsOf(const std::string& address) {
  absl::string_view rest = address;
  if (IsIpList(address) || address.starts_with("dns:")) {
    rest.remove_prefix(address.find(':') + 1);
    absl::ConsumePrefix(&rest, "///");
  }
  if (IsUnixSocket(address) || absl::StrContains(rest, '/')) return {};
  std::vector<HostAndPort> hosts;
  for (const absl::string_view each : absl::StrSplit(rest, ',')) hosts.push_back(SplitPort(each));
  return hosts;
}

bool NobodyListens(const std::string& address, absl::Duration patience) {
  if (IsUnixSocket(address)) {
    sockaddr_un local = {.sun_family = AF_UNIX};
    const size_t size = SocketPath(address).copy(local.sun_path, sizeof(local.sun_path));
    return Refuses(reinterpret_cast<const sockaddr&>(local), offsetof(sockaddr_un, sun_path) + size,
                   patience);
  }
  bool all_refuse = true;
  const auto ask = [&](const sockaddr& each, socklen_t size) {
    all_refuse = all_refuse && Refuses(each, size, patience);
  };
  return ForEachSocket(address, ask) && all_refuse;
}

std::vector<std::string> Resolve(const std::string& address) {
  std::vector<std::string> resolved;
  const auto add = [&](const sockaddr& each, socklen_t size) {
    resolved.push_back(IpAndPort(each, size));
  };
  return ForEachSocket(address, add) ? resolved : std::vector<std::string>();
}

std::string IpAndPort(const sockaddr& address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(&address, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  // gRPC reaches IPv4 through IPv6 sockets.
  const absl::string_view ip = absl::StripPrefix(host.data(), "::ffff:");
  return absl::StrContains(ip, ':') ? absl::StrCat("[", ip, "]:", port.data())
                                    : absl::StrCat(ip, ":", port.data());
}

}  // namespace moed::transport
