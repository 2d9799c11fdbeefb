// The moed program itself: its flags, signals and exit status.
#include "moed/server/program.h"

#include <gmock/gmock.h>
#include <grpcpp/grpcpp.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "moed/server/flags.h"
#include "moed/server/runtime/base/random_name.h"
#include "moed/server/version.h"
#include "moed/tests/server/fixture.h"
#include "moed/v1/moe.pb.h"

namespace moed::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHideGpus = "CUDA_VISIBLE_DEVICES=";

// The fixture skips the test where its device is missing.
using Serving = ServerTest;

TEST_P(Serving, AnswersOnEachAddressAndStopsOnSigterm) {
  const Folder folder;
  const std::string device = HasGraphs() ? "cuda:0" : "cpu";
  Moed moed({"--device=" + device, "--listen=127.0.0.1:0,unix:" + folder.Path("socket")});
  const Words addresses = moed.Addresses(2);
  ASSERT_EQ(addresses.size(), 2) << moed.Output();
  for (const std::string& address : addresses) {
    const Connection client(address);
    EXPECT_EQ(Health(client), "SERVING");
    for (const OpCase& call : EachOp(16, 64, 1)) EXPECT_OK(SendAndCheck(client, call));
  }
  EXPECT_EQ(moed.Stop(SIGTERM), 0) << moed.Output();
  EXPECT_TRUE(absl::StrContains(moed.Output(), " on " + device)) << moed.Output();
  EXPECT_FALSE(fs::exists(folder.Path("socket")));
}

MOED_TEST_ON(Serving, "cpu", "cuda");

TEST(Program, ALostDeviceEndsItWithAFailure) {
  Moed moed({kOnFakeDevice, kAnyPort, "--streams=1", "--drain-seconds=1"});
  EXPECT_OK(SendAndCheck(Connection(moed.Address()), RouteCase(1, 1)));
  moed.Signal(kLoseDeviceSignal);
  ASSERT_TRUE(moed.Says("obeyed"));
  EXPECT_TRUE(Fails(SendAndCheck(Connection(moed.Address()), RouteCase(1, 1)),
                    absl::StatusCode::kUnavailable, "the device is lost"));
  EXPECT_TRUE(moed.Exits(1, "an illegal memory access"));
}

TEST(Program, SigtermLetsRunningAndQueuedCallsEnd) {
  Moed moed({kOnFakeDevice, kAnyPort, "--streams=1", "--drain-seconds=50"});
  const std::string address = moed.Address();
  moed.Signal(kToggleStallSignal);
  ASSERT_TRUE(moed.Says("obeyed"));
  {
    const Connection client(address);
    Exchange idle(client);
    v1::ExchangeResponse echo;
    ASSERT_TRUE(idle.Send("") && idle.Receive(echo));
    const auto call = [&] { EXPECT_OK(SendAndCheck(client, RouteCase(4, 1))); };
    const std::array calls = {std::jthread(call), std::jthread(call)};
    EXPECT_TRUE(Eventually([&] { return InfoOf(client).queued_calls() == 1; }));
    moed.Signal(SIGTERM);
    EXPECT_FALSE(idle.Receive(echo));
    EXPECT_TRUE(Fails(idle.Finish(), absl::StatusCode::kUnavailable, "the server is stopping"));
    EXPECT_NE(Health(Connection(address)), "SERVING");
    moed.Signal(kToggleStallSignal);
  }
  EXPECT_TRUE(moed.Exits(0, "stopped"));
}

TEST(Program, WithoutAGpuItServesFromTheCpuAndSaysSo) {
  Moed moed({kAnyPort}, {kHideGpus});
  const Words addresses = moed.Addresses(1);
  ASSERT_EQ(addresses.size(), 1) << moed.Output();
  EXPECT_OK(SendAndCheck(Connection(addresses[0]), RouteCase(4, 1)));
  moed.Stop(SIGINT);
  EXPECT_TRUE(moed.Exits(0, "no GPU"));
  EXPECT_TRUE(moed.Exits(0, "serving from the CPU"));
}

