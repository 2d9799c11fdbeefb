#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <thread>

#include "absl/strings/str_cat.h"
#include "moed/client/cpp/transport/mapping.h"
#include "moed/tests/client/requests.h"

namespace moed::client_tests {
namespace {

using absl::StatusCode;

class Failover : public testing::Test {
 protected:
  std::string SocketPath(int server) const { return scratch_.Path(absl::StrCat(server)); }
  std::string Address(int server) const { return "unix:" + SocketPath(server); }
  std::string All() const { return absl::StrCat(Address(0), ",", Address(1), ", ", Address(2)); }

  void Start(int server) {
    servers_.at(server) = Value(ServerProcess::Start(SocketPath(server), {"--drain-seconds=1"}));
    ASSERT_NE(servers_.at(server), nullptr);
  }
  void StartAll() {
    for (int server = 0; server < 3; ++server) Start(server);
  }
  ServerProcess& Server(int server) { return *servers_.at(server); }
  void Crash(int server) { Server(server).Stop(SIGKILL); }

  uint64_t OpsRunOn(int server) const {
    return Value(Client(Address(server)).GetInfo()).graphs().eager_runs();
  }
  int64_t CountedOn(int server) const {
    const v1::GetLoadResponse load = Value(Client(Address(server)).GetLoad());
    return load.counters().empty() ? 0 : load.counters(0).calls();
  }

