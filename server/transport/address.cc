#include "moed/server/transport/address.h"

#include <arpa/inet.h>

#include <cstdint>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace moed::server {

std::string WithUnixScheme(const std::string& address) {
  const size_t slash = address.find('/');
  const size_t colon = address.find(':');
  const bool is_path = slash < colon || (colon == std::string::npos && address.ends_with(".sock"));
  if (!is_path) return address;
  // A path that starts with two slashes needs the form unix://PATH, or those two would be read as
  // part of the scheme.
  return absl::StrCat(kUnixScheme, address.starts_with("//") ? "//" : "", address);
}

bool IsHostAndPort(const std::string& address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  return colon != std::string::npos && colon > 0 &&
         absl::SimpleAtoi(address.substr(colon + 1), &port) && port <= UINT16_MAX;
}

bool IsLoopback(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr ip{};
  return host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &ip) == 1 && ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET);
}

std::string BoundAddress(const std::string& address, int port) {
  return absl::StrCat(address.substr(0, address.rfind(':') + 1), port);
}

}  // namespace moed::server
