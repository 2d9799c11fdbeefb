// Everyday trouble: crowds, shortages, pauses and clients that give up.
#include <sys/resource.h>

#include <fstream>
#include <list>
#include <thread>

#include "moed/common/grpc_versions.h"
#include "moed/server/rpc/handlers.h"
#include "moed/server/runtime/runtime.h"
#include "moed/server/transport/connections.h"
#include "moed/server/transport/health.pb.h"
#include "moed/server/transport/memory_watch.h"
#include "moed/server/transport/public_call.h"
#include "moed/server/transport/sockets.h"
#include "moed/tests/server/fixture.h"
#include "moed/tests/server/plain_socket.h"
#include "moed/v1/moe.pb.h"

namespace moed::test {
namespace {

using absl::StatusCode;

bool Echoes(Exchange& stream) {
  v1::ExchangeResponse echo;
  return stream.Send("") && stream.Receive(echo);
}

void SetLimit(const Process& process, __rlimit_resource resource, rlim_t value) {
  const rlimit limit{value, value};
  EXPECT_EQ(prlimit(process.id(), resource, &limit, nullptr), 0);
}

using Crowds = ServerTest;

TEST_P(Crowds, ANewConnectionReplacesTheIdlestButNeverOneWithACall) {
  Restart({.lanes = 1, .max_connections = 3});
  Exchange first(connection());
  ASSERT_TRUE(Echoes(first));
  const std::array idle = {ConnectPlainly(address()), ConnectPlainly(address())};
  const Connection other(address());
  Exchange second(other);
  ASSERT_TRUE(Echoes(second));
  EXPECT_TRUE(Eventually([&] { return WasClosed(idle[0]); }));
  EXPECT_FALSE(WasClosed(idle[1]));
  Exchange third(unix_connection());
  ASSERT_TRUE(Echoes(third));
  const server::FileDescriptor refused = ConnectPlainly(address());
  EXPECT_TRUE(Eventually([&] { return WasClosed(refused); }));
  EXPECT_TRUE(Echoes(first) && Echoes(second) && Echoes(third));
}

TEST_P(Crowds, OneConnectionsWatchersAreLimitedAndStarveNobody) {
  constexpr const char* kWatch = "/grpc.health.v1.Health/Watch";
  const auto is_told = [](Exchange& watch) {
    grpc::health::v1::HealthCheckResponse told;
    return watch.Send("") && watch.Receive(told);
  };
  std::list<Exchange> watchers;
  while (watchers.size() < server::PublicCall::kMostWaitingOfOneConnection) {
    ASSERT_TRUE(is_told(watchers.emplace_back(connection(), kWatch)));
  }
  EXPECT_TRUE(
      Fails(Exchange(connection(), kWatch).Finish(), StatusCode::kResourceExhausted, "call"));
  EXPECT_TRUE(is_told(watchers.emplace_back(unix_connection(), kWatch)));
  EXPECT_EQ(Health(unix_connection()), "SERVING");
  EXPECT_OK(Check(RouteCase(1, 1)));
  watchers.pop_front();
  EXPECT_TRUE(Eventually([&] { return is_told(watchers.emplace_back(connection(), kWatch)); }));
}

TEST_P(Crowds, AnOldConnectionIsReplacedWithoutCuttingItsStreamsOrBuffers) {
  Moed moed({"--device=cpu", kAnyPort, "--max-connection-seconds=1", "--log-level=debug"});
  const Connection client(moed.Address());
  const std::string handle = BufferCalls(client).NewHandleWith("rows");
  Exchange stream(client);
  ASSERT_TRUE(Echoes(stream));
  const auto last_peer = [&] {
    const std::string log = moed.Output();
    return log.substr(log.rfind("peer="));
  };
  const std::string first_peer = last_peer();
  EXPECT_TRUE(Eventually([&] {
    EXPECT_EQ(BufferCalls(client).Bytes(Slice(handle)), "rows");
    return last_peer() != first_peer;
  }));
  EXPECT_TRUE(Echoes(stream));
  EXPECT_EQ(last_peer(), first_peer);
}

TEST_P(Crowds, AConnectionWithACallIsKnownOverIpv6Too) {
  if (std::ifstream("/proc/net/if_inet6").get() == EOF) GTEST_SKIP() << "no IPv6";
  Moed moed({"--device=cpu", "--listen=[::1]:0", "--max-connections=1"});
  const Connection client(moed.Address());
  Exchange stream(client);
  ASSERT_TRUE(Echoes(stream));
  const server::FileDescriptor refused = ConnectPlainly(moed.Address());
  ASSERT_TRUE(Eventually([&] { return WasClosed(refused); }));
  EXPECT_TRUE(Echoes(stream));
}

TEST_P(Crowds, AClientMayPingDuringASilentCall) {
  const Connection client(address(), {.pings_often = true});
  Exchange stream(client);
  ASSERT_TRUE(Echoes(stream));
  // A server that minds ends the connection at the fourth ping.
  std::this_thread::sleep_for(std::chrono::seconds(4));
  EXPECT_TRUE(Echoes(stream));
}

MOED_TEST_ON(Crowds, "cpu");

TEST(Shortages, IdleConnectionsGiveWayWhenDescriptorsRunOut) {
  Moed moed({"--device=cpu", kAnyPort});
  const std::string address = moed.Address();
  SetLimit(moed, RLIMIT_NOFILE, 32);
  std::vector<server::FileDescriptor> idle;
  while (idle.size() < 64) idle.push_back(ConnectPlainly(address));
  EXPECT_OK(SendAndCheck(Connection(address), RouteCase(1, 1)));
  EXPECT_TRUE(WasClosed(idle.front()));
}

TEST(Shortages, AnUploadThatTheHostCannotHoldFailsAlone) {
  Moed moed({"--device=cpu", kAnyPort});
  const Connection client(moed.Address());
  ASSERT_EQ(Health(client), "SERVING");
  uint64_t pages = 0;
  std::ifstream("/proc/" + std::to_string(moed.id()) + "/statm") >> pages;
  SetLimit(moed, RLIMIT_AS, pages * sysconf(_SC_PAGESIZE) + (200 << 20));
  EXPECT_EQ(client.CallRaw("/moed.v1.Moe/Quantize", std::string(500 << 20, 0)).status().code(),
            StatusCode::kResourceExhausted);
  // Current gRPC takes no new connection until it has seen the memory come back.
  EXPECT_TRUE(
      Eventually([&] { return SendAndCheck(Connection(moed.Address()), RouteCase(1, 1)).ok(); }));
}

TEST(Shortages, ArrivingUploadsGetLittleMoreThanTheHostLimit) {
  std::atomic<uint64_t> quota = 0;
  const server::MemoryWatch watch(256 << 20, [&](uint64_t bytes) { quota = bytes; });
  EXPECT_TRUE(Eventually([&] { return quota == 320 << 20; })) << quota;
}

TEST(Shortages, ALargeMessageForHealthIsRefusedWhileItArrives) {
  if (grpc_versions::kChecksSizeBeforeArrival) GTEST_SKIP() << "this gRPC would refuse it first";
  // If all of it arrived, gRPC would refuse it with words of its own.
  Moed moed({"--device=cpu", kAnyPort, "--max-message-bytes=1MiB"});
  EXPECT_TRUE(Fails(Connection(moed.Address())
                        .CallRaw("/grpc.health.v1.Health/Check", std::string(400 << 20, 0))
                        .status(),
                    StatusCode::kResourceExhausted, "request: health and reflection"));
}

TEST(Shortages, ASocketCountsTheBytesThatArrive) {
  const server::TcpSockets listening = server::ListenOnTcp("127.0.0.1:0", "test").value();
  const server::FileDescriptor client = ConnectPlainly(listening.address);
  const server::FileDescriptor accepted(accept(listening.sockets[0].get(), nullptr, nullptr));
  ASSERT_EQ(write(client.get(), "12345", 5), 5);
  EXPECT_TRUE(
      Eventually([&] { return server::ClientSocket(accepted.get()).ReceivedBytes() == 5; }));
}

TEST(Pauses, DoNotCountAgainstLeases) {
  Moed moed({"--device=cpu", kAnyPort, "--lease-seconds=2"});
  const Connection client(moed.Address());
  const std::string handle = BufferCalls(client).NewHandleWith("rows");
  moed.Pause();
  std::this_thread::sleep_for(std::chrono::milliseconds(2200));
  moed.Resume();
  // Or the read might renew the lease before the server has looked at the time.
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_EQ(BufferCalls(client).Bytes(Slice(handle)), "rows");
  EXPECT_TRUE(Eventually([&] { return InfoOf(client).buffers().expired_handles() == 1; }));
}

// Handlers on the CPU, whose client has left.
class Abandoned : public testing::Test {
 protected:
  absl::Status Serve(const std::string& method, const google::protobuf::Message& request) {
    const auto& methods = handlers_->methods();
    const auto found = std::ranges::find(methods, method, &server::Handlers::Method::name);
    const auto left = [] { return true; };
    const auto user = []() -> absl::StatusOr<uid_t> { return geteuid(); };
    const std::string bytes = request.SerializeAsString();
    return handlers_->Serve(found - methods.begin(), {bytes}, {left, user}).status;
  }

  const std::unique_ptr<server::Runtime> runtime_ =
      server::Runtime::Create(server::OpenCpuDevice(1), {.lanes = 1}, {}, {}).value();
  const std::unique_ptr<server::Handlers> handlers_ =
      server::Handlers::Create(*runtime_, nullptr).value();
};

TEST_F(Abandoned, ACallLeavesNoBuffer) {
  v1::CreateBufferRequest request;
  request.set_size(4096);
  EXPECT_EQ(Serve("CreateBuffer", request).code(), StatusCode::kCancelled);
  EXPECT_EQ(runtime_->use().buffers.buffer_bytes, 0);
}

TEST_F(Abandoned, ALongCallOnTheCpuEndsEarly) {
  const OpCase call{"Unpermute",
                    "",
                    {{"y", reference::HostTensor(DType::kF32, {1, 16384})},
                     {"slot_rows", reference::HostTensor(DType::kI32, {1024, 64})}}};
  EXPECT_TRUE(Fails(Serve("Unpermute", *RequestOf(call).value()), StatusCode::kCancelled,
                    "the call ended while it ran"));
  EXPECT_EQ(runtime_->use().calls.running, 0);
}

}  // namespace
}  // namespace moed::test