TEST(Program, AskingForAMissingGpuIsAnError) {
  EXPECT_TRUE(Moed({kAnyPort, "--device=cuda:0"}, {kHideGpus}).Exits(1, "--device=cuda:0: no GPU"));
}

TEST(Program, AGpuThatIsThereButCannotRunTheKernelsIsAnError) {
  const server::Log log(server::LogLevel::kError);
  FakeControls gpu;
  const auto open = [&](int) { return OpenFakeDevice(gpu); };
  EXPECT_EQ(server::ChooseDevice({}, log, open).value()->info().name, "fake");
  gpu.refuse_launches = true;
  EXPECT_THAT(server::ChooseDevice({}, log, open).status().ToString(),
              testing::HasSubstr("cannot run this build's kernels"));
  const auto old_driver = [](int) { return absl::FailedPreconditionError("an old driver"); };
  EXPECT_TRUE(Fails(server::ChooseDevice({}, log, old_driver).status(),
                    absl::StatusCode::kFailedPrecondition, "--device=auto: an old driver"));
}

TEST(Program, RetiresConnectionsOnlyIfOtherHostsCanMakeThem) {
  EXPECT_EQ(server::ConnectionAge({.listen = {"127.0.0.1:1", "unix:/a"}}).count(), 0);
  EXPECT_EQ(server::ConnectionAge({.listen = {"unix:/a", "0.0.0.0:1"}}).count(), 300);
}

TEST(Program, ASocketsPathNeedsNoScheme) {
  EXPECT_EQ(server::ParseFlags(Words{"--listen=/a:1,./b,c.sock,unix:/d,node:1,[::1]:1"})
                .value()
                .server.listen,
            (Words{"unix:/a:1", "unix:./b", "unix:c.sock", "unix:/d", "node:1", "[::1]:1"}));
}

TEST(Program, AStoppingServerLeavesItsSuccessorsSocket) {
  const Folder folder;
  const Words flags = {"--device=cpu", "--listen=" + folder.Path("socket")};
  Moed old(flags);
  const std::string address = old.Address();
  fs::remove(folder.Path("socket"));
  Moed next(flags);
  ASSERT_EQ(next.Address(), address);
  EXPECT_EQ(old.Stop(SIGTERM), 0);
  EXPECT_EQ(Health(Connection(address)), "SERVING");
}

TEST(Program, RemovesWhatAKilledServerLeftInSharedMemoryOnAnyDevice) {
  for (const std::string content : {"", "rows"}) {
    const std::string path = "/dev/shm/moed-buffer-" + server::RandomName(16);
    std::ofstream(path) << content;
    EXPECT_TRUE(Moed({kOnFakeDevice, kAnyPort, "--streams=1"}).Says("listening"));
    EXPECT_FALSE(fs::remove(path));
  }
}

TEST(Program, AnAddressInUseIsAnError) {
  const Folder folder;
  Moed first({"--device=cpu", "--listen=127.0.0.1:0,unix:" + folder.Path("socket")});
  const Words addresses = first.Addresses(2);
  ASSERT_EQ(addresses.size(), 2) << first.Output();
  for (const std::string& address : addresses) {
    EXPECT_TRUE(Moed({"--device=cpu", "--listen=127.0.0.1:0," + address}).Exits(1, address));
    EXPECT_EQ(Health(Connection(address)), "SERVING");
  }
  // The socket that a killed server leaves behind is not in use.
  first.Stop(SIGKILL);
  EXPECT_EQ(Moed({"--device=cpu", "--listen=" + addresses[1]}).Addresses(1), Words{addresses[1]});
}

TEST(Program, BoundsGrpcsReadBuffersAndKeepsTheUsersExperiments) {
  if (!grpc::Version().starts_with("1.51.")) GTEST_SKIP() << "the experiment is gRPC 1.51's";
  Moed moed({"--device=cpu", kAnyPort}, {"GRPC_VERBOSITY=debug", "GRPC_EXPERIMENTS=tcp_rcv_lowat"});
  ASSERT_TRUE(moed.Says("listening on"));
  EXPECT_THAT(moed.Output(), testing::ContainsRegex("tcp_read_chunks +OFF"));
  EXPECT_THAT(moed.Output(), testing::ContainsRegex("tcp_rcv_lowat +ON"));
}

