// What an operator sees: metrics, logs and request ids.
#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>
#include <map>

#include "absl/strings/str_split.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"
#include "moed/tests/server/buffer_calls.h"
#include "moed/tests/server/fixture.h"
#include "moed/tests/server/layer_cases.h"
#include "moed/tests/server/plain_socket.h"
#include "moed/v1/ops.pb.h"

namespace moed::test {
namespace {

std::string GetMetrics(const std::string& address, const std::string& line = "GET /metrics") {
  const server::FileDescriptor link = ConnectPlainly(address);
  const std::string request = line + " HTTP/1.0\r\n\r\n";
  EXPECT_EQ(write(link.get(), request.data(), request.size()), request.size());
  std::string page;
  std::array<char, 4096> block;
  for (ssize_t size = 0; (size = read(link.get(), block.data(), block.size())) > 0;) {
    page.append(block.data(), size);
  }
  return page;
}

// Each series' value, by its name and labels.
std::map<std::string, double> Scrape(const std::string& address) {
  std::map<std::string, double> series;
  for (const std::string& line : Words(absl::StrSplit(GetMetrics(address), '\n'))) {
    const size_t space = line.rfind(' ');
    if (line.starts_with("moed_")) series[line.substr(0, space)] = std::stod(line.substr(space));
  }
  return series;
}

using Metrics = ServerTest;

TEST_P(Metrics, ShowAShardsLoadAndItsBatches) {
  RestartWith({.metrics_listen = "127.0.0.1:0", .model = {.name = kQwen.model(), .shard = {1, 2}}});
  ASSERT_TRUE(Eventually([&] { return Health(connection()) == "SERVING"; }));
  const std::vector<double> ids = Answer(kQwen.Call(R"(want: "ids")"))["ids"].Values();
  EXPECT_OK(StatusOf(kQwen.Call()));
  const std::map<std::string, double> series = Scrape(server().metrics_address());
  EXPECT_EQ(series.at(R"(moed_expert_load_total{counter="layer/1",expert="9"})"),
            std::ranges::count(ids, 9));
  EXPECT_EQ(series.at(R"(moed_expert_load_total{counter="layer/0",expert="9"})"), 0);
  EXPECT_FALSE(series.contains(R"(moed_expert_load_total{counter="layer/1",expert="7"})"));
  EXPECT_EQ(series.at(R"(moed_forward_tokens_total{layer="1"})"), 19);
  EXPECT_EQ(series.at("moed_batches_total"), 1);
  EXPECT_EQ(series.at("moed_batched_calls_total"), 1);
}

TEST_P(Metrics, CountCallsErrorsStagesGraphsAndLoad) {
  RestartWith({.limits = {.lanes = 1}, .metrics_listen = "127.0.0.1:0"});
  const OpCase counted{"Route", R"(router { top_k: 1 } logits { shape: [1, 2] floats: [0, 1] }
                                   load_counter: "a\"} 1\nmoed_forged")"};
  for (int turn = 0; turn < 3; ++turn) EXPECT_OK(StatusOf(counted));
  EXPECT_FALSE(StatusOf({"Plan", ""}).ok());
  v1::GetLoadRequest reset;
  reset.set_reset(true);
  EXPECT_OK(connection().CallRaw("/moed.v1.Moe/GetLoad", reset.SerializeAsString()).status());
  BufferCalls(connection()).NewHandle(2 << 20);

  const std::map<std::string, double> series = Scrape(server().metrics_address());
  const std::map<std::string, double> expected = {
      {R"(moed_calls_total{method="Route",code="OK"})", 3},
      {R"(moed_calls_total{method="Plan",code="INVALID_ARGUMENT"})", 1},
      {R"(moed_call_seconds_count{method="Route"})", 3},
      {R"(moed_stage_seconds_count{method="Route",stage="compute"})", 3},
      {R"(moed_launches_total{mode="replay"})", HasGraphs() ? 1 : 0},
      {R"(moed_pool_reserved_bytes{pool="device"})", 16 << 20},
      {R"(moed_limit{name="streams"})", 1},
      {R"(moed_expert_load_total{counter="a\"} 1\nmoed_forged",expert="1"})", 3},
      {"moed_queued_calls", 0},
      {"moed_buffer_bytes", 2 << 20}};
  for (const auto& [name, value] : expected) {
    EXPECT_EQ(series.contains(name) ? series.at(name) : -1, value) << name;
  }
  for (const auto& [name, value] : series) EXPECT_FALSE(name.starts_with("moed_forged"));
}

TEST_P(Metrics, DescribeTheModelAndCountEachLayersTokens) {
  RestartWith({.metrics_listen = "127.0.0.1:0", .model = {kQwen.model()}});
  ASSERT_TRUE(Eventually([&] { return Health(connection()) == "SERVING"; }));
  for (int turn = 0; turn < 2; ++turn) EXPECT_OK(StatusOf(kQwen.Call()));
  EXPECT_FALSE(StatusOf(kQwen.Call(R"(want: "y")")).ok());
  const v1::Model model = Info().model();
  const std::map<std::string, double> series = Scrape(server().metrics_address());
  const std::map<std::string, double> expected = {
      {R"(moed_calls_total{method="Forward",code="OK"})", 2},
      {R"(moed_forward_tokens_total{layer="0"})", 0},
      {R"(moed_forward_tokens_total{layer="1"})", 2 * 19},
      {R"(moed_model_info{type="qwen3_moe",fingerprint=")" + model.fingerprint() +
           R"(",shard="0/1"})",
       1},
      {"moed_weight_bytes", model.weight_bytes()},
      {"moed_loaded_weight_bytes", model.weight_bytes()}};
  for (const auto& [name, value] : expected) {
    EXPECT_EQ(series.contains(name) ? series.at(name) : -1, value) << name;
  }
}

