// Starting with a model: what is refused, what clients see meanwhile, and stopping half way.
#include <gmock/gmock.h>
#include <sys/stat.h>

#include <filesystem>

#include "moed/kernels/core/cgroups.h"
#include "moed/kernels/core/thread_pool.h"
#include "moed/server/runtime/devices/host_memory.h"
#include "moed/server/transport/health.pb.h"
#include "moed/server/transport/spinning.h"
#include "moed/tests/server/fixture.h"
#include "moed/tests/server/layer_cases.h"

namespace moed::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

using Loading = ServerTest;

TEST_P(Loading, HealthAndForwardWaitForTheWeights) {
  using Response = grpc::health::v1::HealthCheckResponse;
  fake().Stall(true);
  RestartWith({.model = {kQwen.model()}});
  Exchange watch(connection(), "/grpc.health.v1.Health/Watch");
  Response watched;
  EXPECT_TRUE(watch.Send("") && watch.Receive(watched));
  EXPECT_EQ(watched.status(), Response::NOT_SERVING);
  EXPECT_EQ(Health(connection()), "NOT_SERVING");
  EXPECT_TRUE(Fails(StatusOf(kQwen.Call()), StatusCode::kUnavailable,
                    "the weights are still loading (0%)"));
  EXPECT_FALSE(Info().model().loaded());
  EXPECT_EQ(Info().model().layers_size(), 2);

  fake().Stall(false);
  EXPECT_TRUE(watch.Receive(watched));
  EXPECT_EQ(watched.status(), Response::SERVING);
  EXPECT_LT(RelativeError(Answer(kQwen.Call())["x"], kQwen.want()), kQwen.tolerance);
}

TEST_P(Loading, TheStagingIsFreedAndTheWeightsGoWithTheServer) {
  const int without_model = fake().live_allocations;
  ASSERT_NO_FATAL_FAILURE(Serve({kQwen.model()}));
  EXPECT_EQ(fake().live_allocations, without_model + 1);
  Stop();
  EXPECT_EQ(fake().live_allocations, 0);
}

TEST_P(Loading, ThePoolsDefaultsComeFromWhatIsLeft) {
  constexpr uint64_t kFree = 700 << 20;
  fake().free_bytes = kFree;
  const Folder folder;
  const MadeModel made{.layers = 4, .hidden = 512, .inner = 2048, .hollow = true};
  ASSERT_NO_FATAL_FAILURE(Serve({made.WriteTo(folder.Path("model"))}));
  const v1::GetInfoResponse info = Info();
  const uint64_t lanes = info.device_pool().reserved_bytes();
  const uint64_t third = (kFree - info.model().weight_bytes() - lanes) / 3;
  EXPECT_GT(info.model().weight_bytes(), 96 << 20);
  EXPECT_EQ(info.limits().max_device_bytes(), lanes + third);
  EXPECT_EQ(info.limits().max_buffer_bytes(), third);
}

TEST_P(Loading, WithoutAModelDefaultLimitsComeFromTheFreeMemory) {
  constexpr uint64_t kFree = 700 << 20;
  fake().free_bytes = kFree;
  Restart({.lanes = 2});
  const v1::GetInfoResponse info = Info();
  const uint64_t lanes = info.device_pool().reserved_bytes();
  EXPECT_EQ(info.limits().max_device_bytes(), lanes + (kFree - lanes) / 3);
  EXPECT_EQ(info.limits().max_buffer_bytes(), (kFree - lanes) / 3);
  EXPECT_LE(info.limits().max_host_bytes(), server::ReadHostMemory().total_bytes / 3);
}

MOED_TEST_ON(Loading, "fake");

std::string ModelFlag(const std::string& folder) { return "--model=" + folder; }

TEST(StartUp, ItLogsTheLoadingAndThenServes) {
  Moed moed({"--device=cpu", kAnyPort, ModelFlag(kQwen.model()), "--layers=1"});
  ASSERT_TRUE(moed.Says("loaded layers 1 of qwen3_moe (0.3 MB) in "));
  const Connection client(moed.Address());
  EXPECT_TRUE(Eventually([&] { return Health(client) == "SERVING"; }));
  EXPECT_LT(RelativeError(Send(client, kQwen.Call()).value()["x"], kQwen.want()), kQwen.tolerance);
  EXPECT_THAT(moed.Output(), HasSubstr("fingerprint=" + InfoOf(client).model().fingerprint()));
  EXPECT_THAT(moed.Output(), testing::Not(testing::ContainsRegex("[\r\033]")));
}

