#pragma once

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <string>

#include "moed/server/runtime/base/file_descriptor.h"

namespace moed::test {

// A client that allows any amount of response, makes its calls, and then reads nothing, as a
// stopped process would. It writes HTTP/2 itself, since gRPC's own threads would go on reading.
class FrozenClient {
 public:
  // `address` is on 127.0.0.1, or unix:PATH.
  FrozenClient(const std::string& address, const std::string& path, const std::string& request,
               int calls)
      : socket_(socket(address.starts_with("unix:") ? AF_UNIX : AF_INET, SOCK_STREAM, 0)) {
    Connect(address);
    std::string bytes = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    bytes += Frame(kSettings, 0, 0, BigEndian(kInitialWindow, 2) + BigEndian(1 << 30, 4));
    bytes += Frame(kWindowUpdate, 0, 0, BigEndian(1 << 30, 4));
    const std::string headers = Header(":method", "POST") + Header(":scheme", "http") +
                                Header(":path", path) + Header(":authority", "localhost") +
                                Header("te", "trailers") +
                                Header("content-type", "application/grpc");
    for (int stream = 1; stream < 2 * calls; stream += 2) {
      bytes += Frame(kHeaders, kEndHeaders, stream, headers);
      bytes += Frame(kData, kEndStream, stream, BigEndian(request.size(), 5) + request);
    }
    EXPECT_EQ(write(socket_.get(), bytes.data(), bytes.size()), bytes.size());
  }

 private:
  enum FrameType : uint8_t { kData = 0, kHeaders = 1, kSettings = 4, kWindowUpdate = 8 };
  static constexpr int kEndStream = 1;
  static constexpr int kEndHeaders = 4;
  static constexpr int kInitialWindow = 4;

  static std::string BigEndian(uint64_t value, int bytes) {
    std::string text;
    while (bytes-- > 0) text += static_cast<char>(value >> 8 * bytes);
    return text;
  }

  static std::string Frame(FrameType type, int flags, int stream, const std::string& payload) {
    return BigEndian(payload.size(), 3) + BigEndian(type, 1) + BigEndian(flags, 1) +
           BigEndian(stream, 4) + payload;
  }

  static std::string Header(const std::string& name, const std::string& value) {
    return BigEndian(name.size(), 2) + name + BigEndian(value.size(), 1) + value;
  }

  void Connect(const std::string& address) const {
    const auto connect_to = [&](const auto& name) {
      EXPECT_EQ(connect(socket_.get(), reinterpret_cast<const sockaddr*>(&name), sizeof(name)), 0);
    };
    const std::string rest = address.substr(address.find(':') + 1);
    if (address.starts_with("unix:")) {
      sockaddr_un name{.sun_family = AF_UNIX};
      rest.copy(name.sun_path, sizeof(name.sun_path) - 1);
      connect_to(name);
    } else {
      connect_to(sockaddr_in{AF_INET, htons(std::stoi(rest)), {htonl(INADDR_LOOPBACK)}});
    }
  }

  const server::FileDescriptor socket_;
};

}  // namespace moed::test