TEST(Program, PrintsHelpAndVersion) {
  EXPECT_TRUE(Moed({"--help"}).Exits(0, "--listen ADDR"));
  EXPECT_TRUE(Moed({"--version"}).Exits(0, std::string("moed ") + server::kVersion + "\n"));
}

TEST(Program, ABadFlagIsNamed) {
  for (const std::string flag :
       {"--device=gpu", "--device=cuda:-1", "--streams=0", "--threads=two",
        "--listen=", "--listen=127.0.0.1", "--listen=127.0.0.1:65536",
        "--listen=unix:", "--log-level", "--max-message-bytes=2GiB", "--max-output-bytes=1GB",
        "--port=1", "--log-format=xml", "--allow-regions=maybe", "--metrics-listen=9090", "serve",
        "--insecure=", "--token-file="}) {
    EXPECT_TRUE(Moed({kAnyPort, "--device=cpu", flag}).Exits(1, flag.substr(0, flag.find('='))));
  }
  EXPECT_TRUE(Moed({"--a\nb"}).Exits(1, R"(--a\nb)"));
  EXPECT_TRUE(Moed({"--max-qeueu=1"}).Exits(1, "did you mean --max-queue?"));
  EXPECT_TRUE(Moed({"--token-file", "--insecure"}).Exits(1, "--token-file needs a value"));
}

TEST(Program, EachFlagSetsItsOwnValue) {
  const absl::StatusOr<server::Flags> flags = server::ParseFlags(Words{"--device",
                                                                       "cuda:1",
                                                                       "--threads=2",
                                                                       "--streams=3",
                                                                       "--max-queue=4",
                                                                       "--max-graphs=5",
                                                                       "--max-load-counters=1",
                                                                       "--max-load-counters=6",
                                                                       "--drain-seconds=7",
                                                                       "--max-message-bytes=8KiB",
                                                                       "--max-output-bytes=9GiB",
                                                                       "--max-device-bytes=10MiB",
                                                                       "--log-level=warning",
                                                                       "--max-host-bytes=11",
                                                                       "--max-pinned-bytes=12",
                                                                       "--max-buffer-bytes=13",
                                                                       "--max-region-bytes=14",
                                                                       "--max-buffers=015",
                                                                       "--max-regions=16",
                                                                       "--max-exchanges=17",
                                                                       "--lease-seconds=18",
                                                                       "--send-timeout-seconds=19",
                                                                       "--allow-regions"});
  ASSERT_OK(flags.status());
  const server::Limits& limits = flags->server.limits;
  EXPECT_EQ((std::vector<int64_t>{flags->device.index, flags->threads, limits.lanes,
                                  limits.max_queue, limits.max_graphs, limits.max_load_counters,
                                  flags->server.drain.count()}),
            (std::vector<int64_t>{1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(limits.max_message_bytes, 8 << 10);
  EXPECT_EQ(limits.max_output_bytes, uint64_t{9} << 30);
  EXPECT_EQ(limits.max_device_bytes, 10 << 20);
  EXPECT_EQ((std::vector{limits.max_host_bytes, limits.max_pinned_bytes, limits.max_buffer_bytes,
                         limits.max_region_bytes}),
            (std::vector<uint64_t>{11, 12, 13, 14}));
  EXPECT_EQ((std::vector{limits.max_buffers, limits.max_regions, limits.max_exchanges,
                         limits.lease_seconds, limits.send_timeout_seconds}),
            (std::vector{15, 16, 17, 18, 19}));
  EXPECT_TRUE(flags->server.access.allow_regions);
  EXPECT_EQ(flags->log_level, server::LogLevel::kWarning);
}

}  // namespace
}  // namespace moed::test