TEST(StartUp, ATerminalGetsABar) {
  // script gives it a terminal. The server outlives a hang-up, so setpriv ends it with script.
  const std::string command = "exec setpriv --pdeathsig KILL '" + ProgramPath("moed") +
                              "' --device=cpu " + kAnyPort + " '" + ModelFlag(kQwen.model()) + "'";
  const Process terminal({"script", "--quiet", "--command", command, "/dev/null"});
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(terminal.out(), "loaded layers"); }));
  EXPECT_THAT(terminal.out(), testing::ContainsRegex("\\[[#.]{30}\\] [0-9]+% of 0.6 MB"));
}

TEST(StartUp, SigtermEndsTheLoading) {
  Moed moed({kOnFakeDevice, kAnyPort, ModelFlag(kQwen.model())}, {kStartStalled});
  const std::string address = moed.Address();
  EXPECT_EQ(Health(Connection(address)), "NOT_SERVING");
  moed.Signal(SIGTERM);
  EXPECT_TRUE(Eventually([&] { return Health(Connection(address)) != "NOT_SERVING"; }));
  moed.Signal(kToggleStallSignal);
  EXPECT_TRUE(moed.Exits(0, "stopped"));
  EXPECT_THAT(moed.Output(), testing::Not(HasSubstr("loaded")));
}

TEST(StartUp, SigtermEndsAWaitForTheCheckpointsFiles) {
  const Folder folder;
  ASSERT_EQ(mkfifo(folder.Path("config.json").c_str(), 0600), 0);  // opening it never returns
  Moed moed({"--device=cpu", kAnyPort, ModelFlag(folder.Path(""))});
  ASSERT_TRUE(moed.Says(" on cpu"));
  moed.Signal(SIGTERM);
  EXPECT_TRUE(moed.Exits(0, "stopped"));
}

TEST(StartUp, AFileThatIsCutWhileItIsReadEndsItWithAFailure) {
  const Folder folder;
  const std::string path = MadeModel{.layers = 20}.WriteTo(folder.Path("model"));
  Moed moed({kOnFakeDevice, kAnyPort, ModelFlag(path)}, {kStartStalled});
  ASSERT_TRUE(moed.Says("loading layers 0-19"));
  std::filesystem::resize_file(path + "/model.safetensors", 100);
  moed.Signal(kToggleStallSignal);
  EXPECT_TRUE(moed.Exits(1, "--model: " + path + "/model.safetensors"));
}

TEST(StartUp, AModelThatDoesNotFitIsRefusedWithAWayToSplitIt) {
  const Folder folder;
  // 3.2 GB a layer, and the fake device has 8.6.
  MadeModel made{.layers = 3, .hidden = 8192, .inner = 16384, .hollow = true};
  Moed on_gpu({kOnFakeDevice, kAnyPort, ModelFlag(made.WriteTo(folder.Path("large")))});
  EXPECT_TRUE(
      on_gpu.Exits(1, "--model: does not fit on fake: it needs 10066526208 bytes (9.66 GB"));
  EXPECT_THAT(on_gpu.Output(), HasSubstr("but 8589934592 bytes (8.59 GB) are free"));
  EXPECT_THAT(on_gpu.Output(), HasSubstr("--layers=0-1 fits here. --device=cpu"));
  EXPECT_THAT(on_gpu.Output(), HasSubstr("--quantize=fp8"));
  EXPECT_THAT(on_gpu.Output(), testing::Not(HasSubstr("listening")));

  made.layers = 2500;
  EXPECT_TRUE(Moed({"--device=cpu", kAnyPort, ModelFlag(made.WriteTo(folder.Path("huge")))})
                  .Exits(1, "--model: does not fit on cpu"));
}

