// GetInfo, GetLoad, health and reflection.
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "moed/server/version.h"
#include "moed/tests/server/fixture.h"

namespace moed::test {
namespace {

using absl::StatusCode;

// Two tokens that choose experts 0 and 2, and 1 and 2.
OpCase Counted(const std::string& name, const std::string& more_text = "") {
  return {"Route",
          "load_counter: \"" + name + "\" router { top_k: 2 } " + more_text,
          {{"logits", reference::HostTensor::Of(DType::kF32, {2, 3}, {1, 0, 2, 0, 1, 2})}}};
}

class About : public ServerTest {
 protected:
  absl::StatusOr<v1::GetLoadResponse> GetLoad(const std::string& name, bool reset = false,
                                              bool remove = false) {
    v1::GetLoadRequest request;
    request.set_name(name);
    request.set_reset(reset);
    request.set_remove(remove);
    v1::GetLoadResponse response;
    absl::Status status = connection().Call("GetLoad", request, response);
    if (!status.ok()) return status;
    return response;
  }

  // Such as "a: 1 1 2 in 1; ", or the error.
  std::string Load(const std::string& name, bool reset = false, bool remove = false) {
    const absl::StatusOr<v1::GetLoadResponse> response = GetLoad(name, reset, remove);
    if (!response.ok()) return absl::StatusCodeToString(response.status().code());
    std::string text;
    for (const v1::LoadCounter& counter : response->counters()) {
      text += counter.name() + ":";
      for (const int64_t count : counter.counts()) text += " " + std::to_string(count);
      text += " in " + std::to_string(counter.calls()) + "; ";
    }
    return text;
  }
};

TEST_P(About, InfoDescribesTheDeviceAndTheLimits) {
  const std::string first_id = Info().server_id();
  Restart({1 << 20, 2 << 20, 64 << 20, 3, 4, 5, 6, 7 << 20, 80 << 20, 9, 10, 11, 12, 13, 14, 15, 16,
           17});
  const v1::GetInfoResponse info = Info();
  SCOPED_TRACE(OneLine(info));
  EXPECT_EQ(info.version(), server::kVersion);
  EXPECT_NE(info.server_id(), first_id);
  EXPECT_TRUE(absl::StartsWith(info.device().name(), GetParam()));
  EXPECT_EQ(info.device().kind(), HasGraphs() ? v1::DEVICE_KIND_CUDA : v1::DEVICE_KIND_CPU);
  EXPECT_GT(info.device().memory_bytes(), 0);
  EXPECT_EQ(OneLine(info.limits()),
            "max_message_bytes: 1048576 max_output_bytes: 2097152 max_device_bytes: 67108864 "
            "max_pinned_bytes: 83886080 streams: 3 max_queue: 4 max_graphs: 5 max_load_counters: 6 "
            "max_host_bytes: 7340032 max_buffer_bytes: 9 max_buffers: 10 max_region_bytes: 11 "
            "max_regions: 12 max_exchanges: 13 lease_seconds: 14 max_lease_seconds: 86400 "
            "send_timeout_seconds: 15 max_connections: 16 max_merged_tokens: 17");
  EXPECT_EQ(info.device_pool().allocations(), 3);
  EXPECT_EQ(info.pinned_pool().allocations(), HasGraphs() ? 3 : 0);
}

TEST_P(About, HealthAndReflectionAnswer) {
  EXPECT_EQ(Health(connection()), "SERVING");
  EXPECT_EQ(Health(connection(), "moed.v1.Moe"), "SERVING");
  EXPECT_TRUE(absl::StartsWith(Health(connection(), "other"), "NOT_FOUND"));
  // The requests set field 4, file_containing_symbol, or 7, list_services.
  const auto text_field = [](char tag, const std::string& text) {
    return std::string{tag, static_cast<char>(text.size())} + text;
  };
  for (const std::string version : {"v1", "v1alpha"}) {
    const std::string path =
        "/grpc.reflection." + version + ".ServerReflection/ServerReflectionInfo";
    for (const auto& [request, answer] :
         {std::pair(text_field('\x22', "moed.v1.Moe"), "DTYPE_BF16"),
          {text_field('\x22', "grpc.health.v1.Health"), "Watch"},
          {text_field('\x22', "moed.v1.Other"), "names nothing known"},
          {text_field('\x3A', "*"), "moed.v1.Moe"}}) {
      const absl::StatusOr<std::string> response = connection().CallRaw(path, request);
      ASSERT_OK(response.status());
      EXPECT_TRUE(absl::StrContains(*response, answer)) << *response;
    }
  }
  EXPECT_TRUE(Fails(connection().CallRaw("/moed.v1.Moe/Other", "").status(),
                    StatusCode::kUnimplemented, "method"));
}

TEST_P(About, HealthAndReflectionTakeOnlySmallMessages) {
  // It has only an unknown field of 8192 bytes, so it would be answered if it were parsed.
  const std::string large = "\x12\x80\x40" + std::string(8192, 'a');
  for (const char* path : {"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch",
                           "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"}) {
    EXPECT_TRUE(Fails(connection().CallRaw(path, large).status(), StatusCode::kResourceExhausted,
                      "request: health and reflection"));
  }
}

TEST_P(About, LoadAddsUpByNameUntilItIsResetOrRemoved) {
  OpCase dispatch = Counted("b", R"(want: ["ids", "weights", "expert_load"])");
  dispatch.method = "Dispatch";
  dispatch.inputs["x"] = reference::HostTensor(DType::kBF16, {2, 4});
  for (const OpCase& call : {Counted("a"), dispatch, Counted(""), Counted("a"), Counted("a")}) {
    EXPECT_OK(Check(call));
  }
  EXPECT_EQ(Load(""), "a: 3 3 6 in 3; b: 1 1 2 in 1; ");
  EXPECT_EQ(Load("a", /*reset=*/true), "a: 3 3 6 in 3; ");
  EXPECT_EQ(Load("b", /*reset=*/false, /*remove=*/true), "b: 1 1 2 in 1; ");
  EXPECT_EQ(Load(""), "a: 0 0 0 in 0; ");
  EXPECT_EQ(Load("b"), "NOT_FOUND");
}

TEST_P(About, AFailedCallAddsNoLoad) {
  Restart({.lanes = 1, .max_load_counters = 1});
  const OpCase too_few_rows = Counted("a", "layout { rows: 1 }");
  EXPECT_TRUE(Fails(StatusOf(too_few_rows), StatusCode::kInvalidArgument, "layout.rows"));
  EXPECT_EQ(Load("a"), "NOT_FOUND");
  EXPECT_OK(Check(Counted("a")));
  EXPECT_TRUE(Fails(StatusOf(too_few_rows), StatusCode::kInvalidArgument, "layout.rows"));
  EXPECT_TRUE(Fails(StatusOf(RouteCase(1, 1, R"(load_counter: "a")")), StatusCode::kInvalidArgument,
                    "load_counter"));
  EXPECT_TRUE(Fails(StatusOf(Counted("b")), StatusCode::kResourceExhausted, "load_counter"));
  EXPECT_EQ(Load(""), "a: 1 1 2 in 1; ");
}

TEST_P(About, ARefusedGetLoadResetsNothing) {
  Restart({.max_message_bytes = 400, .lanes = 1});
  for (const char* name : {"a", "b", "c", "d"}) EXPECT_OK(StatusOf(Counted(name)));
  EXPECT_EQ(Load("", /*reset=*/true), "RESOURCE_EXHAUSTED");
  EXPECT_EQ(Load("a"), "a: 1 1 2 in 1; ");
}

TEST_P(About, ResettingWhileCallsRunLosesNoCount) {
  std::vector<std::jthread> clients(4);
  for (std::jthread& client : clients) {
    client = std::jthread([&] {
      for (int turn = 0; turn < 25; ++turn) EXPECT_OK(StatusOf(Counted("a")));
    });
  }
  int64_t total = 0;
  const auto collect = [&] {
    const v1::GetLoadResponse load = GetLoad("", /*reset=*/true).value_or(v1::GetLoadResponse());
    for (const v1::LoadCounter& counter : load.counters()) total += counter.counts(2);
  };
  for (int turn = 0; turn < 25; ++turn) collect();
  clients.clear();
  collect();
  EXPECT_EQ(total, 4 * 25 * 2);
}

MOED_TEST_ON(About, "cpu", "fake", "cuda");

}  // namespace
}  // namespace moed::test
