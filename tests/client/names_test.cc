// A pool behind one name whose addresses change, as those of a Kubernetes Service do.
#include <dlfcn.h>
#include <netdb.h>

#include <csignal>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "moed/client/cpp/client.h"
#include "moed/tests/client/pools.h"

namespace moed::client_tests {
namespace {

constexpr std::string_view kPoolName = "pool.test";
std::mutex pool_hosts_mutex;
std::vector<std::string> pool_hosts;

void PointNameAt(std::vector<std::string> hosts) {
  const std::lock_guard lock(pool_hosts_mutex);
  pool_hosts = std::move(hosts);
}

TEST(Names, ForwardFollowsTheAddressesOfAName) {
  const Scratch scratch;
  std::string port = "0";
  const auto serve = [&](const std::string& host, const std::string& shard) {
    const std::string socket = scratch.Path(host);
    return ServeModel(
        "granite", socket,
        {"--shard=" + shard, absl::StrCat("--listen=", host, ":", port, ",unix:", socket)});
  };
  const auto first = serve("127.0.0.1", "0/2");
  port = first->tcp_address().substr(first->tcp_address().find(':') + 1);
  const auto second = serve("127.0.0.2", "1/2");
  const Client client(absl::StrCat("dns:///", std::string(kPoolName), ":", port));
  Stream stream(client);
  const v1::ForwardRequest request = CaseRequest("granite");

  PointNameAt({"127.0.0.1"});
  EXPECT_TRUE(HasError(client.Forward(request).status(), absl::StatusCode::kUnavailable,
                       "shard 1/2 is missing"));
  PointNameAt({"127.0.0.1", "127.0.0.2"});
  const std::string answer = Value(client.Forward(request)).x().data();
  v1::ForwardResponse streamed;
  EXPECT_EQ(stream.Call(request, streamed), absl::OkStatus());

  // The shard moves to another address while a call is pending on it.
  const auto moved = serve("127.0.0.3", "1/2");
  second->Pause();
  EXPECT_EQ(stream.Send(request), absl::OkStatus());
  second->Stop(SIGKILL);
  PointNameAt({"127.0.0.3", "127.0.0.1"});
  EXPECT_EQ(Value(client.Forward(request)).x().data(), answer);
  EXPECT_EQ(stream.Receive(streamed), absl::OkStatus());
  EXPECT_EQ(streamed.x().data(), answer);
  EXPECT_EQ(stream.Call(request, streamed), absl::OkStatus());
}

}  // namespace
}  // namespace moed::client_tests

// Stands in for the C library's in this program, and answers for the pool's name by itself.
extern "C" int getaddrinfo(const char* host, const char* port, const addrinfo* hints,
                           addrinfo** found) {
  namespace tests = moed::client_tests;
  static const auto real =
      reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"));
  if (host == nullptr || host != tests::kPoolName) return real(host, port, hints, found);
  const std::lock_guard lock(tests::pool_hosts_mutex);
  for (const std::string& each : tests::pool_hosts) {
    if (const int error = real(each.c_str(), port, hints, found); error != 0) return error;
    found = &(*found)->ai_next;
  }
  return 0;
}