MOED_TEST_ON(Metrics, "cpu", "fake", "cuda");

using MetricsOverHttp = ServerTest;

TEST_P(MetricsOverHttp, IdleConnectionsStarveNobodyAndOnlyThePageIsServed) {
  RestartWith({.metrics_listen = "127.0.0.1:0"});
  const std::string address = server().metrics_address();
  std::vector<server::FileDescriptor> idle;
  while (idle.size() < 100) idle.push_back(ConnectPlainly(address));
  EXPECT_TRUE(Scrape(address).contains("moed_queued_calls"));
  EXPECT_TRUE(WasClosed(idle.front()));
  EXPECT_TRUE(GetMetrics(address, "GET /metrics?a=b").starts_with("HTTP/1.1 200"));
  EXPECT_TRUE(GetMetrics(address, "HEAD /metrics").ends_with("\r\n\r\n"));
  EXPECT_TRUE(GetMetrics(address, "GET /").starts_with("HTTP/1.1 404"));
  EXPECT_TRUE(GetMetrics(address, "nonsense").starts_with("HTTP/1.1 501"));
}

TEST_P(MetricsOverHttp, ListenOnIpv6) {
  if (std::ifstream("/proc/net/if_inet6").get() == EOF) {
    GTEST_SKIP() << "no IPv6";
  }
  RestartWith({.metrics_listen = "[::1]:0"});
  EXPECT_TRUE(Scrape(server().metrics_address()).contains("moed_queued_calls"));
}

MOED_TEST_ON(MetricsOverHttp, "cpu");

std::string IdOfCall(const Connection& connection, const OpCase& call) {
  v1::RouteResponse response;
  std::string id;
  connection.Call("Route", *RequestOf(call).value(), response, Connection::kPatience, &id)
      .IgnoreError();
  return id;
}

TEST(Logs, EachLineIsJsonAndNamesItsRequest) {
  Moed moed({"--device=cpu", kAnyPort, "--log-format=json", "--log-level=debug"});
  const std::string own_id = R"(a","level":"error\)";
  const Connection named(moed.Address(), {.headers = {{"x-request-id", own_id}}});
  const Connection unnamed(moed.Address());
  EXPECT_EQ(IdOfCall(named, RouteCase(1, 1, R"(want: "\n\"")")), own_id);
  const std::string made_id = IdOfCall(unnamed, RouteCase(1, 1));
  EXPECT_NE(IdOfCall(unnamed, RouteCase(1, 1)), made_id);

  std::map<std::string, std::string> lines_by_id;
  for (const std::string& line : Words(absl::StrSplit(moed.Output(), '\n', absl::SkipEmpty()))) {
    google::protobuf::Struct object;
    ASSERT_TRUE(google::protobuf::util::JsonStringToMessage(line, &object).ok()) << line;
    const auto text = [&](const char* name) {
      return (*object.mutable_fields())[name].string_value();
    };
    EXPECT_TRUE(text("time").ends_with('Z')) << line;
    lines_by_id[text("request_id")] = text("level") + " " + text("method") + " " + text("code");
  }
  EXPECT_EQ(lines_by_id[own_id], "info Route INVALID_ARGUMENT");
  EXPECT_EQ(lines_by_id[made_id], "debug Route OK");
}

TEST(Logs, OneThatNobodyReadsStopsNothingAndSaysWhatWasDropped) {
  const Folder folder;
  const std::string pipe = folder.Path("pipe");
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  const server::FileDescriptor reader(open(pipe.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
  ASSERT_GT(fcntl(reader.get(), F_SETPIPE_SZ, 4096), 0);
  Process moed({"sh", "-c", R"(exec "$@" 2>"$0")", pipe, ProgramPath("moed"), "--device=cpu",
                "--log-level=debug", "--drain-seconds=0", "--listen=" + folder.Path("socket")});
  const std::string address = "unix:" + folder.Path("socket");
  ASSERT_TRUE(Eventually([&] { return Health(Connection(address)) == "SERVING"; }));
  const Connection client(address);
  for (int call = 0; call < 100; ++call) InfoOf(client);
  std::string log;
  EXPECT_TRUE(Eventually([&] {
    std::array<char, 4096> block;
    log.append(block.data(), std::max<ssize_t>(read(reader.get(), block.data(), block.size()), 0));
    InfoOf(client);
    return absl::StrContains(log, "lines that nobody read");
  }));
  EXPECT_EQ(moed.Stop(SIGTERM), 0);
}

TEST(Logs, AMetricsAddressInUseIsAnError) {
  Moed first({"--device=cpu", kAnyPort});
  EXPECT_TRUE(Moed({"--device=cpu", kAnyPort, "--metrics-listen=" + first.Address()})
                  .Exits(1, "--metrics-listen: cannot bind"));
}

}  // namespace
}  // namespace moed::test
