// A connection that gRPC gives up because of an errno that is not connect()'s.

#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <functional>

#include "moed/tests/client/requests.h"
#include "moed/tests/client/served_test.h"

namespace {

std::atomic<int> stray_errno = 0;

}  // namespace

// Takes the place of libc's for gRPC, and uses up `stray_errno` on a connection that is under way.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int connect(int socket, const sockaddr* address, socklen_t size) {
  const int result = static_cast<int>(syscall(SYS_connect, socket, address, size));
  if (result < 0 && errno == EINPROGRESS) {
    if (const int stray = stray_errno.exchange(0); stray != 0) errno = stray;
  }
  return result;
}

namespace moed::client_tests {
namespace {

// Some kernels connect to loopback at once, so `connects` runs until it has met the errno.
void WithStrayErrno(
    const std::function<void()>& connects, const std::function<void()>& prepare = [] {}) {
  for (const int stray : {ENOENT, EINTR}) {
    EXPECT_TRUE(Eventually([&] {
      prepare();
      stray_errno = stray;
      connects();
      return stray_errno.exchange(0) == 0;
    }));
  }
}

TEST_P(ServedTest, AStrayErrnoDoesNotFailAUnaryCall) {
  WithStrayErrno([&] { EXPECT_EQ(Client(address()).GetInfo().status(), absl::OkStatus()); });
}

TEST_P(ServedTest, AStrayErrnoDoesNotFailAStream) {
  WithStrayErrno([&] {
    const Client client(address());
    v1::RouteResponse response;
    EXPECT_EQ(Stream(client).Call(TwoTokens<v1::RouteRequest>(), response), absl::OkStatus());
  });
}

TEST_P(ServedTest, AStrayErrnoDoesNotFailAStripedCopy) {
  const std::string bytes = Noise(4 << 20);
  Buffer buffer;
  WithStrayErrno([&] { EXPECT_EQ(buffer.Write(BytesIn(bytes)), absl::OkStatus()); },
                 [&] { buffer = Value(Client(address()).CreateBuffer(bytes.size())); });
}

}  // namespace
}  // namespace moed::client_tests