TEST(StartUp, ABadCheckpointOrChoiceOfLayersIsNamed) {
  const Folder folder;
  const std::string broken = folder.Path("broken");
  const std::string shard = "model-00005-of-00006.safetensors";
  std::filesystem::copy(kQwen.model(), broken);
  std::filesystem::remove(broken + "/" + shard);
  const std::string deepseek = ModelFlag(kDeepSeek.model());
  const std::vector<std::pair<Words, std::string>> cases = {
      {{ModelFlag(broken)}, shard},
      {{ModelFlag(folder.Path("absent"))}, folder.Path("absent")},
      {{"--model="}, "--model needs a value"},
      {{"--layers=0-1"}, "--layers requires --model"},
      {{"--quantize=fp8"}, "--quantize requires --model"},
      {{deepseek, "--quantize=int8"}, "--quantize: is int8"},
      {{deepseek, "--quantize=int4"}, "is already fp8"},
      {{deepseek, "--layers=0"},
       "--layers: leaves nothing to serve, since the MoE layers of this deepseek_v3 checkpoint"},
      {{deepseek, "--layers=2-1"}, "--layers: is 2-1"},
      {{deepseek, "--layers=1-"}, "--layers: is 1-"},
      {{deepseek, "--layers=-1"}, "--layers: is -1"},
      {{deepseek, "--layers=0,1"}, "--layers: is 0,1"}};
  for (auto [flags, words] : cases) {
    flags.insert(flags.end(), {"--device=cpu", kAnyPort});
    EXPECT_TRUE(Moed(flags).Exits(1, words));
  }
}

TEST(StartUp, LayersAreListedAsRanges) {
  EXPECT_EQ(server::AsRanges({0, 1, 2, 5, 7, 8}), "0-2, 5, 7-8");
}

TEST(HostMemory, TheTightestCgroupDecidesAndCachedFilesCountAsFree) {
  const Folder root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root.Path(name)).parent_path());
    root.Write(name, text);
  };
  const auto read = [&] {
    const server::HostMemory memory = server::ReadHostMemory(root.Path(""));
    return std::pair<int, int>(memory.total_bytes, memory.free_bytes);
  };
  write("proc/meminfo", "MemTotal:   100 kB\nMemFree:  1 kB\nMemAvailable:  50 kB\n");
  write("proc/self/cgroup", "4:memory:/job\n0::/slice/service\n");
  write("sys/fs/cgroup/slice/service/memory.max", "max\n");
  EXPECT_EQ(read(), std::pair(102400, 51200));
  write("sys/fs/cgroup/slice/memory.max", "9000\n");
  write("sys/fs/cgroup/slice/memory.current", "5000\n");
  write("sys/fs/cgroup/slice/memory.stat", "file 9\ninactive_file 1000\nactive_file 2000\n");
  EXPECT_EQ(read(), std::pair(9000, 7000));
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "8000\n");
  write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "7000\n");
  write("sys/fs/cgroup/memory/job/memory.stat", "total_inactive_file 500\n");
  EXPECT_EQ(read(), std::pair(8000, 1500));
}

TEST(CpuQuota, TheTightestCgroupOfEitherVersionDecides) {
  const Folder root;
  const auto quota_after = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root.Path(name)).parent_path());
    root.Write(name, text);
    return internal::CpuQuota(root.Path("")).value_or(0);
  };
  EXPECT_EQ(quota_after("proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/job\n0::/a/b\n"), 0);
  EXPECT_EQ(quota_after("sys/fs/cgroup/a/b/cpu.max", "max 100000\n"), 0);
  EXPECT_EQ(quota_after("sys/fs/cgroup/a/cpu.max", "650000 100000\n"), 7);
  EXPECT_EQ(quota_after("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "50000\n"), 7);
  EXPECT_EQ(quota_after("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n"), 7);
  EXPECT_EQ(quota_after("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "150000\n"), 3);
}

TEST(ThreadPool, AWorkersLackOfMemoryReachesTheCaller) {
  ThreadPool pool(2);
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> worker_ran = false;
  const auto task = [&](int64_t) {
    if (std::this_thread::get_id() == caller) return worker_ran.wait(false);
    worker_ran = true;
    worker_ran.notify_all();
    throw std::bad_alloc();
  };
  EXPECT_THROW(pool.Run(2, task), std::bad_alloc);
}

TEST(Spinning, EndsWhenACallNeedsAllTheCpus) {
  std::atomic<int> calls_on_all_cpus = 0;
  int polls = 0;
  server::Spinning(1, calls_on_all_cpus).Until(server::Spinning::Role::kEager, [&] {
    if (++polls == 3) ++calls_on_all_cpus;
    return polls == 100;
  });
  EXPECT_EQ(polls, 3);
}

}  // namespace
}  // namespace moed::test