 private:
  Scratch scratch_;
  std::array<std::unique_ptr<ServerProcess>, 3> servers_;
};

v1::RouteRequest CountedRoute() {
  auto request = TwoTokens<v1::RouteRequest>();
  request.set_load_counter("layer");
  return request;
}

TEST_F(Failover, RestartingEachOfThreeServersUnderLoadLosesNoCall) {
  ASSERT_NO_FATAL_FAILURE(StartAll());
  const Client client(All());
  const v1::RouteRequest counted = CountedRoute();
  std::atomic<int> answered = 0;
  const auto load = [&](const std::stop_token& done, size_t size, bool streamed) {
    Stream stream(client);
    for (int call = 0; !done.stop_requested(); ++call, ++answered) {
      const std::string x = Noise(size, call);
      v1::SortChunksResponse response;
      ASSERT_EQ(streamed ? stream.Call(Swap(x), response) : client.Call(Swap(x), response),
                absl::OkStatus());
      ASSERT_TRUE(response.y().data() == Swapped(x));
      v1::RouteResponse routed;
      ASSERT_EQ(streamed ? stream.Call(counted, routed) : client.Call(counted, routed),
                absl::OkStatus());
    }
  };
  constexpr size_t kStaged = 1 << 17;
  const std::jthread threads[] = {std::jthread(load, 64, false), std::jthread(load, 64, false),
                                  std::jthread(load, 64, true), std::jthread(load, kStaged, false),
                                  std::jthread(load, kStaged, true)};
  for (const int signal : {SIGTERM, SIGKILL}) {
    for (int server = 0; server < 3; ++server) {
      ASSERT_TRUE(Eventually([&] { return OpsRunOn(server) >= 20 || HasFailure(); }));
      EXPECT_EQ(Server(server).Stop(signal), signal == SIGTERM ? 0 : -1);
      const int before = answered;
      ASSERT_TRUE(Eventually([&] { return answered >= before + 50 || HasFailure(); }));
      ASSERT_NO_FATAL_FAILURE(Start(server));
    }
  }
}

TEST_F(Failover, ACallThatCountsLoadSkipsAServerThatItNeverReached) {
  ASSERT_NO_FATAL_FAILURE(Start(1));
  for (int call = 0; call < 6; ++call) Value(Client(All()).Route(CountedRoute()));
  EXPECT_EQ(CountedOn(1), 6);
}

TEST_F(Failover, ACallThatMayHaveBeenCountedIsNotSentToThatAddressAgain) {
  ASSERT_NO_FATAL_FAILURE(Start(0));
  ASSERT_NO_FATAL_FAILURE(Start(1));
  const Client counting(Address(0));
  const Client plain(Address(0));
  Stream stream(counting);
  ASSERT_EQ(stream.Ping(), absl::OkStatus());
  ASSERT_EQ(plain.CheckHealth(), absl::OkStatus());

  Server(0).Pause();
  v1::RouteResponse response;
  auto streamed = std::async([&] { return stream.Call(CountedRoute(), response); });
  auto unary = counting.CallAsync(CountedRoute());
  auto uncounted = plain.CallAsync(TwoTokens<v1::RouteRequest>());
  EXPECT_EQ(streamed.wait_for(std::chrono::milliseconds(500)), std::future_status::timeout);
  // To the clients, the connection breaks while the address goes on serving.
  std::filesystem::rename(SocketPath(1), SocketPath(0));
  Crash(0);

  EXPECT_TRUE(HasError(streamed.get(), StatusCode::kUnavailable, "did not finish the call"));
  EXPECT_TRUE(HasError(unary.get().status(), StatusCode::kUnavailable, "did not finish the call"));
  EXPECT_EQ(uncounted.get().status(), absl::OkStatus());
  EXPECT_EQ(CountedOn(0), 0);
}

TEST_F(Failover, AClientThatWasIdleDuringARestartCarriesOn) {
  ASSERT_NO_FATAL_FAILURE(Start(0));
  const std::string x = Noise(1 << 17);  // staged
  const Client unary(Address(0));
  const Client creating(Address(0));
  Stream stream{Client(Address(0))};
  for (int start = 0; start < 2; ++start) {
    EXPECT_TRUE(Value(unary.SortChunks(Swap(x))).y().data() == Swapped(x));
    EXPECT_EQ(creating.CreateBuffer(4).status(), absl::OkStatus());
    v1::SortChunksResponse response;
    EXPECT_EQ(stream.Send(Swap(x)), absl::OkStatus());
    EXPECT_EQ(stream.Receive(response), absl::OkStatus());
    EXPECT_TRUE(response.y().data() == Swapped(x));

    Crash(0);
    std::this_thread::sleep_for(std::chrono::milliseconds(30));  // a stream's quiet spell
    ASSERT_NO_FATAL_FAILURE(Start(0));
  }
}

TEST_F(Failover, ADeadServersBuffersAreNotFound) {
  for (const bool restarts : {false, true}) {
    ASSERT_NO_FATAL_FAILURE(Start(0));
    const Client client(Address(0));
    Stream stream(client);
    const Buffer buffer = Value(client.CreateBuffer(4));
    v1::SortChunksRequest request = Swap("abcd");
    (*request.mutable_into())["y"] = buffer.Slice();
    v1::SortChunksResponse response;
    ASSERT_EQ(stream.Call(request, response), absl::OkStatus());

    Crash(0);
    if (restarts) Start(0);
    std::string bytes = "abcd";
    EXPECT_EQ(client.Call(request, response).code(), StatusCode::kNotFound);
    EXPECT_EQ(stream.Call(request, response).code(), StatusCode::kNotFound);
    EXPECT_EQ(buffer.Read(RoomIn(bytes)).code(), StatusCode::kNotFound);
    EXPECT_EQ(client.CreateBuffer(4).ok(), restarts);
  }
}

TEST_F(Failover, CallsFollowTheirBuffersEvenWhenAnotherClientMadeThem) {
  ASSERT_NO_FATAL_FAILURE(StartAll());
  const Client client(All());
  const Buffer own = Value(client.CreateBuffer(4));
  const Buffer foreign = Value(Client(Address(2)).CreateBuffer(4));
  for (const Buffer* buffer : {&own, &foreign, &own, &foreign, &own, &foreign}) {
    v1::SortChunksRequest request = Swap("abcd");
    (*request.mutable_into())["y"] = buffer->Slice();
    v1::SortChunksResponse response;
    EXPECT_EQ(client.Call(request, response), absl::OkStatus());
    EXPECT_EQ(Stream(client).Call(request, response), absl::OkStatus());
  }
  EXPECT_EQ(OpsRunOn(0), 6);
  EXPECT_EQ(OpsRunOn(2), 6);
}

TEST_F(Failover, StripingWorksBehindABalancerOfConnections) {
  ASSERT_NO_FATAL_FAILURE(Start(0));
  ASSERT_NO_FATAL_FAILURE(Start(1));
  const std::string x = Noise(4 << 20);
  const Buffer buffer = Value(Client(Address(0)).CreateBuffer(x.size()));
  std::filesystem::rename(SocketPath(1), SocketPath(0));  // for every connection but the first
  std::string read(x.size(), '\0');
  EXPECT_EQ(buffer.Write(BytesIn(x)), absl::OkStatus());
  EXPECT_EQ(buffer.Read(RoomIn(read)), absl::OkStatus());
  EXPECT_TRUE(read == x);
}

TEST_F(Failover, WhatAForkedChildInheritsFailsAtOnceAndStaysTheParents) {
  ASSERT_NO_FATAL_FAILURE(Start(0));
  std::optional<Client> client(Address(0));
  std::optional<Stream> stream(*client);
  Buffer buffer = Value(client->CreateBuffer(4));
  ASSERT_EQ(stream->Send(Swap("ab")), absl::OkStatus());
  v1::SortChunksResponse response;
  std::string bytes = "abcd";
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    const absl::Status outcomes[] = {
        client->GetInfo().status(), client->GetLoad().status(),
        client->CheckHealth(),      client->CallAsync(Swap("ab")).get().status(),
        stream->Send(Swap("ab")),   stream->Receive(response),
        buffer.Read(RoomIn(bytes))};
    buffer = Buffer();
    stream.reset();
    client.reset();
    _exit(std::ranges::all_of(outcomes, absl::IsFailedPrecondition) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(stream->Receive(response), absl::OkStatus());
  EXPECT_EQ(buffer.Read(RoomIn(bytes)), absl::OkStatus());
}

TEST_F(Failover, CancellingEndsACallWhoseWriteIsStuck) {
  ASSERT_NO_FATAL_FAILURE(Start(0));
  const Client client(Address(0), {.timeout = absl::InfiniteDuration(), .always_inline = true});
  const v1::SortChunksRequest request = Swap(std::string(8 << 20, 'x'));
  Value(client.SortChunks(request));
  Server(0).Pause();
  std::stop_source source;
  auto answer = client.CallAsync(request, {.stop = source.get_token()});
  EXPECT_EQ(answer.wait_for(std::chrono::milliseconds(300)), std::future_status::timeout);
  source.request_stop();
  EXPECT_EQ(answer.get().status().code(), StatusCode::kCancelled);
}

TEST_F(Failover, AStartingServerRemovesOnlyTheSharedMemoryOfDeadClients) {
  const std::string live = transport::NewSharedMemoryName();
  const std::string dead = transport::NewSharedMemoryName();
  const transport::Mapping held = Value(transport::CreateSharedMemory(live, 1));
  Value(transport::CreateSharedMemory(dead, 1));  // unmapped, and so unlocked, at once
  ASSERT_NO_FATAL_FAILURE(Start(0));
  EXPECT_TRUE(std::filesystem::remove("/dev/shm" + live));
  EXPECT_FALSE(std::filesystem::remove("/dev/shm" + dead));
}

TEST_F(Failover, ACallCanWaitForAServerToStart) {
  const Client client(Address(0));
  auto answer = client.CallAsync(CountedRoute(), {.wait_for_server = true});
  ASSERT_NO_FATAL_FAILURE(Start(0));
  EXPECT_EQ(answer.get().status(), absl::OkStatus());
}

}  // namespace
}  // namespace moed::client_tests
