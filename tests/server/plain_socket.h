#pragma once

#include <gtest/gtest.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <string>

#include "absl/strings/strip.h"
#include "moed/server/runtime/base/file_descriptor.h"

namespace moed::test {

// A TCP connection that speaks no protocol by itself. `address` has a numeric host.
inline server::FileDescriptor ConnectPlainly(const std::string& address) {
  const size_t colon = address.rfind(':');
  const std::string host(absl::StripSuffix(absl::StripPrefix(address.substr(0, colon), "["), "]"));
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* place = nullptr;
  EXPECT_EQ(getaddrinfo(host.c_str(), &address[colon + 1], &hints, &place), 0) << address;
  if (place == nullptr) return server::FileDescriptor();
  server::FileDescriptor link(socket(place->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  EXPECT_EQ(connect(link.get(), place->ai_addr, place->ai_addrlen), 0) << address;
  freeaddrinfo(place);
  return link;
}

// Whether the other end has closed it. This discards what has arrived.
inline bool WasClosed(const server::FileDescriptor& link) {
  std::array<char, 4096> block;
  while (true) {
    const ssize_t size = recv(link.get(), block.data(), block.size(), MSG_DONTWAIT);
    if (size <= 0) return size == 0 || errno != EAGAIN;
  }
}

}  // namespace moed::test
